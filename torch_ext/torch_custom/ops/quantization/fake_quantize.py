"""PyTorch's fake quantizers. Parameters that are tensors stay on the device."""

import math

import torch
from torch import Tensor

from torch_custom._dispatch.placement import same_device
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core import checks
from torch_custom.ops.core.dtypes import FLOATS, require_dtype
from torch_custom.ops.quantization._affine import along, evaluate, require_between, widest_float

_BAD_ZERO_POINT = "`zero_point` must be between `quant_min` and `quant_max`."


def _check_levels(low: int, high: int) -> None:
    if low > high:
        raise RuntimeError("`quant_min` should be less than or equal to `quant_max`.")


def _single(parameter: Tensor, like: Tensor) -> Tensor:
    if parameter.numel() != 1:
        raise RuntimeError(
            f"a Tensor with {parameter.numel()} elements cannot be converted to Scalar"
        )
    return parameter.reshape(()).to(like.device)


def _fake_quantize(
    x: Tensor,
    scale: Tensor | float,
    zero: Tensor | int,
    low: int,
    high: int,
    enabled: Tensor | int = 1,
) -> tuple[Tensor, Tensor]:
    """The values, and where they were within range."""
    require_dtype("fake_quantize", x.dtype, FLOATS)
    _check_levels(low, high)
    level = f"level_of(a, b, c, {int(isinstance(zero, Tensor) and zero.is_floating_point())})"
    values, mask = torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)
    operands = (x, scale, zero, low, high, enabled)
    narrowed = "" if isinstance(scale, Tensor) and scale.dim() else "(float)"  # as on the CPU
    evaluate(
        values, f"(int)f ? {narrowed}fake_quantized({level}, b, c, d, e) : a", x.dtype, *operands
    )
    evaluate(mask, f"!(int)f || is_within({level}, d, e)", x.dtype, *operands)
    return values, mask


@kernel("fake_quantize_per_tensor_affine_cachemask")
def per_tensor(
    self: Tensor, scale: float, zero_point: int, low: int, high: int
) -> tuple[Tensor, Tensor]:
    _check_levels(low, high)
    if not low <= zero_point <= high:
        raise RuntimeError(_BAD_ZERO_POINT)
    return _fake_quantize(self, scale, zero_point, low, high)


@kernel("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def per_tensor_from_tensors(
    self: Tensor, scale: Tensor, zero_point: Tensor, enabled: Tensor, low: int, high: int
) -> tuple[Tensor, Tensor]:
    scale, zero_point, enabled = (
        _single(parameter, self) for parameter in (scale, zero_point, enabled)
    )
    return _fake_quantize(self, scale, zero_point.int(), low, high, enabled)


def _channel_parameters(
    x: Tensor, scale: Tensor, zero_point: Tensor, axis: int
) -> tuple[Tensor, Tensor]:
    if scale.dim() != 1 or zero_point.dim() != 1:
        raise RuntimeError("scale and zero point should be 1-D tensors")
    if not len(scale) == len(zero_point) == x.size(axis):
        raise RuntimeError(
            "dimensions of scale and zero-point are not consistent with input tensor"
        )
    if axis < 0:
        raise RuntimeError("`axis` must be between 0 and number of dimensions of input")
    return along(axis, x, scale), along(axis, x, zero_point)


@kernel("fake_quantize_per_channel_affine_cachemask")
def per_channel(
    self: Tensor, scale: Tensor, zero_point: Tensor, axis: int, low: int, high: int
) -> tuple[Tensor, Tensor]:
    if scale.dtype != torch.float32:
        raise RuntimeError(f"Scale must be Float, found {checks.type_name(scale.dtype)}")
    if zero_point.dtype not in (torch.int32, torch.float32, torch.float16):
        found = checks.type_name(zero_point.dtype)
        raise RuntimeError(f"Zero-point must be Int32, Float or Half, found {found}")
    same_device(self, scale, zero_point)
    _check_levels(low, high)
    parameters = _channel_parameters(self, scale, zero_point, axis)
    if not zero_point.is_floating_point():
        require_between("fake_quantize_per_channel_affine", zero_point, low, high, _BAD_ZERO_POINT)
    return _fake_quantize(self, *parameters, low, high)


def _learned_zero(zero_point: Tensor, low: int, high: int) -> Tensor:
    whole = torch.empty_like(zero_point, dtype=torch.int32)
    return evaluate(whole, "saturated(rint((float)a), b, c)", torch.float32, zero_point, low, high)


def _first(parameter: Tensor, like: Tensor) -> Tensor:
    return _single(parameter[0], like)


@kernel("_fake_quantize_learnable_per_tensor_affine")
def learnable_per_tensor(
    self: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int, grad_factor: float = 1.0
) -> Tensor:
    zero = _learned_zero(_first(zero_point, self), low, high)
    return _fake_quantize(self, _first(scale, self), zero, low, high)[0]


