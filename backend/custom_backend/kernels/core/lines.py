"""Work division for kernels that treat each line along one dimension on its own."""

from collections.abc import Sequence

from custom_backend.kernels.core.walk import Walk, cached_walk, ceil_div, work_items
from custom_backend.runtime.schedule import Schedule
from custom_backend.runtime.sizes import maximum, minimum
from custom_backend.view import View

_LONGEST_SHARE = 32  # of a row for one work-item, while some of a GPU's units have no row
_LEAST_SHARE = 4


def over_lines(views: Sequence[View]) -> Walk:
    """Steps to the first element of each line. Lines lie along the last dimension."""
    device, strides = views[0].buffer.device, tuple([view.strides[:-1] for view in views])
    return cached_walk(device, device.schedule, views[0].sizes[:-1], strides, True)


def items_for(schedule: Schedule, tasks: int, cost: int) -> int:
    """How many work-items share tasks that each cost as much as `cost` plain elements."""
    if schedule.is_cpu:
        return minimum(tasks, work_items(schedule, tasks * maximum(cost, 1)))
    return work_items(schedule, tasks)


def splits_per_row(schedule: Schedule, rows: int, length: int) -> int:
    """Among how many groups each row is split, so that a few long ones fill a GPU.

    There are few enough for one group to combine, with a work-item for each split.
    """
    if schedule.is_cpu or rows >= schedule.units or length <= _LONGEST_SHARE * schedule.group:
        return 1
    worthwhile = length // (_LEAST_SHARE * schedule.group)
    return min(ceil_div(schedule.chunks, max(rows, 1)), worthwhile, schedule.group)


def with_last(view: View, dim: int) -> View:
    """`dim` moved to the end. A 0-dim view becomes a row of one."""
    sizes, strides = view.sizes, view.strides
    if not sizes:
        return view.shaped((1,), (1,))
    if dim == len(sizes) - 1:
        return view
    return view.shaped(
        (*sizes[:dim], *sizes[dim + 1 :], sizes[dim]),
        (*strides[:dim], *strides[dim + 1 :], strides[dim]),
    )
