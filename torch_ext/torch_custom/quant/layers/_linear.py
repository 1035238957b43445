"""`F.linear` with a ScaledTensor for its weight."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from custom_backend.kernels.matmul.epilogue import Epilogue, FusedOps
from custom_backend.kernels.quantization.integer_matmul import integer_matmul, suits
from custom_backend.kernels.quantization.scaled_matmul import scaled_matmul
from torch_custom._device.memory import view_of
from torch_custom._dispatch.ambient import are_transforms_active
from torch_custom._dispatch.gradients import Tensors, differentiate
from torch_custom._dispatch.placement import same_device
from torch_custom.ops.fusion.epilogues import EPILOGUE_SCHEMA, fused_forms, fused_op, fused_ops
from torch_custom.ops.matmul._linear_maps import multilinear
from torch_custom.quant.tensors import _ops, _reference, _rules
from torch_custom.quant.tensors._activations import check_activations, round_activations, rounded
from torch_custom.quant.tensors._ops import Parts
from torch_custom.quant.tensors._scaled_tensor import ScaledTensor, in_stored_order, torch_functions


def _check(
    x: Tensor,
    elements: Tensor,
    block_scales: Tensor,
    tensor_scale: Tensor | None,
    format: str,
    shape: Sequence[int],
    block: int,
    bias: Tensor | None,
    as_stored: bool,
    activations: str | None = None,
) -> tuple[Tensor, Parts, Tensor | None, bool, str | None]:
    check_activations(activations)
    w = _ops.checked_parts(elements, block_scales, tensor_scale, format, shape, -1, block)
    _rules.check_value_dtype(x.dtype, "The input of a packed weight")
    same_device(x, elements, bias)
    if len(shape) != 2 or not x.dim() or x.shape[-1] != shape[not as_stored]:
        raise RuntimeError(
            f"An input of shape {list(x.shape)} cannot be multiplied by a packed weight of shape "
            f"{list(shape)}."
        )
    if bias is not None and (bias.shape, bias.dtype) != ((shape[as_stored],), x.dtype):
        raise RuntimeError(
            f"The bias must be {x.dtype} of shape [{shape[as_stored]}], "
            f"not {bias.dtype} of shape {list(bias.shape)}."
        )
    return x, w, bias, as_stored, activations


def _empty(x: Tensor, w: Parts, bias: Tensor | None, as_stored: bool, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], w.shape[as_stored]))


def _on_cpu(
    x: Tensor, w: Parts, bias: Tensor | None, as_stored: bool, activations: str | None
) -> Tensor:
    decoded = _reference.dequantize(*w)
    wide = rounded(x, activations) if activations else x.float()
    with torch.autocast("cpu", enabled=False):
        product = wide @ (decoded if as_stored else decoded.T)
    return _empty(x, w, bias, as_stored).copy_(product if bias is None else product + bias)


def _on_device(
    x: Tensor, w: Parts, bias: Tensor | None, as_stored: bool, activations: str | None,
    fused: FusedOps | None = None, dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    weight, rows = w.on_device(), prod(x.shape[:-1])
    out = x.new_empty((*x.shape[:-1], w.shape[as_stored]), dtype=dtype)
    if activations and (as_stored or not suits(weight, activations)):
        x, activations = rounded(x, activations), None
    target, source = (view_of(tensor.reshape(rows, tensor.shape[-1])) for tensor in (out, x))
    epilogue = Epilogue(
        None if bias is None else view_of(bias).expanded((1, *target.sizes)), fused=fused
    )
    if activations:
        integer_matmul(target, source, weight, epilogue, activations)
    else:
        scaled_matmul(target, source, weight, epilogue, as_stored)
    return out


_ARGUMENTS = (
    f"Tensor x, {_ops.PARTS_SCHEMA}, SymInt[] shape, int block_size, Tensor? bias, "
    "bool as_stored, str? activations"
)
_matmul = _ops.define(
    f"scaled_matmul({_ARGUMENTS}=None) -> Tensor",
    _check,
    fake=_empty,
    cpu=_on_cpu,
    device=_on_device,
)


def _new_fused(*arguments: Any) -> Tensor:
    return _empty(*_check(*arguments[:-3])).to(arguments[-1])


@fused_op(f"fused_scaled_matmul({_ARGUMENTS}, {EPILOGUE_SCHEMA})", _new_fused)
def _fused_matmul(*arguments: Any) -> Tensor:
    *own, number, operands, dtype = arguments
    x, w, bias, as_stored, activations = _check(*own)
    fused = fused_ops(number, operands, w.shape[as_stored])
    return _on_device(x, w, bias, as_stored, activations, fused, dtype)


fused_forms[_matmul] = _fused_matmul


def _backward(
    grads: Tensors,
    weight: Tensors,
    needed: list[bool],
    format: str,
    shape: Sequence[int],
    block: int,
    as_stored: bool,
    activations: str | None,
) -> Tensors:
    """It passes straight through the rounding of activations."""
    (grad,), (of_input, *_, of_bias) = grads, needed
    dx = _matmul(grad, *weight, format, shape, block, None, not as_stored) if of_input else None
    return [dx, None, None, None, grad.sum_to_size(grad.shape[-1]) if of_bias else None]


differentiate(_matmul.name(), _backward, saves=_ops.PART_NAMES)
_transformable: Callable[..., Tensor] = multilinear(
    lambda *arguments: _matmul(*arguments),
    [lambda grad, x, *rest: _transformable(grad, *rest[:-1], not rest[-1])],
)


def _under_transforms(
    input: Tensor, weight: tuple[Any, ...], bias: Tensor | None, activations: str | None
) -> Tensor:
    x = input.float() if activations or bias is not None else input
    if activations:  # derivatives pass straight through
        x = x + (round_activations(x.detach(), activations) - x).detach()
    product = _transformable(x, *weight, None, False)
    return (product if bias is None else product + bias).to(input.dtype)


def check_blocks_along_rows(weight: ScaledTensor) -> None:
    if weight.axis != len(weight.shape) - 1:
        raise ValueError(
            f"A packed weight needs its blocks along its last axis, the input's, not axis {weight.axis}."
        )


def linear(input: Tensor, weight: ScaledTensor, bias: Tensor | None = None) -> Tensor:
    if isinstance(input, ScaledTensor) or isinstance(bias, ScaledTensor):
        raise TypeError("Only the weight of linear may be a ScaledTensor. Call dequantize() first.")
    check_blocks_along_rows(weight)
    return multiply(in_stored_order(input, weight.order), weight._parts.along_rows(), bias, None)


def multiply(
    input: Tensor, weight: tuple[Any, ...], bias: Tensor | None, activations: str | None
) -> Tensor:
    if torch.is_autocast_enabled(input.device.type):
        input = input.to(torch.get_autocast_dtype(input.device.type))
        bias = None if bias is None else bias.to(input.dtype)
    if are_transforms_active():
        return _under_transforms(input, weight, bias, activations)
    return _matmul(input, *weight, bias, False, activations)


torch_functions[torch.nn.functional.linear] = linear
