"""Launches offsets.cl, for bags of ids, the rows of a CSR matrix and the sequences of a jagged tensor."""

from typing import NamedTuple

from custom_backend.dtypes import INT64
from custom_backend.kernels.core.bounds import BoundsCheck, CheckedOp, ErrorSpec
from custom_backend.kernels.core.first_error import UNLIMITED
from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.walk import in_memory_order
from custom_backend.view import View, scratch


class OffsetRules(NamedTuple):
    """The errors for the first offset, the last one and a length, and whether the segments must reach each end."""

    bad_first: ErrorSpec
    bad_last: ErrorSpec
    bad_length: ErrorSpec
    starts_at_zero: bool = True
    ends_at_total: bool = True


def checked_bounds(
    check: CheckedOp,
    rules: OffsetRules,
    offsets: View,
    count: int,
    total: int,
    max_length: int | None = None,
) -> View:
    """Where each of `count` segments starts, and where the last one ends. There is at least one."""
    device = check.device
    bounds, lengths = scratch(device, [count + 1], INT64), scratch(device, [count], INT64)
    max_first = 0 if rules.starts_at_zero else total
    min_last = total if rules.ends_at_total else -UNLIMITED
    max_length = total if max_length is None else max_length
    first, last = (bounds.shaped([1], [1], at) for at in (0, offsets.numel - 1))
    check.require(BoundsCheck(first, 0, max_first + 1, rules.bad_first))
    check.require(BoundsCheck(last, min_last, total + 1, rules.bad_last, slice(0)))
    check.require(BoundsCheck(lengths, 0, max_length + 1, rules.bad_length))
    walk = in_memory_order(lengths)
    device.launch(
        kernel(device, "indexing/offsets.cl", "find_bounds", INDEX=offsets.dtype, **walk.macros),
        walk.items,
        walk.at(0),
        *(view.buffer for view in (bounds, lengths, offsets)),
        *longs(offsets.offset, offsets.strides[0], offsets.numel),
        *longs(total, max_first, min_last, max_length),
        check.flag,
    )
    return bounds
