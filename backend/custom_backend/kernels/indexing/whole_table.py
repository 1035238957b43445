"""Means and wide sums on the cpu schedule, as plain scatters and a pass over the whole table.

That is faster than sorting the positions, unless they are few beside the table.
"""

from custom_backend.dtypes import INT32, INT64
from custom_backend.kernels.copy.copy import contiguous_copy, copy, fill, fill_zero
from custom_backend.kernels.indexing.combine import Combine
from custom_backend.kernels.indexing.indices import Slots
from custom_backend.kernels.indexing.scatter import scatter
from custom_backend.kernels.pointwise.pointwise import Formula, apply
from custom_backend.runtime.buffer import Buffer
from custom_backend.view import View, may_overlap_itself, scratch

_ELEMENTS_A_POSITION = 4


def suits(target: View, values: View, combine: Combine) -> bool:
    return (
        target.device.schedule.is_cpu
        and combine.needs_whole_segment(target.dtype)
        and combine.name in ("sum", "prod", "mean")
        and target.numel <= _ELEMENTS_A_POSITION * values.numel
        and not may_overlap_itself(target.sizes, target.strides)
    )


def scatter_in_passes(
    target: View, dim: int, slots: Slots, values: View, combine: Combine, status: Buffer
) -> None:
    """The slots count along `dim`. Does nothing if the status flag is raised."""
    dtype, totals = target.dtype, target
    if combine.wide and dtype.widened is not dtype:
        totals = contiguous_copy(target, dtype.widened)
    _scatter_along(totals, dim, slots, values, "prod" if combine.name == "prod" else "sum", status)
    if combine.name == "mean":
        counts = _counts(target, dim, slots, status)
        mean = f"b ? mean_of(a, b + {int(combine.counts_old)}) : a"
        formula = Formula(mean, (totals.dtype, counts.dtype), dtype, dtype)
        apply(formula, target, [totals, counts], status)
    else:
        copy(target, totals, status)


def _scatter_along(
    target: View, dim: int, slots: Slots, values: View, name: str, status: Buffer
) -> None:
    strides = [0 if d == dim else stride for d, stride in enumerate(target.strides)]
    slots = slots._replace(stride=target.strides[dim])
    scatter(target.shaped(values.sizes, strides), slots, values, Combine(name), status)


def _counts(target: View, dim: int, slots: Slots, status: Buffer) -> View:
    """How many positions reach each element. A row that is written whole needs only one count."""
    device, index = target.device, slots.view
    is_whole = [
        d != dim and index.strides[d] == 0 and index.sizes[d] == size
        for d, size in enumerate(target.sizes)
    ]
    sizes, positions = (
        [1 if whole else size for whole, size in zip(is_whole, view.sizes, strict=True)]
        for view in (target, index)
    )
    dtype = INT32 if index.sizes[dim] < 2**31 - 1 else INT64
    counts, one = scratch(device, sizes, dtype), scratch(device, (1,), dtype)
    fill_zero(counts)
    fill(one, (1).to_bytes(dtype.size, "little"))
    slots = slots._replace(view=index.shaped(positions, index.strides))
    _scatter_along(counts, dim, slots, one.expanded(tuple(positions)), "sum", status)
    return counts
