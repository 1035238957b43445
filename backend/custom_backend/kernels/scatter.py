"""Writes through checked slots. Repeated slots resolve in row-major order on every schedule.

`table` has the shape of `values`, with a stride of 0 along the dimensions that the index supplies.
"""

from functools import lru_cache
from math import prod
from typing import NamedTuple

from custom_backend.dtypes import DType
from custom_backend.kernels.combine import Combine
from custom_backend.kernels.indices import Slots
from custom_backend.kernels.library import kernel, longs
from custom_backend.kernels.segments import scatter_sorted
from custom_backend.kernels.walk import GRAIN, Walk, dims_of, in_row_major_order, merged
from custom_backend.runtime.device import Buffer, Device
from custom_backend.runtime.schedule import Schedule
from custom_backend.view import Ints, View

# Every owner reads all the slots, so beyond this many the reading outweighs the sharing.
_MAX_OWNERS = 16
_OWNED_BLOCK_BYTES = 4096
_CACHE_LINE = 64
_CACHED_BYTES = 1 << 18


class _Division(NamedTuple):
    walk: Walk
    owners: int
    owner_shift: int
    direct: bool


def scatter(
    table: View, slots: Slots, values: View, combine: Combine, guard: Buffer, distinct: bool = False
) -> None:
    """Does nothing if the guard is raised. `distinct` promises that no slot repeats.

    Unequal slots must address different elements; see `scatter_serially`.
    """
    if combine.name == "assign" and (distinct or values.unexpanded().numel == 1):
        _place(table, slots, values, guard)
    elif table.device.schedule.is_cpu and not combine.needs_whole_chain(table.dtype):
        device, strides = table.device, (table.strides, values.strides, slots.view.strides)
        division = _divide(
            device, device.schedule, table.sizes, strides, slots.count, slots.stride, table.dtype
        )
        _scatter_owned(table, slots, values, combine, guard, division)
    else:
        scatter_sorted(table, slots, values, combine, guard)


def scatter_serially(table: View, slots: Slots, values: View, combine: Combine, guard: Buffer) -> None:
    """For a table that overlaps itself: one work-item, in row-major order."""
    dims = dims_of(table.sizes, table.strides, values.strides, slots.view.strides)
    walk = Walk(table.device, dims, 3, multiple=table.numel)
    _scatter_owned(table, slots, values, combine, guard, _Division(walk, 1, 0, direct=True))


def _place(table: View, slots: Slots, values: View, guard: Buffer) -> None:
    device, index = table.device, slots.view
    walk = in_row_major_order(device, table.sizes, table.strides, values.strides, index.strides)
    macros = Combine().macros(table.dtype) | walk.macros
    device.launch(
        kernel(device, "scatter.cl", "place", SLOT=index.dtype, **macros),
        walk.items,
        *_operands(walk, table, slots, values),
        guard,
    )


def _scatter_owned(
    table: View, slots: Slots, values: View, combine: Combine, guard: Buffer, division: _Division
) -> None:
    device, walk = table.device, division.walk
    macros = combine.macros(table.dtype) | walk.macros
    device.launch(
        kernel(device, "scatter.cl", "scatter_owned", SLOT=slots.view.dtype, **macros),
        walk.chunks * division.owners,
        *_operands(walk, table, slots, values),
        *longs(division.owners, division.owner_shift, division.direct),
        combine.scale_argument(table.dtype),
        guard,
    )


def _operands(walk: Walk, table: View, slots: Slots, values: View) -> list[Buffer | bytes]:
    layout = walk.at(table.offset, values.offset, slots.view.offset)
    return [layout, table.buffer, values.buffer, slots.view.buffer, *longs(slots.count, slots.stride)]


@lru_cache(maxsize=1024)
def _divide(
    device: Device,
    schedule: Schedule,
    sizes: Ints,
    strides: tuple[Ints, ...],
    slot_count: int,
    slot_stride: int,
    dtype: DType,
) -> _Division:
    """Follow the table's memory, then share out first what lies outside the indexed dimensions."""
    # Only the indexed dimensions can collide. They sort as one, so they stay in row-major order.
    dims = sorted(dims_of(sizes, *strides), key=lambda dim: -(dim.strides[0] or slot_stride))
    colliding = [number for number, dim in enumerate(dims) if not dim.strides[0]]
    together = prod(dim.size for dim in dims[colliding[0] :]) if colliding else 1
    run = merged(dims)[-1].size if dims else 1
    walk = Walk(device, dims, 3, multiple=max(together, run))  # a chunk splits neither

    owners = 1
    if walk.count >= 2 * GRAIN:
        while owners < min(_MAX_OWNERS, schedule.units / walk.chunks):
            owners *= 2
    slot_bytes = max(slot_stride, 1) * dtype.size
    block = min(_OWNED_BLOCK_BYTES // slot_bytes, slot_count // (8 * owners))
    owner_shift = max(block, _CACHE_LINE // slot_bytes, 1).bit_length() - 1
    copies_rows = walk.inner.strides[0] != 0 and walk.inner.strides[2] == 0
    direct = owners == 1 and not copies_rows and slot_count * slot_bytes <= _CACHED_BYTES
    return _Division(walk, owners, owner_shift, direct)
