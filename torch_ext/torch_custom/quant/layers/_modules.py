"""The modules that hold packed weights."""

from typing import Any

import torch
from torch import Tensor, nn

from custom_backend.formats import FORMATS
from torch_custom.quant.layers._embedding import scaled_embedding
from torch_custom.quant.layers._linear import multiply
from torch_custom.quant.tensors._ops import Parts
from torch_custom.quant.tensors._scaled_tensor import (
    READ_ONLY,
    ScaledTensor,
    in_stored_order,
    in_true_order,
)

PREFIX = "packed_"  # before the name of the parameter that a PackedWeight replaces


class PackedWeight(nn.Module):
    """A ScaledTensor as buffers. Layers that share one stay tied when the model moves."""

    like: Tensor
    activations: str | None = None  # for the pickles that have none
    was_trained = True

    def __init__(self, weight: ScaledTensor, was_transposed: bool, activations: str | None) -> None:
        super().__init__()
        self.activations = activations
        elements, block_scales, tensor_scale = weight._parts[:3]
        self._format, self._layout = weight.format, weight._parts[4:]
        self.was_transposed = was_transposed
        # With the format in a key, load_state_dict refuses another format's codes.
        self.register_buffer(self._format, elements)
        self.register_buffer("block_scales", block_scales)
        # As an integer, because Module.half() would round a float.
        bits = None if tensor_scale is None else tensor_scale.view(torch.int32)
        self.register_buffer("tensor_scale_bits", bits)
        self.register_buffer("stored_order", weight.order)
        follows_casts = elements.new_empty(0, dtype=weight.dtype)
        self.register_buffer("like", follows_casts, persistent=False)

    @property
    def order(self) -> Tensor | None:
        return self._buffers.get("stored_order")  # which older pickles lack

    def along_rows(self) -> tuple[Any, ...]:
        """As the ops take it. This is all that a compiler has to trace, and to guard."""
        buffers, (shape, _, block) = self._buffers, self._layout
        bits = buffers["tensor_scale_bits"]
        tensor_scale = None if bits is None else bits.view(torch.float32)
        return (
            buffers[self._format],
            buffers["block_scales"],
            tensor_scale,
            self._format,
            shape,
            block,
        )

    def scaled(self) -> ScaledTensor:
        """With the input dimension last."""
        elements, block_scales, tensor_scale, *_ = self.along_rows()
        parts = Parts(elements, block_scales, tensor_scale, FORMATS[self._format], *self._layout)
        return ScaledTensor._of(parts, self.like.dtype, self.order)

    def as_parameter(self) -> ScaledTensor:
        """In the shape of the parameter that it replaced."""
        return transposed(self.scaled()) if self.was_transposed else self.scaled()

    def decoded(self) -> nn.Parameter:
        values = self.scaled().dequantize(self.like.dtype)
        values = values.mT.contiguous() if self.was_transposed else values
        return nn.Parameter(values, self.was_trained)

    def extra_repr(self) -> str:
        more = f", activations={self.activations}" if self.activations else ""
        return f"{self._format}, shape={list(self._layout[0])}{more}"


def transposed(weight: ScaledTensor) -> ScaledTensor:
    return weight._with(weight._parts.transposed())


class _HasPackedWeight:
    packed_weight: PackedWeight

    @property
    def weight(self) -> Any:
        return self.packed_weight.scaled()

    @weight.setter
    def weight(self, value: Any) -> None:
        """peft assigns a layer its own weight when it takes an adapter off."""
        own = self.packed_weight.scaled()._parts.elements
        if not (isinstance(value, ScaledTensor) and value._parts.elements is own):
            raise AttributeError(READ_ONLY)


class QuantizedLinear(_HasPackedWeight, nn.Linear):
    """What `quantize_` turns a Linear into. Its `weight` is a ScaledTensor, and is not trained."""

    def forward(self, input: Tensor) -> Tensor:
        packed = self.packed_weight
        input = in_stored_order(input, packed.order)
        return multiply(input, packed.along_rows(), self.bias, packed.activations)


class QuantizedEmbedding(_HasPackedWeight, nn.Embedding):
    """An Embedding that is tied to a packed head, or that a checkpoint has packed."""

    def forward(self, input: Tensor) -> Tensor:
        packed = self.packed_weight
        rows = scaled_embedding(input, *packed.along_rows(), packed.like.dtype)
        return in_true_order(rows, packed.order)
