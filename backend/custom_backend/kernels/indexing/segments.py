"""Launches segments.cl: the gpu schedule's scatter, and any scatter that needs all of an element's writes at once."""

from math import prod

from custom_backend.dtypes import UINT32, UINT64
from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import Dim, Walk, dims_of, walk_pair, work_items
from custom_backend.kernels.indexing.combine import Combine
from custom_backend.kernels.indexing.indices import Slots
from custom_backend.kernels.sorting.radix_pairs import sort_pairs
from custom_backend.runtime.buffer import Buffer
from custom_backend.view import View, contiguous_strides, scratch

_CHUNK_PARAMS = block("indexing/segments.cl", "ChunkParams")
# Sorted entries in one launch. All may be one segment, where a GPU takes about two microseconds for
# each.
LAUNCH_CHUNK = {"cpu": 1 << 20, "gpu": 1 << 17}


def scatter_sorted(
    table: View, slots: Slots, values: View, combine: Combine, status: Buffer
) -> None:
    device = table.device
    dims = dims_of(table.sizes, table.strides, values.strides, slots.view.strides)
    entry_dims = [dim for dim in dims if dim.strides[2] or not dim.strides[0]]
    column_dims = [dim for dim in dims if dim.strides[0] and not dim.strides[2]]
    column_dims.sort(key=lambda dim: -dim.strides[0])
    keys, entries, skipped_key = _sorted_entries(slots, entry_dims)

    pairs = [
        [Dim(dim.size, dim.strides[:2]) for dim in group] for group in (entry_dims, column_dims)
    ]
    entry_walk, columns = walk_pair(device, *pairs)
    program = kernel(
        device,
        "indexing/segments.cl",
        "reduce_segments",
        KEY=keys.dtype,
        WIDE=combine.wide,
        MEAN=combine.name == "mean",
        BY_FREQUENCY=combine.name == "frequency_scaled_sum",
        **combine.macros(table.dtype),
        **columns.macros,
    )
    count, chunk_size = keys.numel, LAUNCH_CHUNK[device.schedule.name]
    if not device.schedule.is_cpu and combine.name == "assign":  # no segment is walked
        chunk_size = max(count, 1)
    carries = [
        scratch(device, [columns.count if count > chunk_size else 1], table.dtype.widened)
        for _ in range(2)
    ]
    end = 0
    while end < count:
        begin = end
        end = min(begin + chunk_size, count)
        chunk = _CHUNK_PARAMS.pack(
            begin=begin,
            end=end,
            count=count,
            slot_count=slots.limit,
            stride=slots.stride,
            skipped_key=skipped_key,
            counts_old=combine.counts_old,
        )
        device.launch(
            program,
            work_items(device.schedule, (end - begin) * columns.count),
            entry_walk.at(table.offset, values.offset),
            columns.at(0, 0),
            chunk,
            *(view.buffer for view in (table, values, keys, entries, *carries)),
            combine.scale_argument(table.dtype),
            status,
        )
        carries.reverse()


def _sorted_entries(slots: Slots, dims: list[Dim]) -> tuple[View, View, int]:
    """Keys that are equal where entries write the same elements, and the entry behind each."""
    device, sizes = slots.view.device, tuple(dim.size for dim in dims)
    # Entries that differ along a dimension which the table has too can never collide.
    parts = tuple(dim.size if dim.strides[0] else 1 for dim in dims)
    part_strides = [
        stride * slots.limit if part > 1 else 0
        for part, stride in zip(parts, contiguous_strides(parts), strict=True)
    ]
    skipped_key = prod(parts) * slots.limit
    dtype = UINT32 if max(skipped_key, prod(sizes)) < 2**32 else UINT64
    keys, entries = (scratch(device, [prod(sizes)], dtype) for _ in range(2))

    slot_strides = tuple(dim.strides[2] for dim in dims)
    walk = Walk(
        device, dims_of(sizes, contiguous_strides(sizes), slot_strides, tuple(part_strides)), 3
    )
    device.launch(
        kernel(
            device,
            "indexing/segments.cl",
            "make_keys",
            KEY=dtype,
            SLOT=slots.view.dtype,
            **walk.macros,
        ),
        walk.items,
        walk.at(0, slots.view.offset, 0),
        keys.buffer,
        entries.buffer,
        slots.view.buffer,
        *longs(slots.limit, skipped_key),
    )
    return *sort_pairs(keys, entries, skipped_key.bit_length()), skipped_key
