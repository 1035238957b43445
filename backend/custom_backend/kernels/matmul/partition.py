"""Split-K and launch chunks on the gpu schedule: enough work to fill a device, and never too much for one launch."""

from collections.abc import Iterator

from custom_backend.dtypes import DType
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import ceil_div
from custom_backend.kernels.reductions.reduce import ReductionSpec, run_reduction
from custom_backend.runtime.schedule import Schedule
from custom_backend.runtime.variables import Packed
from custom_backend.view import View

# Multiplications for each compute unit in one launch. A display's watchdog allows half a second
# or more, and this takes a quarter of one at a billion a second.
_LONGEST_LAUNCH = 1 << 28
_WIDE_COST = 16  # of a multiplication of float64 or int64, on cards that are not built for them
_MAX_SPLIT_LENGTH = 1 << 15  # steps of a sum, so that one tile is no more than a unit's launch
_MIN_SPLIT_LENGTH = 32
_MIN_K_TO_SPLIT = 128  # a shorter sum is done before a second launch could add up its splits
_GROUPS_PER_UNIT = 2  # that a split aims for
_LAUNCH_CHUNK = block("matmul/launch_chunk.cl", "LaunchChunk")

UNTILED_COST = 16  # of a multiplication whose operands come from memory for it alone


def launch_chunks(
    schedule: Schedule, tasks: int, cost: int, dtype: DType, per_group: int = 1
) -> Iterator[tuple[int, Packed]]:
    """For each launch, its count of tasks and its LaunchChunk. A task is `cost` multiplications.

    Tasks are independent, so the cut changes no result. A work-group takes `per_group` at once.
    """
    cost *= per_group * (_WIDE_COST if dtype.size > 4 else 1)
    most = max(_LONGEST_LAUNCH // max(cost, 1), 1) * per_group * schedule.units
    launches = 1 if schedule.is_cpu else max(ceil_div(tasks, most), 1)
    for number in range(launches):
        first, end = number * tasks // launches, (number + 1) * tasks // launches
        yield end - first, _LAUNCH_CHUNK.pack(first=first, end=end)


def serial_chunks(schedule: Schedule, steps: int, cost: int) -> Iterator[tuple[int, int]]:
    """For steps that must run in order, and each take a work-group `cost` multiplications: a range for each launch."""
    if schedule.is_cpu:
        yield 0, steps
        return
    launches = max(ceil_div(steps, max(_LONGEST_LAUNCH // max(cost, 1), 1)), 1)
    for number in range(launches):
        yield number * steps // launches, (number + 1) * steps // launches


def split_length(schedule: Schedule, tiles: int, length: int) -> int:
    """The split-K length for `tiles` sums of `length` steps that keeps every compute unit busy."""
    splits = ceil_div(length, _MAX_SPLIT_LENGTH)
    if tiles < schedule.units and length >= _MIN_K_TO_SPLIT:
        splits = max(splits, ceil_div(_GROUPS_PER_UNIT * schedule.units, tiles))
    if splits <= 1:
        return max(length, 1)
    return ceil_div(length, splits * _MIN_SPLIT_LENGTH) * _MIN_SPLIT_LENGTH


def reduce_splits(out: View, partials: View) -> None:
    """Adds the splits in a fixed order. They are the first dimension of `partials`."""
    whole = out.shaped((1, *out.sizes), (0, *out.strides))
    run_reduction(ReductionSpec("sum", partials.dtype, (partials.dtype,)), whole, [partials], (0,))
