"""Launches rois.cl. Maps are images x channels x height x width. Pooled arrays are not empty."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from custom_backend.kernels.copy.copy import copy, fill_zero
from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.lines import items_for
from custom_backend.kernels.core.numbers import real_argument
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import ceil_div
from custom_backend.kernels.matmul.partition import UNTILED_COST, serial_chunks
from custom_backend.runtime.buffer import Argument, Buffer
from custom_backend.view import Ints, View, channels_last_strides, scratch

_FILE = "vision/rois.cl"
_PARAMS = block(_FILE, "RoiParams")
_READS_A_BIN = 16  # about: four pixels for each of four samples
_CPU_LANES, _CPU_LANES_APART = 128, 16  # the second where channels are not adjacent


class Regions(NamedTuple):
    rois: View  # contiguous rows of an image's number and two corners
    owners: View  # those numbers in int64, fresh and checked
    status: Buffer
    scale: float
    sampling_ratio: int = 0
    is_aligned: bool = False


def align(pooled: View, map: View, regions: Regions) -> None:
    _pool("roi_align", pooled, map, regions, [pooled.buffer])


def pool(pooled: View, winners: View, map: View, regions: Regions) -> None:
    _pool("roi_pool", pooled, map, regions, [pooled.buffer, winners.buffer])


def align_backward(grad_map: View, grad: View, regions: Regions) -> None:
    sums = _channels_last(grad_map) if _repays_transposing(grad_map, grad) else grad_map
    fill_zero(sums)
    terms = _channels_last(grad)
    copy(terms, grad)
    schedule, (images, channels, height, _) = sums.device.schedule, sums.sizes
    blocks = images * ceil_div(channels, _lanes(sums))
    band = ceil_div(height, ceil_div(schedule.chunks, blocks)) if schedule.is_cpu else 1
    more = [terms.buffer, *longs(terms.offset)]
    _spread("roi_align_backward", sums, grad, regions, more, blocks * ceil_div(height, band), band)
    if sums is not grad_map:
        copy(grad_map, sums)


def pool_backward(grad_map: View, grad: View, winners: View, regions: Regions) -> None:
    """All are contiguous."""
    fill_zero(grad_map)
    more = [grad.buffer, *longs(grad.offset), winners.buffer, *longs(winners.offset)]
    _spread("roi_pool_backward", grad_map, grad, regions, more, prod(grad_map.sizes[:2]), 0)


def _channels_last(like: View) -> View:
    memory = scratch(like.device, like.sizes, like.dtype)
    return memory.shaped(like.sizes, channels_last_strides(like.sizes))


def _repays_transposing(map: View, pooled: View) -> bool:
    return map.strides[1] != 1 and pooled.numel * _READS_A_BIN > 2 * map.numel > 0


def _lanes(map: View) -> int:
    if not map.device.schedule.is_cpu:
        return 1
    return _CPU_LANES if map.strides[1] == 1 else _CPU_LANES_APART


def _pool(name: str, pooled: View, map: View, regions: Regions, more: Sequence[Argument]) -> None:
    if _repays_transposing(map, pooled):
        map, given = _channels_last(map), map
        copy(map, given)
    count, channels, *_ = pooled.sizes
    _launch(
        name, map, pooled, regions, more, count * ceil_div(channels, _lanes(map)), (0, count), 0
    )


def _spread(
    name: str,
    map: View,
    grad: View,
    regions: Regions,
    more: Sequence[Argument],
    tasks: int,
    band: int,
) -> None:
    schedule = map.device.schedule
    cost = prod(grad.sizes[2:]) * UNTILED_COST * schedule.group
    for chunk in serial_chunks(schedule, grad.sizes[0], cost):
        _launch(name, map, grad, regions, more, tasks, chunk, band)


def _launch(
    name: str, map: View, pooled: View, regions: Regions, more: Sequence[Argument], tasks: int,
    chunk: Ints, band: int,
) -> None:  # fmt: skip
    device, (images, channels, height, width) = map.device, map.sizes
    (image, channel, row, column), (count, _, bins_down, bins_across) = map.strides, pooled.sizes
    params = _PARAMS.pack(
        offset=map.offset, image=image, channel=channel, row=row, column=column,
        images=images, channels=channels, height=height, width=width,
        first_roi=regions.rois.offset, rois=count, bins_down=bins_down, bins_across=bins_across,
        sampling_ratio=regions.sampling_ratio, is_aligned=regions.is_aligned,
        first=chunk[0], end=chunk[1], band=band,
    )  # fmt: skip
    device.launch(
        kernel(device, _FILE, name, T=map.dtype, LANES=_lanes(map), IS_CHANNELS_LAST=channel == 1),
        items_for(device.schedule, tasks, _READS_A_BIN * pooled.numel // tasks),
        params,
        real_argument(regions.scale, map.dtype),
        *(view.buffer for view in (map, regions.rois, regions.owners)),
        regions.status,
        *more,
    )
