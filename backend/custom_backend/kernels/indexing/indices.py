"""Launches indices.cl: from users' indices to checked slots."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from custom_backend.dtypes import INT64, UINT8, UINT32, DType
from custom_backend.kernels.core.bounds import BoundsCheck, CheckedOp
from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.walk import Dim, dims_of, in_memory_order, merged
from custom_backend.runtime.buffer import Argument
from custom_backend.runtime.sizes import gcd
from custom_backend.view import Ints, View, scratch_like

_CACHED_BYTES = 1 << 19


class Axis(NamedTuple):
    """An index array, with its bounds check, that picks positions along one dimension of a table."""

    bounds_check: BoundsCheck
    stride: int


class Slots(NamedTuple):
    """At each position, the table's element lies `slot * stride` further on.

    Slots are below `limit`, except that a larger one marks a position for writes to pass over.
    """

    view: View
    limit: int
    stride: int
    are_local: bool = False  # neighbouring positions have nearby slots

    def stay_in_cache(self, dtype: DType) -> bool:
        return self.are_local or self.limit * max(self.stride, 1) * dtype.size <= _CACHED_BYTES


class _Digit(NamedTuple):
    bounds_check: BoundsCheck
    size: int
    stride: int
    divisor: int = 0  # set where the index counts all the elements of an array


def run_bounds_check(check: CheckedOp, bounds_check: BoundsCheck) -> None:
    """Run a bounds check that no other kernel makes."""
    values, device = bounds_check.values.unexpanded(), check.device
    if values.numel:
        check.require(bounds_check)
        walk = in_memory_order(values)
        program = kernel(device, "indexing/indices.cl", "check", INDEX=values.dtype, **walk.macros)
        arguments: list[Argument] = [
            walk.at(values.offset),
            values.buffer,
            *longs(bounds_check.low, bounds_check.size),
        ]
        device.launch(program, walk.items, *arguments, check.flag)


def resolve(check: CheckedOp, axes: Sequence[Axis], skipped: int = -1) -> Slots:
    """Check index arrays of one shape and combine them. A single axis may have a skipped index."""
    check.require(*(axis.bounds_check for axis in axes))
    return _combine(
        check,
        [_Digit(bounds_check, bounds_check.size, stride) for bounds_check, stride in axes],
        skipped,
    )


def resolve_flat(check: CheckedOp, bounds_check: BoundsCheck, sizes: Ints, strides: Ints) -> Slots:
    """Check an index that counts the elements of a strided array in row-major order."""
    check.require(bounds_check)
    dims = merged(dims_of(sizes, strides)) or [Dim(1, (1,))]
    digits, divisor = [], 1
    for size, (stride,) in reversed(dims):
        digits.append(_Digit(bounds_check, size, stride, divisor if len(dims) > 1 else 0))
        divisor *= size
    return _combine(check, digits, -1)


def slot_dtype(count: int) -> DType:
    """The narrowest type with room for a skipped slot too: narrow slots save memory traffic."""
    return UINT8 if count < 2**8 else UINT32 if count < 2**32 else INT64


def _combine(check: CheckedOp, digits: list[_Digit], skipped: int) -> Slots:
    device, shape = check.device, digits[0].bounds_check.values.sizes
    stride = reduce(gcd, (digit.stride for digit in digits))
    weights = [digit.stride // stride if stride else 0 for digit in digits]
    count = 1 + sum(max(d.size - 1, 0) * weight for d, weight in zip(digits, weights, strict=True))

    # A dimension along which no index changes needs only one slot.
    varying = zip(shape, *(digit.bounds_check.values.strides for digit in digits), strict=True)
    sizes = [size if any(index_strides) else 1 for size, *index_strides in varying]
    slots = scratch_like(digits[0].bounds_check.values, sizes, slot_dtype(count))
    for number, (digit, weight) in enumerate(zip(digits, weights, strict=True)):
        bounds_check = digit.bounds_check
        index = bounds_check.values.shaped(slots.sizes, bounds_check.values.strides)
        walk = in_memory_order(slots, index)
        program = kernel(
            device,
            "indexing/indices.cl",
            "resolve",
            INDEX=index.dtype,
            SLOT=slots.dtype,
            UNRAVEL=digit.divisor > 0,
            WEIGHTED=weight != 1,
            ADD_TO_SLOTS=number > 0,
            **walk.macros,
        )
        device.launch(
            program,
            walk.items,
            walk.at(slots.offset, index.offset),
            slots.buffer,
            index.buffer,
            *longs(bounds_check.low, bounds_check.size, weight, digit.divisor, digit.size, skipped),
            check.flag,
        )
    return Slots(slots.expanded(shape), count, stride)
