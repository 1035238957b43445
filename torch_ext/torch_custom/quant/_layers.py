"""The modules that hold packed weights."""

import torch
from torch import Tensor, nn

from custom_backend.formats import FORMATS
from torch_custom.quant import _slicing
from torch_custom.quant._linear import linear
from torch_custom.quant._ops import Parts
from torch_custom.quant._tensor import ScaledTensor

PREFIX = "packed_"  # before the name of the parameter that a PackedWeight replaces


class PackedWeight(nn.Module):
    """A ScaledTensor as buffers. Layers that share one stay tied when the model moves."""

    def __init__(self, weight: ScaledTensor, was_transposed: bool) -> None:
        super().__init__()
        elements, block_scales, tensor_scale = weight._parts[:3]
        self._format, self._layout = weight.format, weight._parts[4:]
        self.was_transposed = was_transposed
        # With the format in a key, load_state_dict refuses another format's codes.
        self.register_buffer(self._format, elements)
        self.register_buffer("block_scales", block_scales)
        # As an integer, because Module.half() would round a float.
        bits = None if tensor_scale is None else tensor_scale.view(torch.int32)
        self.register_buffer("tensor_scale_bits", bits)
        follows_casts = elements.new_empty(0, dtype=weight.dtype)
        self.register_buffer("like", follows_casts, persistent=False)

    def scaled(self) -> ScaledTensor:
        """With the input dimension last."""
        elements, block_scales, bits, like = self._buffers.values()
        assert elements is not None and block_scales is not None and like is not None
        tensor_scale = None if bits is None else bits.view(torch.float32)
        parts = Parts(elements, block_scales, tensor_scale, FORMATS[self._format], *self._layout)
        return ScaledTensor._of(parts, like.dtype)

    def as_parameter(self) -> ScaledTensor:
        """In the shape of the parameter that it replaced."""
        return transposed(self.scaled()) if self.was_transposed else self.scaled()

    def extra_repr(self) -> str:
        return f"{self._format}, shape={list(self._layout[0])}"


def transposed(weight: ScaledTensor) -> ScaledTensor:
    return ScaledTensor._of(_slicing.transposed(weight._parts), weight.dtype)


class QuantizedLinear(nn.Linear):
    """What `quantize_` turns a Linear into. Its `weight` is a ScaledTensor, and is not trained."""

    packed_weight: PackedWeight

    @property
    def weight(self) -> ScaledTensor:  # type: ignore[override]
        return self.packed_weight.scaled()

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
