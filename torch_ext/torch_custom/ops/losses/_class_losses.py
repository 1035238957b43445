"""The checks of losses whose targets are class numbers."""

from torch import Tensor

from torch_custom.ops.core import checks
from torch_custom.ops.core.dtypes import FLOATS, require_dtype


def check_companions(op: str, self: Tensor, *others: Tensor | None) -> None:
    require_dtype(op, self.dtype, FLOATS)
    for tensor in others:
        if tensor is not None and tensor.dtype != self.dtype:
            raise RuntimeError(
                f"expected scalar type {checks.type_name(self.dtype)} but found "
                f"{checks.type_name(tensor.dtype)}"
            )


def check_weight(weight: Tensor | None, classes: int) -> None:
    if weight is not None and (weight.dim() > 1 or weight.numel() != classes):
        raise RuntimeError(
            f"weight tensor should be defined either for all {classes} classes or no classes but "
            f"got weight tensor of shape: {list(weight.shape)}"
        )
