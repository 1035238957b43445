"""Launches grid_sample.cl. Grids, outputs and gradients are contiguous, and nothing is empty."""

from math import prod
from typing import NamedTuple

from custom_backend.dtypes import DType
from custom_backend.kernels.copy.copy import copy, fill_zero
from custom_backend.kernels.core.bounds import unguarded
from custom_backend.kernels.core.library import kernel
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import work_items
from custom_backend.kernels.indexing.combine import Combine
from custom_backend.kernels.indexing.indices import Slots, slot_dtype
from custom_backend.kernels.indexing.scatter import scatter
from custom_backend.kernels.pointwise.pointwise import Formula, apply
from custom_backend.view import View, scratch

_LAYOUT = block("resampling/grid_sample.cl", "Layout")


class Sampling(NamedTuple):
    taps: int  # along each axis: 1 nearest, 2 linear, 4 cubic
    padding: int  # 0 zeros, 1 border, 2 reflection
    align_corners: bool


def sample(out: View, source: View, grid: View, how: Sampling) -> None:
    _launch("sample", source, grid, how, out.offset, [source, out])


def grid_gradient(out: View, gradient: View, source: View, grid: View, how: Sampling) -> None:
    assert out.offset == 0
    _launch("grid_gradient", source, grid, how, gradient.offset, [source, gradient, out])


def source_gradient(out: View, gradient: View, grid: View, how: Sampling) -> None:
    """One ordered scatter for each corner, so the sums are the same on every run."""
    device, wide, (batch, channels, *sizes) = out.device, out.dtype.widened, out.sizes
    points, plane, corners = prod(grid.sizes[1:-1]), prod(sizes), how.taps ** len(sizes)
    slots = scratch(device, (corners, batch, points), slot_dtype(plane))
    weights = scratch(device, slots.sizes, wide)
    _launch("list_corners", out, grid, how, 0, [slots, weights], SLOT=slots.dtype)

    sums = out if out.dtype is wide else scratch(device, out.sizes, wide)
    fill_zero(sums)
    contributions = scratch(device, (batch, channels, points), wide)
    table = sums.shaped(contributions.sizes, (channels * plane, plane, 0))
    for corner in range(corners):
        slot, weight = (
            view.shaped(contributions.sizes, (points, 0, 1), corner * batch * points)
            for view in (slots, weights)
        )
        factors = [gradient.shaped(contributions.sizes, contributions.strides), weight]
        apply(Formula("a * b", (wide, wide), wide, wide), contributions, factors)
        scatter(table, Slots(slot, plane, 1), contributions, Combine("sum"), unguarded(device))
    if sums is not out:
        copy(out, sums)


def _launch(
    name: str, source: View, grid: View, how: Sampling, other_at: int, arrays: list[View],
    **macros: DType,
) -> None:  # fmt: skip
    device, (batch, channels, *sizes) = source.device, source.sizes
    points, spare = prod(grid.sizes[1:-1]), [0] * (3 - len(sizes))
    layout = _LAYOUT.pack(
        batch=batch, channels=channels, points=points,
        padding=how.padding, align_corners=how.align_corners,
        input_at=source.offset, batch_stride=source.strides[0], channel_stride=source.strides[1],
        size=[*sizes[::-1], *spare], stride=[*source.strides[:1:-1], *spare],
        grid_at=grid.offset, other_at=other_at,
    )  # fmt: skip
    program = kernel(
        device,
        "resampling/grid_sample.cl",
        name,
        T=source.dtype,
        AXES=len(sizes),
        TAPS=how.taps,
        **macros,
    )
    work = batch * points * (channels * how.taps ** len(sizes) if device.schedule.is_cpu else 1)
    device.launch(
        program,
        work_items(device.schedule, work),
        layout,
        *(view.buffer for view in (grid, *arrays)),
    )
