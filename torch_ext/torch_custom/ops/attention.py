"""Attention."""

from torch import Tensor

from torch_custom.ops._registry import kernel


@kernel("_nested_tensor_from_mask_left_aligned")
def can_become_nested(t: Tensor, mask: Tensor) -> bool:
    """TransformerEncoder asks this before it packs a batch into a nested tensor, which we lack."""
    return False
