"""Builds and launches a kernel that is written over loops.cl."""

from collections.abc import Sequence
from math import isqrt, prod
from typing import Literal, NamedTuple

from custom_backend.dtypes import INT32, INT64, UINT64
from custom_backend.kernels.core.bounds import flag_of
from custom_backend.kernels.core.library import generated, longs
from custom_backend.kernels.core.sections import with_sections
from custom_backend.kernels.core.walk import GRAIN, ceil_div, work_items
from custom_backend.runtime.buffer import Argument
from custom_backend.runtime.schedule import Schedule
from custom_backend.runtime.variables import number
from custom_backend.view import View, scratch, span

_LONGEST_SUM = (
    2048  # terms that one accumulator takes in turn, beyond which its rounding errors add up
)
_EVERY_STAGE = -1
_MAX_SPLITS = 1024
_MIN_GPU_STEPS = 16
_GPU_GROUPS_PER_UNIT = 8
_NARROW_INDEX_LIMIT = 1 << 30  # leaves room for loops to run past their ends


class Generated(NamedTuple):
    """Its parameters are a pointer and an offset for each operand, the sizes, the numbers, the status
    record if it is `checks_status`, and STAGE_PARAMETERS.
    """

    name: str
    source: str
    loop_kind: Literal["map", "rows", "columns"] = (
        "map"  # the lanes of "rows" lie along the reduction
    )
    width: int = 64  # of a block on the cpu schedule, in whole vectors
    span: int = 1024
    cost: int = 1  # of an element, in additions of two tensors
    numbers: str = ""  # their codes in `struct`
    accumulators: int = 0
    stages: int = 1  # the launches that it takes when it is split; 1 if it cannot be
    ends_with_pass: bool = False  # its last stage has steps too
    checks_status: bool = False
    is_dynamic: bool = False  # then one build serves every extent


class Extent(NamedTuple):
    """The positions that are kept and those that are reduced, each as outer and innermost."""

    outer: int
    inner: int
    reduced_outer: int
    reduced_inner: int


class _Tiling(NamedTuple):
    tiles: int
    team: int
    splits: int


def launch(
    kernel: Generated,
    extent: Extent,
    operands: Sequence[View],
    sizes: Sequence[int],
    numbers: Sequence[float],
) -> None:
    if not extent.outer * extent.inner:
        return
    device = operands[0].device
    schedule = device.schedule
    width, length = (kernel.width, kernel.span) if schedule.is_cpu else (1, 1)
    tiles, team, splits = _tiling(kernel, extent, schedule, width, length)
    may_split = splits > 1 or (kernel.is_dynamic and kernel.stages > 1)
    max_index = max(prod(extent), *(span(operand.sizes, operand.strides) for operand in operands))
    program = generated(
        device, kernel.source, kernel.name, with_sections,
        INDEX=INT32 if max_index < _NARROW_INDEX_LIMIT else INT64,
        WIDTH=width, SPAN=length, TEAM=team, SPLIT=may_split,
    )  # fmt: skip

    arguments: list[Argument] = []
    for operand in operands:
        arguments += [operand.buffer, *longs(operand.offset)]
    arguments += [*longs(*sizes), *map(number, numbers, kernel.numbers)]
    if kernel.checks_status:
        arguments.append(flag_of(device))
    work = prod(extent) * kernel.cost
    if splits == 1:
        arguments += [*longs(_EVERY_STAGE, 1, 1), device.placeholder] if may_split else []
        device.launch(program, _items(schedule, tiles * team, work), *arguments)
        return
    partials = scratch(device, (kernel.accumulators, splits, extent.outer, extent.inner), UINT64)
    for stage in range(kernel.stages):
        has_steps = stage < kernel.stages - 1 or kernel.ends_with_pass
        tasks_per_tile = splits if has_steps else 1
        items = _items(
            schedule, tiles * tasks_per_tile * team, work if has_steps else partials.numel
        )
        device.launch(
            program, items, *arguments, *longs(stage, splits, tasks_per_tile), partials.buffer
        )


def _tiling(
    kernel: Generated, extent: Extent, schedule: Schedule, width: int, length: int
) -> _Tiling:
    outer, inner, reduced_outer, reduced_inner = extent
    team, steps = 1, reduced_outer * reduced_inner
    if kernel.loop_kind == "rows":
        tiles, terms = outer * inner, reduced_outer * ceil_div(reduced_inner, width)
        if not schedule.is_cpu:
            enough = 1 << max(steps - 1, 0).bit_length()
            team = schedule.group if kernel.is_dynamic else min(enough, schedule.group)
        steps = reduced_outer * ceil_div(reduced_inner, length)
    else:
        tiles, terms = outer * ceil_div(inner, length), steps
    if kernel.stages == 1:
        return _Tiling(tiles, team, 1)
    if schedule.is_cpu:
        wanted = ceil_div(2 * schedule.units, tiles) if schedule.units > 1 else 1
        worthwhile = prod(extent) * kernel.cost // (4 * GRAIN * tiles)
    else:
        wanted = schedule.units * _GPU_GROUPS_PER_UNIT * schedule.group // (tiles * team)
        worthwhile = steps // (team * _MIN_GPU_STEPS)
        # One team combines all the splits' partial results, which should take no longer than a split.
        worthwhile = min(
            worthwhile, isqrt(steps // max(kernel.accumulators, 1)) if team == 1 else steps
        )
    splits = max(min(wanted, worthwhile), ceil_div(terms, team * _LONGEST_SUM))
    return _Tiling(tiles, team, max(min(splits, steps, _MAX_SPLITS), 1))


def _items(schedule: Schedule, tasks: int, work: int) -> int:
    if not schedule.is_cpu:
        return work_items(schedule, tasks)
    return max(min(tasks, ceil_div(work, GRAIN), schedule.chunks), 1)
