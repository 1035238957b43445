"""Launches max_pool.cl: sliding, adaptive and fractional windows over the last two or three axes."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from custom_backend.dtypes import FLOAT32
from custom_backend.kernels.copy.copy import apart_from, contiguous_copy, copy
from custom_backend.kernels.core.library import kernel
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import GRAIN, cached_walk, ceil_div
from custom_backend.kernels.resampling.resample import coordinate, without_axes
from custom_backend.runtime.sizes import maximum
from custom_backend.runtime.variables import Packed, joined
from custom_backend.view import View, scratch_in_order

_AXIS = block("resampling/max_pool.cl", "Axis")
_AXES = block("resampling/max_pool.cl", "Axes")
_ANY_LANE_STEP = 3


class Window(NamedTuple):
    """A sliding window along one axis."""

    extent: int = 1
    step: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def reach(self) -> int:
        return (self.extent - 1) * self.dilation + 1

    def places(self, size: int, ceil_mode: bool = False) -> int:
        spare = size + 2 * self.padding - self.reach
        count = (spare + (self.step - 1) * ceil_mode) // self.step + 1
        return count - (ceil_mode and (count - 1) * self.step >= size + self.padding)


def max_pool(
    out: View,
    indices: View,
    source: View,
    windows: Sequence[Window],
    lowest: Packed,
    adaptive: bool = False,
    samples: View | None = None,
) -> None:
    """`samples`, one row for each plane, make the windows fractional. `lowest` has the widened dtype."""
    if not out.numel:
        return
    source = apart_from(indices, apart_from(out, source))
    rank, spare = len(out.sizes), 3 - len(windows)
    if adaptive and _gains_from_channels_last(out, source, rank - len(windows) - 1):
        order = sorted(range(rank), key=lambda dim: dim == rank - len(windows) - 1)
        pooled, places = (scratch_in_order(view, order) for view in (out, indices))
        planes = source
        if source.strides[order[-1]] != 1:
            planes = scratch_in_order(source, order)
            copy(planes, source)
        max_pool(pooled, places, planes, windows, lowest, adaptive)
        copy(out, pooled)
        copy(indices, places)
        return
    dims = range(rank - len(windows), rank)
    axes = [_AXIS.pack(size=1, stride=0, length=1, **Window()._asdict())] * spare
    for dim, window in zip(dims, windows, strict=True):
        size, stride = source.sizes[dim], source.strides[dim]
        axes.append(_AXIS.pack(size=size, stride=stride, length=out.sizes[dim], **window._asdict()))
    rows = coordinate(out, -1)
    if samples is not None:
        samples = contiguous_copy(samples)
        rows = samples.shaped(out.sizes, samples.strides[:-1] + (0,) * len(windows))
    coordinates = [coordinate(out, dim) for dim in [-1] * spare + list(dims)]
    operands = (out, indices, without_axes(source, out.sizes, dims), rows, *coordinates)
    grain = maximum(GRAIN // ceil_div(source.numel, out.numel), 1) if adaptive else None
    strides = tuple(operand.strides for operand in operands)
    walk = cached_walk(out.device, out.device.schedule, out.sizes, strides, True, grain)

    _, _, across_planes, _, deeper, lower, further = walk.inner.strides
    padded = prod(
        source.sizes[d] + 2 * w.reach + w.step for d, w in zip(dims, windows, strict=True)
    )
    lane_step = 0
    slides = not adaptive and samples is None
    has_lanes = out.device.schedule.is_cpu and not (deeper or lower) and padded < 2**31
    is_channels_last = walk.inner.strides[:3] == (1, 1, 1) and not further and walk.inner.size >= 16
    takes_planes = (
        has_lanes and is_channels_last and samples is None and out.dtype.widened is FLOAT32
    )
    if has_lanes and slides and not takes_planes:
        apart = across_planes + further * windows[-1].step * source.strides[-1]
        lane_step = apart if apart in (1, 2) else _ANY_LANE_STEP
    program = kernel(
        out.device,
        "resampling/max_pool.cl",
        "max_pool",
        T=out.dtype,
        ADAPTIVE=adaptive,
        FRACTIONAL=samples is not None,
        SAMPLES=0 if samples is None else len(windows),
        LANE_STEP=lane_step,
        ACROSS_PLANES=takes_planes,
        **walk.macros,
    )
    out.device.launch(
        program,
        walk.items,
        walk.at(out.offset, indices.offset, source.offset, 0, 0, 0, 0),
        out.buffer,
        indices.buffer,
        source.buffer,
        (samples or source).buffer,
        _AXES.pack(axis=joined(axes)),
        lowest,
    )


def _gains_from_channels_last(out: View, source: View, channels: int) -> bool:
    """Adaptive windows vary in width, so only planes that lie side by side fill a vector."""
    return (
        source.device.schedule.is_cpu
        and source.dtype.widened is FLOAT32
        and source.numel >= GRAIN
        and source.sizes[channels] >= 16
        and (source.strides[channels], out.strides[channels]) != (1, 1)
    )