@kernel("_fake_quantize_learnable_per_channel_affine")
def learnable_per_channel(
    self: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    axis: int,
    low: int,
    high: int,
    grad_factor: float = 1.0,
) -> Tensor:
    zero = _learned_zero(zero_point, low, high)
    return _fake_quantize(self, *_channel_parameters(self, scale, zero, axis), low, high)[0]


def _learnable_gradients(
    grad: Tensor, x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, factor: float
) -> tuple[Tensor, Tensor, Tensor]:
    if any(tensor.dtype not in (torch.float32, torch.bfloat16) for tensor in (grad, x, scale)):
        raise RuntimeError("The gradients of a learnable fake quantizer need float32 or bfloat16.")
    if grad.shape != x.shape:
        raise RuntimeError("`X` and `dY` are not the same size")
    if not low <= 0 <= high:
        raise RuntimeError(
            "`quant_min` should be less than or equal to `quant_max`, and the quantization range should include 0."
        )
    inside = "is_within(level_of(b, c, d, true), e, f)"
    operands = (grad, x, scale, zero, low, high, float(factor))
    grad_x, grad_scale, grad_zero = (
        evaluate(torch.empty_like(x, dtype=torch.float32), expression, torch.float32, *operands)
        for expression in (
            f"a * {inside}",
            "a * scale_gradient(b, c, d, e, f) * g",
            f"{inside} ? 0 : -a * c * g",
        )
    )
    grad_scale, grad_zero = (
        gradient.sum_to_size(scale.shape).reshape(-1) for gradient in (grad_scale, grad_zero)
    )
    return grad_x, grad_scale, grad_zero


@kernel("_fake_quantize_learnable_per_tensor_affine_backward")
def learnable_per_tensor_backward(
    grad: Tensor,
    self: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    low: int,
    high: int,
    grad_factor: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    zero = _learned_zero(_first(zero_point, self), low, high)
    return _learnable_gradients(grad, self, _first(scale, self), zero, low, high, grad_factor)


@kernel("_fake_quantize_learnable_per_channel_affine_backward")
def learnable_per_channel_backward(
    grad: Tensor,
    self: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    axis: int,
    low: int,
    high: int,
    grad_factor: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    parameters = _channel_parameters(self, scale, _learned_zero(zero_point, low, high), axis)
    return _learnable_gradients(grad, self, *parameters, low, high, grad_factor)


@kernel("_fused_moving_avg_obs_fq_helper")
def observe_and_fake_quantize(
    self: Tensor,
    observer_on: Tensor,
    fake_quant_on: Tensor,
    running_min: Tensor,
    running_max: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    averaging_const: float,
    low: int,
    high: int,
    ch_axis: int,
    per_row_fake_quant: bool = False,
    symmetric_quant: bool = False,
) -> tuple[Tensor, Tensor]:
    state = (running_min, running_max, scale, zero_point)
    same_device(self, *state)
    observes, enabled = _single(observer_on, self), _single(fake_quant_on, self)
    if ch_axis >= self.dim() or (per_row_fake_quant and ch_axis != 0):
        raise RuntimeError(
            f"ch_axis must be below the rank, and 0 for per-row parameters, not {ch_axis}"
        )
    if any(tensor.dtype != torch.float32 for tensor in (self, running_min, running_max)):
        raise RuntimeError("The fused observer needs its input and running range in float32.")
    if low >= high:
        raise RuntimeError("In ChooseQuantizationParams, qmin should be less than qmax")
    rows = len(self) if per_row_fake_quant else 1
    extremes = self.reshape(rows, -1).aminmax(dim=1)
    if per_row_fake_quant and not running_min.numel():
        for tensor, start in zip(state, (math.inf, -math.inf, 1, 0), strict=True):
            tensor.resize_(rows).fill_(start)
    if any(tensor.numel() != rows or tensor.dim() > 1 for tensor in state):
        raise RuntimeError(
            f"The observer's range, scale and zero point must each have {rows} elements."
        )

    least, most, scale, zero_point = (tensor.view(rows) for tensor in state)
    for running, seen in zip((least, most), extremes, strict=True):
        averaged = "!(int)c ? a : isinf(a) ? b : a + d * (b - a)"
        evaluate(running, averaged, torch.float32, running, seen, observes, float(averaging_const))
    for parameter, choose in ((scale, "chosen_scale"), (zero_point, "chosen_zero")):
        operands = (parameter, enabled, least, most, low, high, int(symmetric_quant))
        evaluate(parameter, f"(int)b ? {choose}(c, d, e, f, g) : a", widest_float(self), *operands)
    if not per_row_fake_quant:
        zero_point = zero_point.int()
    return _fake_quantize(
        self, along(0, self, scale), along(0, self, zero_point), low, high, enabled
    )
