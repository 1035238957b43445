"""Quantizes a layer's input on the fly, in blocks of 32 along its last dimension."""

from typing import Any

import torch
from torch import Tensor

from custom_backend.formats import FORMATS
from torch_custom._dispatch.gradients import Tensors, differentiate
from torch_custom.quant.tensors import _ops, _reference, _rules
from torch_custom.quant.tensors._scaled_tensor import quantize

_LARGEST_CODES = {"int8": 127, "int16": 32767}
ACTIVATIONS = (
    *_LARGEST_CODES,
    *(name for name, format in FORMATS.items() if format.family == "mx"),
)


def check_activations(activations: str | None) -> None:
    if activations is not None and activations not in ACTIVATIONS:
        raise ValueError(
            f"activations cannot be {activations!r}. Choose from {', '.join(ACTIVATIONS)}, or None."
        )


def rounded(x: Tensor, activations: str) -> Tensor:
    """The float32 values that the codes and scales stand for."""
    if activations in _LARGEST_CODES:
        return _reference.through_integers(x, _LARGEST_CODES[activations])
    return quantize(x, activations).dequantize()


def _check(x: Tensor, activations: str) -> tuple[Tensor, str]:
    check_activations(activations)
    _rules.check_value_dtype(x.dtype, "The input of a packed weight")
    _rules.checked_axis(-1, x.dim())
    return x, activations


round_activations = _ops.define(
    "round_activations(Tensor x, str activations) -> Tensor",
    _check,
    fake=lambda x, _: x.new_empty(x.shape, dtype=torch.float32),
    cpu=rounded,
    device=rounded,
)


def _straight_through(grads: Tensors, *_: Any) -> Tensors:
    return grads


differentiate(round_activations.name(), _straight_through)
