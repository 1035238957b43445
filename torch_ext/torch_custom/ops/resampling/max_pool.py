"""Max pooling with fixed, adaptive and fractional windows, and unpooling."""

from functools import partial
from math import prod

import torch
from torch import Tensor

from custom_backend.kernels.copy.copy import copy
from custom_backend.kernels.core.bounds import ErrorSpec
from custom_backend.kernels.indexing.combine import Combine
from custom_backend.kernels.resampling.max_pool import Window, max_pool
from custom_backend.view import Ints
from torch_custom._device.memory import DTYPES, TORCH_DTYPES, view_of
from torch_custom._dispatch.outputs import check_out
from torch_custom._dispatch.placement import no_overlap, same_device
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core import checks
from torch_custom.ops.core.dtypes import FLOATS, REALS, require_dtype
from torch_custom.ops.core.memory_formats import strides_for
from torch_custom.ops.core.scalars import element_bytes, identity_of
from torch_custom.ops.indexing import _access
from torch_custom.ops.resampling._pooling import (
    Sizes,
    adaptive_shape,
    check_adaptive_gradient,
    sliding_windows,
)
from torch_custom.ops.resampling._spatial import (
    check_gradient,
    check_planes,
    keeps_channels_last,
    per_axis,
    result_like,
)

_BAD_INDEX = ErrorSpec(
    RuntimeError, "Found an invalid max index: {value} (output volumes are of size {size})"
)


