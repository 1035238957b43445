"""PyTorch's deprecated qint tensors: made, viewed, moved and decoded. Every other op refuses them."""

from typing import Any

import torch
from torch import Tensor

from torch_custom._compat import installed_cpu
from torch_custom._dispatch.placement import same_device
from torch_custom._dispatch.registration import QINT, kernel
from torch_custom.ops.core import checks
from torch_custom.ops.quantization._affine import along, evaluate, require_between

_CODES = {"torch.qint8": torch.int8, "torch.quint8": torch.uint8, "torch.qint32": torch.int32}
_shim_ops = torch.ops._torch_custom


def _code_dtype(dtype: torch.dtype) -> torch.dtype:
    if str(dtype) in _CODES:
        return _CODES[str(dtype)]
    error = NotImplementedError if str(dtype).startswith("torch.q") else RuntimeError
    raise error(f"The custom device quantizes to qint8, quint8 or qint32, not {dtype}.")


def _empty_codes(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, int, int]:
    """With their least and greatest values."""
    if x.dtype != torch.float32:
        raise RuntimeError(f"Quantize only works on Float Tensor, got {checks.type_name(x.dtype)}")
    codes = x.new_empty(x.shape, dtype=_code_dtype(dtype))
    return codes, torch.iinfo(codes.dtype).min, torch.iinfo(codes.dtype).max


def _adding(otherwise: str) -> str:
    """How affine.cl adds an integer zero point."""
    return "AFTER_ROUNDING" if installed_cpu.rounds_qint_before_adding() else otherwise


def quantize_per_tensor(self: Tensor, scale: float, zero_point: int, dtype: torch.dtype) -> Tensor:
    codes, low, high = _empty_codes(self, dtype)
    if not low <= zero_point <= high:
        raise RuntimeError(f"zero_point {zero_point} is outside the range of {dtype}.")
    for_nan, adding = ("d", "BEFORE_ROUNDING") if codes.dtype == torch.int32 else ("e", "FUSED")
    operands = (self, float(scale), zero_point, low, high)
    evaluate(
        codes, f"code_of(a, b, c, d, e, {for_nan}, {_adding(adding)})", torch.float32, *operands
    )
    return _shim_ops.qint_per_tensor(codes, dtype, scale, zero_point)


def quantize_per_tensor_from_tensors(
    self: Tensor, scale: Tensor, zero_point: Tensor, dtype: torch.dtype
) -> Tensor:
    """A qint tensor keeps these two on the host."""
    return quantize_per_tensor(self, float(scale), int(zero_point), dtype)


def quantize_per_channel(
    self: Tensor, scales: Tensor, zero_points: Tensor, axis: int, dtype: torch.dtype
) -> Tensor:
    codes, low, high = _empty_codes(self, dtype)
    same_device(self, scales, zero_points)
    result = _shim_ops.qint_per_channel(codes, dtype, scales.clone(), zero_points.clone(), axis)
    if not 0 <= axis < self.dim():
        raise RuntimeError(f"Channel axis {axis} is out of range for {self.dim()} dimensions.")
    if len(scales) != self.shape[axis]:
        raise RuntimeError(
            f"length of scales must equal to channel, expected {self.shape[axis]} got, {len(scales)}"
        )
    scale, zero = _channel_parameters(result)
    if zero.is_floating_point():
        expression = "code_of(a, b == 0 ? 1 : b, c, d, e, d, BEFORE_ROUNDING)"
    else:
        text = f"zero_point {{value}} is outside the range of {dtype}."
        require_between("quantize_per_channel", zero, low, high, text)
        for_nan = "d" if codes.dtype == torch.int32 else "0"
        expression = f"code_of(a, b, c, d, e, {for_nan}, {_adding('BEFORE_ROUNDING')})"
    evaluate(codes, expression, torch.float32, self, scale, zero, low, high)
    return result


def _channel_parameters(tensor: Tensor) -> tuple[Tensor, Tensor]:
    axis = tensor.q_per_channel_axis()
    scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return along(axis, tensor, scales), along(axis, tensor, zero_points)


def dequantize(self: Tensor) -> Tensor:
    codes = _shim_ops.qint_codes(self)
    values = codes.new_empty(codes.shape, dtype=torch.float32)
    if self.qscheme() == torch.per_tensor_affine:
        operands = (codes, self.q_scale(), self.q_zero_point())
        return evaluate(values, "(float)(int)(a - c) * b", torch.float32, *operands)
    return evaluate(values, "((float)a - c) * b", torch.float32, codes, *_channel_parameters(self))


def int_repr(self: Tensor) -> Tensor:
    codes: Tensor = _shim_ops.qint_codes(self)
    return codes.clone(memory_format=torch.contiguous_format)


def _to_copy(self: Tensor, *, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    if dtype not in (None, self.dtype) or not self.is_quantized:
        raise NotImplementedError(
            f"to() cannot turn {self.dtype} into {dtype} on the custom device."
        )
    _code_dtype(self.dtype)
    return _like(self, torch.ops.aten._to_copy(_shim_ops.qint_codes(self), **options))


def _like(self: Tensor, codes: Tensor) -> Tensor:
    if self.qscheme() == torch.per_tensor_affine:
        return _shim_ops.qint_per_tensor(codes, self.dtype, self.q_scale(), self.q_zero_point())
    parameters = (self.q_per_channel_scales(), self.q_per_channel_zero_points())
    moved = (parameter.to(codes.device) for parameter in parameters)
    return _shim_ops.qint_per_channel(codes, self.dtype, *moved, self.q_per_channel_axis())


def clone(self: Tensor, *, memory_format: torch.memory_format | None = None) -> Tensor:
    layout = memory_format or torch.contiguous_format
    return _like(self, _shim_ops.qint_codes(self).clone(memory_format=layout))


def flip(self: Tensor, dims: list[int]) -> Tensor:
    if self.qscheme() != torch.per_tensor_affine:
        raise RuntimeError("Only a qint tensor with one scale can be flipped.")
    return _like(self, _shim_ops.qint_codes(self).flip(dims))


def empty(
    size: list[int], *, dtype: torch.dtype, scale: float = 1, zero_point: int = 0, **options: Any
) -> Tensor:
    codes = torch.ops.aten.empty(size, dtype=_code_dtype(dtype), **options)
    return _shim_ops.qint_per_tensor(codes, dtype, scale, zero_point)


if hasattr(_shim_ops, "qint_codes"):
    kernel("quantize_per_tensor")(quantize_per_tensor)
    kernel("quantize_per_tensor.tensor_qparams")(quantize_per_tensor_from_tensors)
    kernel("quantize_per_channel")(quantize_per_channel)
    kernel("dequantize.self")(lambda self: self.float())
    kernel("dequantize.self", on=[QINT])(dequantize)
    kernel("int_repr", on=[QINT])(int_repr)
    kernel("_to_copy", on=[QINT])(_to_copy)
    kernel("clone", on=[QINT])(clone)
    kernel("flip", on=[QINT])(flip)
    kernel("_empty_affine_quantized", on=[QINT])(empty)
