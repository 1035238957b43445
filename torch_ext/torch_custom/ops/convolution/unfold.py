"""Cutting tensors into patches, adding patches back together, and shuffling channels."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from custom_backend.kernels.copy.copy import apart_from, copy, fill_zero
from custom_backend.kernels.resampling import taps
from custom_backend.kernels.resampling.max_pool import Window
from custom_backend.kernels.resampling.resample import LARGEST_KEPT_TABLE, Axis, resample
from custom_backend.view import scratch
from torch_custom._device.memory import view_of
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core import checks
from torch_custom.ops.core.dtypes import COMPLEX, FLOATS, require_dtype
from torch_custom.ops.resampling._spatial import check_planes, per_axis, result_like

Sizes = Sequence[int]
_DTYPES = (*FLOATS, *COMPLEX, torch.bool)

_FEW_OVERLAPS = 32  # windows that hold one element


def _windows(
    op: str, sizes: Sizes, extent: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> tuple[list[Window], list[int]]:
    """The checked windows, and how many fit along each axis."""
    if any(len(values) != 2 for values in (sizes, extent, dilation, padding, stride)):
        raise RuntimeError(
            f"{op}: It is expected that sizes, dilation, padding and stride have 2 elements"
        )
    windows = list(
        map(
            Window,
            per_axis(op, "kernel size", extent, 2, 1),
            per_axis(op, "stride", stride, 2, 1),
            per_axis(op, "padding", padding, 2, 0),
            per_axis(op, "dilation", dilation, 2, 1),
        )
    )
    places = [window.places(size) for window, size in zip(windows, sizes, strict=True)]
    if min(places) < 1:
        raise RuntimeError(
            f"Given spatial size {tuple(sizes)}, kernel_size={tuple(extent)}, "
            f"dilation={tuple(dilation)}, padding={tuple(padding)}, calculated shape of the array "
            f"of sliding blocks as {tuple(places)}, but its components must be at least one."
        )
    return windows, places


@kernel("im2col", "im2col.out")
def im2col(
    self: Tensor, kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes, *,
    out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    check_planes("im2col", self, 2)
    (down, across), places = _windows(
        "im2col", self.shape[-2:], kernel_size, dilation, padding, stride
    )
    require_dtype("im2col", self.dtype, _DTYPES)
    shape = (*self.shape[:-3], self.shape[-3] * prod(kernel_size), prod(places))
    out = result_like(self, shape, out, channels_last=False)
    target = view_of(out.unflatten(-1, places).unflatten(-3, (self.shape[-3], *kernel_size)))
    image = source = apart_from(target, view_of(self))
    if any(padding):
        height, width = (
            size + 2 * more for size, more in zip(self.shape[-2:], padding, strict=True)
        )
        image = scratch(source.device, (*self.shape[:-2], height, width), source.dtype)
        fill_zero(image)
        corner = down.padding * width + across.padding
        copy(image.shaped(source.sizes, image.strides, corner), source)
    *outer, row, column = image.strides
    steps = (row * down.dilation, column * across.dilation, row * down.step, column * across.step)
    strides = [step * (size > 1) for step, size in zip((*outer, *steps), target.sizes, strict=True)]
    copy(target, image.shaped(target.sizes, strides))
    return out


@kernel("col2im", "col2im.out")
def col2im(
    self: Tensor, output_size: Sizes, kernel_size: Sizes, dilation: Sizes, padding: Sizes,
    stride: Sizes, *, out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    check_planes("col2im", self, 1)
    windows, places = _windows("col2im", output_size, kernel_size, dilation, padding, stride)
    channels, rest = divmod(self.shape[-2], prod(kernel_size))
    if rest or self.shape[-1] != prod(places):
        raise RuntimeError(
            f"Expected an input with a multiple of {prod(kernel_size)} rows (the product of "
            f"kernel_size) and {prod(places)} sliding blocks, but got {list(self.shape)}"
        )
    require_dtype("col2im", self.dtype, _DTYPES)
    out = result_like(self, (*self.shape[:-2], channels, *output_size), out, None, False)
    patches = self.unflatten(-1, places).unflatten(-3, (channels, *kernel_size))
    by_axis = patches.transpose(-3, -2).flatten(-4, -3).flatten(-2)
    axes = [
        Axis(dim, taps.unfolded, (count, *window, out.shape[dim]))
        for dim, count, window in zip(range(out.dim())[-2:], places, windows, strict=True)
    ]
    resample(view_of(out), view_of(by_axis), axes)
    return out


@kernel("unfold_backward")
def unfold_backward(grad_in: Tensor, input_sizes: Sizes, dim: int, size: int, step: int) -> Tensor:
    if step <= 0:
        raise ValueError(f"step is {step} but must be > 0")
    dim, shape = checks.wrap_dim(dim, len(input_sizes)), list(input_sizes) or [1]
    window = Window(size, step)
    count = window.places(shape[dim])
    expected = (*shape[:dim], count, *shape[dim + 1 :], size) if input_sizes else (size,)
    if grad_in.dim() != len(expected) or not checks.expands_to(grad_in.shape, expected):
        raise RuntimeError(
            f"unfold_backward: Expected a gradient of shape {list(expected)}, got {list(grad_in.shape)}"
        )
    out, grad_in = grad_in.new_empty(shape), grad_in.expand(expected)
    if count * size > LARGEST_KEPT_TABLE and size <= _FEW_OVERLAPS * step:
        # Parts of the windows that are a step long do not overlap. Earlier windows are added first, as on the CPU.
        covered = out.zero_().unfold(dim, size, step)
        for start in reversed(range(0, size, step)):
            covered[..., start : start + step].add_(grad_in[..., start : start + step])
        return out
    windows = grad_in.movedim(-1, dim).flatten(dim, dim + 1) if input_sizes else grad_in
    resample(
        view_of(out), view_of(windows), [Axis(dim, taps.unfolded, (count, *window, shape[dim]))]
    )
    return out.view(input_sizes)


@kernel("channel_shuffle")
def channel_shuffle(self: Tensor, groups: int) -> Tensor:
    if self.dim() <= 2:
        raise RuntimeError(
            f"channel_shuffle expects input with > 2 dims, but got input with sizes {list(self.shape)}"
        )
    if groups <= 0 or self.shape[1] % groups:
        raise RuntimeError(
            "Number of channels must be divisible by a positive number of groups. "
            f"Got {self.shape[1]} channels and {groups} groups."
        )
    out, each = result_like(self, self.shape), self.shape[1] // groups
    source = self.unflatten(1, (groups, each)).transpose(1, 2)
    copy(view_of(out.unflatten(1, (each, groups))), view_of(source))
    return out


@kernel("pixel_unshuffle")
def pixel_unshuffle(self: Tensor, downscale_factor: int) -> Tensor:
    """PyTorch's generic form would lose the memory format."""
    step = downscale_factor
    if self.dim() < 3 or step <= 0 or self.shape[-2] % step or self.shape[-1] % step:
        raise RuntimeError(
            "pixel_unshuffle expects at least 3 dimensions, and a positive downscale_factor that divides "
            f"the last two, but got {list(self.shape)} and {step}"
        )
    *batch, channels, height, width = self.shape
    height, width = height // step, width // step
    out = result_like(self, (*batch, channels * step * step, height, width))
    source = (
        self.unflatten(-1, (width, step)).unflatten(-3, (height, step)).movedim((-3, -1), (-4, -3))
    )
    copy(view_of(out.unflatten(-3, (channels, step, step))), view_of(source))
    return out
