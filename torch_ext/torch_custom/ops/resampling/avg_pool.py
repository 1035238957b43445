"""Average pooling, with fixed and adaptive windows."""

from functools import partial
from math import prod

import torch
from torch import Tensor

from custom_backend.dtypes import INT64
from custom_backend.kernels.pointwise.pointwise import Formula, apply
from custom_backend.kernels.resampling import taps
from custom_backend.kernels.resampling.resample import Axis, resample, uploaded
from custom_backend.view import Ints
from torch_custom._device.memory import view_of
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core.dtypes import FLOATS, require_dtype
from torch_custom.ops.core.memory_formats import is_channels_last
from torch_custom.ops.resampling._pooling import (
    Sizes,
    adaptive_shape,
    check_adaptive_gradient,
    sliding_windows,
)
from torch_custom.ops.resampling._spatial import check_gradient, keeps_channels_last, result_like


def _averaged_axes(
    axes: int, self: Tensor, extent: Sizes, stride: Sizes, padding: Sizes, ceil_mode: bool,
    count_include_pad: bool, divisor_override: int | None,
) -> tuple[list[Axis], Ints]:  # fmt: skip
    op = f"avg_pool{axes}d"
    windows, shape = sliding_windows(op, axes, self, extent, stride, padding, (1,), ceil_mode)
    if divisor_override == 0:
        raise RuntimeError("divisor must be not zero")
    if axes == 3 and any(w.extent > size for w, size in zip(windows, self.shape[-3:], strict=True)):
        raise RuntimeError(
            f"input image {list(self.shape[-3:])} smaller than kernel size {list(extent)}"
        )
    require_dtype(op, self.dtype, (*FLOATS, torch.int64))
    divisors: list[int | str] = ["padded" if count_include_pad else "inside"] * axes
    if divisor_override:
        divisors = [*[1] * (axes - 1), divisor_override]
    return [
        Axis(dim, taps.windows, (self.shape[dim], shape[dim], *window[:3], divisor))
        for dim, window, divisor in zip(range(self.dim())[-axes:], windows, divisors, strict=True)
    ], shape


def _avg_pool(
    axes: int, self: Tensor, kernel_size: Sizes, stride: Sizes = (), padding: Sizes = (0,),
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None,
    *, out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    along, shape = _averaged_axes(
        axes, self, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )
    out = result_like(self, shape, out, None, axes == 2 and is_channels_last(self))
    target = view_of(out)
    resample(target, view_of(self), along)
    if self.dtype == torch.int64 and target.numel:  # sums so far: integers can divide only once
        counts = [
            axis.rule(*axis.arguments).divisors.reshape(-1, *[1] * (len(shape) - 1 - axis.dim))
            for axis in along
        ]
        divisors = uploaded(target.device, prod(counts[1:], start=counts[0]), INT64)
        quotient = Formula("b == -1 ? negate(a) : a / b", (INT64, INT64), INT64, INT64)
        apply(quotient, target, [target, divisors])
    return out


def _averages_backward(
    op: str,
    axes: int,
    grad_output: Tensor,
    self: Tensor,
    along: list[Axis],
    shape: Ints,
    out: Tensor | None,
) -> Tensor:
    check_gradient(op, grad_output, shape, self)
    require_dtype(op, self.dtype, FLOATS)
    result = result_like(self, self.shape, out, None, axes == 2 and keeps_channels_last(self, 2))
    backward = [axis._replace(backward=True) for axis in reversed(along)]
    resample(view_of(result), view_of(grad_output), backward)
    return result


def _avg_pool_backward(
    axes: int, grad_output: Tensor, self: Tensor, kernel_size: Sizes, stride: Sizes, padding: Sizes,
    ceil_mode: bool, count_include_pad: bool, divisor_override: int | None, *, grad_input: Tensor,
) -> Tensor:  # fmt: skip
    along, shape = _averaged_axes(
        axes, self, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )
    op = f"avg_pool{axes}d_backward"
    return _averages_backward(op, axes, grad_output, self, along, shape, grad_input)


def _adaptive_axes(axes: int, self: Tensor, shape: Ints) -> list[Axis]:
    dims = range(self.dim())[-axes:]
    changed = [dim for dim in dims if self.shape[dim] != shape[dim]]
    return [Axis(dim, taps.adaptive_windows, (self.shape[dim], shape[dim])) for dim in changed]


def _adaptive_avg_pool(
    axes: int, self: Tensor, output_size: Sizes, *, out: Tensor | None = None
) -> Tensor:
    op = f"adaptive_avg_pool{axes}d"
    shape = adaptive_shape(op, axes, self, output_size)
    require_dtype(op, self.dtype, FLOATS)
    result = result_like(self, shape, out, None, axes == 2 and keeps_channels_last(self, axes))
    resample(view_of(result), view_of(self), _adaptive_axes(axes, self, shape))
    return result


def _adaptive_avg_pool_backward(
    axes: int, grad_output: Tensor, self: Tensor, *, grad_input: Tensor | None = None
) -> Tensor:
    op = f"adaptive_avg_pool{axes}d_backward"
    shape = adaptive_shape(op, axes, self, grad_output.shape[-axes:])
    check_adaptive_gradient(op, grad_output)
    along = _adaptive_axes(axes, self, shape)
    return _averages_backward(op, axes, grad_output, self, along, shape, grad_input)


for _axes in (2, 3):
    _mean = f"adaptive_avg_pool{_axes}d"
    kernel(f"avg_pool{_axes}d", f"avg_pool{_axes}d.out")(partial(_avg_pool, _axes))
    kernel(f"avg_pool{_axes}d_backward.grad_input")(partial(_avg_pool_backward, _axes))
    kernel(f"_{_mean}", f"{_mean}.out")(partial(_adaptive_avg_pool, _axes))
    kernel(f"_{_mean}_backward")(partial(_adaptive_avg_pool_backward, _axes))


kernel("adaptive_avg_pool3d_backward.grad_input")(partial(_adaptive_avg_pool_backward, 3))