def _maxima(
    self: Tensor,
    shape: Ints,
    windows: list[Window],
    out: Tensor | None,
    indices: Tensor | None,
    adaptive: bool = False,
    samples: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    check_out(indices, torch.int64, self)
    channels_last = samples is None and keeps_channels_last(self, len(windows))
    out = result_like(self, shape, out, None, channels_last)
    indices = result_like(self, shape, indices, torch.int64, channels_last)
    no_overlap(out, indices)
    lowest = element_bytes(
        identity_of("amax", self.dtype), TORCH_DTYPES[DTYPES[self.dtype].widened]
    )
    rows = None if samples is None else view_of(samples)
    max_pool(view_of(out), view_of(indices), view_of(self), windows, lowest, adaptive, rows)
    return out, indices


def _max_pool(
    axes: int, self: Tensor, kernel_size: Sizes, stride: Sizes = (), padding: Sizes = (0,),
    dilation: Sizes = (1,), ceil_mode: bool = False, *, out: Tensor | None = None,
    indices: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    op = f"max_pool{axes}d"
    windows, shape = sliding_windows(
        op, axes, self, kernel_size, stride, padding, dilation, ceil_mode
    )
    require_dtype(op, self.dtype, REALS)
    if (
        axes == 3
        and out is None
        and self.dim() == 4
        and not self.is_contiguous()
        and self[None].is_contiguous(memory_format=torch.channels_last_3d)
    ):
        strides = strides_for((1, *shape), True)[1:]
        out, indices = (
            self.new_empty_strided(shape, strides, dtype=dtype) for dtype in (None, torch.int64)
        )
    return _maxima(self, shape, windows, out, indices)


def _adaptive_max_pool(
    axes: int, self: Tensor, output_size: Sizes, *, out: Tensor, indices: Tensor
) -> tuple[Tensor, Tensor]:
    op = f"adaptive_max_pool{axes}d"
    shape = adaptive_shape(op, axes, self, output_size)
    require_dtype(op, self.dtype, FLOATS)
    return _maxima(self, shape, [Window()] * axes, out, indices, adaptive=True)


def _fractional_max_pool(
    axes: int, self: Tensor, kernel_size: Sizes, output_size: Sizes, random_samples: Tensor, *,
    output: Tensor, indices: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    op = f"fractional_max_pool{axes}d"
    windows = [Window(extent) for extent in per_axis(op, "kernel_size", kernel_size, axes, 1)]
    shape = adaptive_shape(op, axes, self, output_size)
    for window, size, length in zip(windows, self.shape[-axes:], output_size, strict=True):
        if max(length, 1) + window.extent - 1 > size:
            raise RuntimeError(
                f"{op}(): pool size {window.extent} too large relative to input size {size}"
            )
    same_device(self, random_samples)
    if random_samples.dtype != self.dtype:
        raise RuntimeError("Expect _random_samples to have the same dtype as input")
    batched = self.dim() == axes + 2
    batch, channels = self.shape[0] if batched else 1, self.shape[-axes - 1]
    if random_samples.shape[1:] != (channels, axes) or len(random_samples) < batch:
        raise RuntimeError(
            f"Expect _random_samples of the shape {[batch, channels, axes]}, "
            f"got {list(random_samples.shape)}"
        )
    require_dtype(op, self.dtype, FLOATS)
    samples = random_samples[:batch] if batched else random_samples[0]
    return _maxima(self, shape, windows, output, indices, samples=samples)


def _spread(
    op: str, axes: int, values: Tensor, indices: Tensor, shape: Sizes, combine: str,
    channels_last: bool, out: Tensor | None,
) -> Tensor:  # fmt: skip
    """Zeros of `shape`, with each value at its checked index in its own plane."""
    same_device(values, indices)
    if indices.dtype != torch.int64:
        raise RuntimeError(
            f"elements in indices should be type int64 but got: {checks.type_name(indices.dtype)}"
        )
    if indices.shape != values.shape:
        raise RuntimeError(
            f"Expected shape of indices to be: {list(values.shape)} but got: {list(indices.shape)}"
        )
    check_out(out, values.dtype, values, indices)
    result = result_like(values, shape, None, None, channels_last).zero_()
    planes = result.view(*shape[:-axes], prod(shape[-axes:]))
    positions, flat = (view_of(tensor.flatten(-axes)) for tensor in (indices, values))
    change = _access.Update(
        f"aten::{op}",
        planes.dim() - 1,
        positions,
        flat,
        _BAD_INDEX,
        Combine(combine),
        is_local=True,
    )
    _access.update(planes, change, planes)
    if out is None:
        return result
    copy(view_of(result_like(values, shape, out, None, channels_last)), view_of(result))
    return out


def _max_backward(
    name: str, axes: int, grad_output: Tensor, self: Tensor, *rest: Tensor,
    grad_input: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """The indices, which come last, say all that the window arguments before them could."""
    op = f"{name}_backward"
    shape = adaptive_shape(op, axes, self, grad_output.shape[-axes:])
    check_gradient(op, grad_output, shape, self)
    if "adaptive" in name:
        check_adaptive_gradient(op, grad_output)
    require_dtype(op, self.dtype, FLOATS)
    is_always_contiguous = "fractional" in name or name == "adaptive_max_pool3d"
    channels_last = not is_always_contiguous and keeps_channels_last(self, axes)
    return _spread(op, axes, grad_output, rest[-1], self.shape, "sum", channels_last, grad_input)


def _max_unpool(
    axes: int, self: Tensor, indices: Tensor, output_size: Sizes, stride: Sizes = (1,),
    padding: Sizes = (0,), *, out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    op = f"max_unpool{axes}d"
    check_planes(op, self, axes)
    per_axis(op, "stride", stride, axes, 1)
    shape = adaptive_shape(op, axes, self, output_size)
    require_dtype(op, self.dtype, FLOATS)
    channels_last = axes == 2 and keeps_channels_last(self, axes)
    return _spread(op, axes, self, indices, shape, "assign", channels_last, out)


for _axes in (2, 3):
    _max, _adaptive = f"max_pool{_axes}d_with_indices", f"adaptive_max_pool{_axes}d"
    _fractional = f"fractional_max_pool{_axes}d"
    kernel(_max, f"{_max}.out")(partial(_max_pool, _axes))
    kernel(f"{_adaptive}.out")(partial(_adaptive_max_pool, _axes))
    kernel(f"{_fractional}.output")(partial(_fractional_max_pool, _axes))
    for _name in (_max, _adaptive, _fractional):
        kernel(f"{_name}_backward", f"{_name}_backward.grad_input")(
            partial(_max_backward, _name, _axes)
        )
    kernel(f"max_unpool{_axes}d", f"max_unpool{_axes}d.out")(partial(_max_unpool, _axes))
