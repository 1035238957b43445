"""Writes through checked slots. Repeated slots resolve in row-major order on every schedule.

`table` has the shape of `values`, with a stride of 0 along the dimensions that the index supplies.
"""

from math import prod

from custom_backend.dtypes import INT64
from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.walk import GRAIN, Walk, dims_of, in_row_major_order, merged
from custom_backend.kernels.indexing.buckets import scatter_bucketed, writes_rows
from custom_backend.kernels.indexing.combine import Combine
from custom_backend.kernels.indexing.indices import Slots, slot_dtype
from custom_backend.kernels.indexing.segments import scatter_sorted
from custom_backend.kernels.pointwise.pointwise import Formula, Position, apply
from custom_backend.runtime.buffer import Argument, Buffer
from custom_backend.runtime.device import Device
from custom_backend.runtime.schedule import Schedule
from custom_backend.runtime.sizes import cache_by_sizes
from custom_backend.view import Constant, Ints, View, scratch, span

_SHORT_RUN = 16
_WIDE_ROW_BYTES = 128
_MANY_CORES = 4
_SHARED_CACHE_BYTES = 32 << 20


def scatter(
    table: View,
    slots: Slots,
    values: View,
    combine: Combine,
    status: Buffer,
    distinct: bool = False,
) -> None:
    """Does nothing if the status flag is raised. `distinct` promises that no slot repeats.

    Unequal slots must address different elements; see `scatter_serially`. On the cpu schedule, a sum or
    a product into float32 also takes narrower floats.
    """
    device, schedule = table.device, table.device.schedule
    strides = (table.strides, values.strides, slots.view.strides)
    is_unordered = combine.name == "assign" and (distinct or values.unexpanded().numel == 1)
    # Cores that write to one small table take its cache lines from each other.
    is_contended = schedule.is_cpu and slots.stay_in_cache(table.dtype) and table.numel >= GRAIN
    if is_unordered and not (is_contended and slots.view.strides[-1]):
        walk = in_row_major_order(device, table.sizes, *strides)
        macros = combine.macros(table.dtype) | walk.macros
        program = kernel(
            device, "indexing/scatter.cl", "scatter_unordered", SLOT=slots.view.dtype, **macros
        )
        device.launch(program, walk.items, *_operands(walk, table, slots, values), status)
    elif not schedule.is_cpu or combine.needs_whole_segment(table.dtype):
        scatter_sorted(table, slots, values, combine, status)
    else:
        walk = _in_independent_chunks(device, schedule, table.sizes, strides, slots.stride)
        if not _gains_from_buckets(walk, table, slots):
            _scatter_in_order(walk, table, slots, values, combine, status)
            return
        if _has_short_colliding_runs(walk, schedule):
            table, slots = _flattened(table, slots)
            strides = (table.strides, values.strides, slots.view.strides)
            walk = _in_independent_chunks(device, schedule, table.sizes, strides, slots.stride)
        scatter_bucketed(walk, table, slots, values, combine, status)


def _gains_from_buckets(walk: Walk, table: View, slots: Slots) -> bool:
    """Sorting narrow writes into buckets is several times their own work, so it needs cores or a far table."""
    units, size = table.device.schedule.units, table.dtype.size
    if walk.count < 2 * GRAIN:
        return False
    is_wide = writes_rows(walk) and walk.inner.size * size >= _WIDE_ROW_BYTES
    if not is_wide and units < _MANY_CORES:
        return not slots.are_local and slots.limit * slots.stride * size > _SHARED_CACHE_BYTES
    return (writes_rows(walk) and walk.chunks < units) or not slots.stay_in_cache(table.dtype)


def _has_short_colliding_runs(walk: Walk, schedule: Schedule) -> bool:
    """As when each element of a narrow table's rows has its own index."""
    table_step, _, slot_step = walk.inner.strides
    is_short = table_step != 0 and slot_step != 0 and walk.inner.size < _SHORT_RUN
    return is_short and walk.chunks < schedule.units


def _flattened(table: View, slots: Slots) -> tuple[View, Slots]:
    """Slots that count the table's elements, so that all the positions make one run."""
    limit = span(table.sizes, table.strides) + (slots.limit - 1) * slots.stride
    flat = scratch(table.device, table.sizes, slot_dtype(limit))
    numbers = [Constant(value, INT64) for value in longs(slots.limit, slots.stride)]
    formula = Formula("(ulong)a < c ? a * d + b : -1", (INT64,) * 4, INT64, INT64)
    apply(formula, flat, [slots.view, Position(0, table.strides), *numbers])
    return table.shaped(table.sizes, (0,) * len(table.sizes)), Slots(
        flat, limit, 1, slots.are_local
    )


def scatter_serially(
    table: View, slots: Slots, values: View, combine: Combine, status: Buffer
) -> None:
    """For a table that overlaps itself: one work-item, in row-major order."""
    dims = dims_of(table.sizes, table.strides, values.strides, slots.view.strides)
    walk = Walk(table.device, dims, 3, multiple=table.numel)
    _scatter_in_order(walk, table, slots, values, combine, status)


def _scatter_in_order(
    walk: Walk, table: View, slots: Slots, values: View, combine: Combine, status: Buffer
) -> None:
    device = table.device
    macros = combine.macros(table.dtype, values.dtype) | walk.macros
    device.launch(
        kernel(
            device,
            "indexing/scatter.cl",
            "scatter_in_order",
            SLOT=slots.view.dtype,
            WRITES_ROWS=writes_rows(walk),
            SHORT_RUNS=walk.inner.size < _SHORT_RUN and walk.count >= GRAIN,
            UNIT_STRIDE=slots.stride == 1,
            **macros,
        ),
        walk.chunks,
        *_operands(walk, table, slots, values),
        combine.scale_argument(table.dtype),
        status,
    )


def _operands(walk: Walk, table: View, slots: Slots, values: View) -> list[Argument]:
    layout = walk.at(table.offset, values.offset, slots.view.offset)
    return [
        layout,
        table.buffer,
        values.buffer,
        slots.view.buffer,
        *longs(slots.limit, slots.stride),
    ]


@cache_by_sizes(1024)
def _in_independent_chunks(
    device: Device, _: Schedule, sizes: Ints, strides: tuple[Ints, ...], slot_stride: int
) -> Walk:
    """Follows the table's memory, and cuts only what lies outside the indexed dimensions."""
    # Only the indexed dimensions can collide. They sort as one, so they stay in row-major order.
    dims = sorted(dims_of(sizes, *strides), key=lambda dim: -(dim.strides[0] or slot_stride))
    colliding = [number for number, dim in enumerate(dims) if not dim.strides[0]]
    together = prod(dim.size for dim in dims[colliding[0] :]) if colliding else 1
    run = merged(dims)[-1].size if dims else 1
    return Walk(device, dims, 3, multiple=max(together, run))
