"""Launches buckets.cl."""

from custom_backend.dtypes import INT64, UINT8, UINT32
from custom_backend.kernels.core.library import Macros, kernel, longs
from custom_backend.kernels.core.scan import counts_to_starts
from custom_backend.kernels.core.walk import Walk, ceil_div, chunk_size
from custom_backend.kernels.indexing.combine import Combine
from custom_backend.kernels.indexing.indices import Slots
from custom_backend.runtime.buffer import Argument, Buffer
from custom_backend.view import View, scratch, span

_MAX_BUCKETS = 256  # as in buckets.cl
_BUCKET_BYTES = 1 << 18  # of the table; fits a core's own cache


def writes_rows(walk: Walk) -> bool:
    """Whether each run of a scatter's walk has a single slot, and its own element at every step."""
    table_step, _, slot_step = walk.inner.strides
    return table_step != 0 and slot_step == 0


def scatter_bucketed(
    walk: Walk, table: View, slots: Slots, values: View, combine: Combine, status: Buffer
) -> None:
    device, rows = table.device, writes_rows(walk)
    table_span = span(table.sizes, table.strides) + (slots.limit - 1) * slots.stride
    wanted = max(table_span * table.dtype.size // _BUCKET_BYTES, device.schedule.chunks)
    shift = ((table_span - 1) // min(wanted, _MAX_BUCKETS)).bit_length()
    buckets = ((table_span - 1) >> shift) + 1
    run = walk.inner.size if rows else 1
    chunk = chunk_size(device.schedule, walk.count, run)
    chunks = ceil_div(walk.count, chunk)

    offset = UINT32 if table_span < 2**32 else INT64
    write_bytes = 2 * max(offset.size, INT64.size if rows else values.dtype.size)
    writes = scratch(device, [walk.count // run * write_bytes], UINT8)
    starts = scratch(device, [buckets * chunks + 1], INT64)
    macros: Macros = {
        "SLOT": slots.view.dtype,
        "OFFSET": offset,
        "WRITES_ROWS": rows,
        **walk.macros,
    }
    # Until the last step the values are only moved, so all types of one width share those kernels.
    count, partition = (
        kernel(device, "indexing/buckets.cl", name, **Combine().macros(values.dtype), **macros)
        for name in ("count_writes", "partition_writes")
    )
    shared_arguments: list[Argument] = [
        walk.at(0, values.offset, slots.view.offset),
        slots.view.buffer,
        *longs(slots.limit, slots.stride, chunk, shift, buckets),
        starts.buffer,
    ]
    device.launch(count, chunks, *shared_arguments)
    counts_to_starts(starts)
    device.launch(partition, chunks, *shared_arguments, values.buffer, writes.buffer)
    device.launch(
        kernel(
            device,
            "indexing/buckets.cl",
            "write_buckets",
            **combine.macros(table.dtype, values.dtype),
            **macros,
        ),
        buckets,
        walk.at(table.offset, 0, 0),
        *(view.buffer for view in (table, values, writes, starts)),
        *longs(chunks, shift),
        combine.scale_argument(table.dtype),
        status,
    )
