"""Plain descriptions of operands: what launchers take in place of tensors."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from custom_backend.dtypes import BITS, DType
from custom_backend.runtime.buffer import Buffer
from custom_backend.runtime.device import Device
from custom_backend.runtime.sizes import cache_by_sizes, maximum
from custom_backend.runtime.variables import Packed, current_offset

Ints = tuple[int, ...]


class View(NamedTuple):
    """A strided array in a buffer. The offset and strides count elements and are never negative."""

    buffer: Buffer
    offset: int  # or a `variables.Offset`, which acts as one
    sizes: Ints
    strides: Ints
    dtype: DType
    owner: object = None  # keeps the memory from being reused

    @property
    def device(self) -> Device:
        return self.buffer.device

    @property
    def numel(self) -> int:
        return prod(self.sizes)

    def shaped(self, sizes: Sequence[int], strides: Sequence[int], shift: int = 0) -> "View":
        offset = self.offset + shift
        return View(self.buffer, offset, tuple(sizes), tuple(strides), self.dtype, self.owner)

    def typed(self, dtype: DType) -> "View":
        return View(self.buffer, self.offset, self.sizes, self.strides, dtype, self.owner)

    def bits(self) -> "View":
        return self.typed(BITS[self.dtype.size])

    def expanded(self, sizes: Ints) -> "View":
        """Broadcast to `sizes`, which the caller has checked."""
        if sizes == self.sizes:
            return self
        return self.shaped(sizes, broadcast_strides(self.sizes, self.strides, len(sizes)))

    def unexpanded(self) -> "View":
        """Each element once: broadcast dimensions shrink to one."""
        pairs = zip(self.sizes, self.strides, strict=True)
        return self.shaped(
            [size if stride else min(size, 1) for size, stride in pairs], self.strides
        )

    def may_overlap(self, other: "View") -> bool:
        if self.buffer is not other.buffer:
            return False
        mine, theirs = self.first_byte, other.first_byte
        return max(mine, theirs) < min(mine + self.nbytes, theirs + other.nbytes)

    def has_span_of(self, other: "View") -> bool:
        mine, theirs = (self.first_byte, self.nbytes), (other.first_byte, other.nbytes)
        return self.buffer is other.buffer and mine == theirs

    @property
    def first_byte(self) -> int:
        return current_offset(self.offset) * self.dtype.size

    @property
    def nbytes(self) -> int:
        """From the first element to the end of the last."""
        return span(self.sizes, self.strides) * self.dtype.size


class Constant(NamedTuple):
    """One element, passed to a kernel by value."""

    data: Packed
    dtype: DType


def scratch(device: Device, sizes: Sequence[int], dtype: DType) -> View:
    """Uninitialised contiguous memory that lasts as long as the view."""
    sizes = tuple(sizes)
    buffer, owner = device.borrow(maximum(prod(sizes), 1) * dtype.size)
    return View(buffer, 0, sizes, contiguous_strides(sizes), dtype, owner)


@cache_by_sizes(1024)
def contiguous_strides(sizes: Ints) -> Ints:
    return tuple(prod(size or 1 for size in sizes[dim + 1 :]) for dim in range(len(sizes)))


def strides_in_order(sizes: Ints, order: Sequence[int]) -> Ints:
    """Dense strides, with the dimensions laid out in `order`, outermost first."""
    dense = dict(zip(order, contiguous_strides(tuple(sizes[dim] for dim in order)), strict=True))
    return tuple(dense[dim] for dim in range(len(sizes)))


def channels_last_strides(sizes: Ints) -> Ints:
    return strides_in_order(sizes, (0, *range(2, len(sizes)), 1))


def scratch_in_order(like: View, order: Sequence[int]) -> View:
    """Scratch memory of `like`'s shape and dtype, with the dimensions laid out in `order`."""
    memory = scratch(like.device, like.sizes, like.dtype)
    return memory.shaped(like.sizes, strides_in_order(like.sizes, order))


def scratch_like(like: View, sizes: Sequence[int], dtype: DType) -> View:
    """Scratch memory whose dimensions lie in the order of `like`'s."""
    order = sorted(range(len(sizes)), key=lambda dim: -like.strides[dim])
    return scratch_in_order(like._replace(sizes=tuple(sizes), dtype=dtype), order)


def broadcast_strides(sizes: Ints, strides: Ints, rank: int) -> Ints:
    own = (0 if size == 1 else stride for size, stride in zip(sizes, strides, strict=True))
    return (0,) * (rank - len(sizes)) + tuple(own)


@cache_by_sizes(4096)
def span(sizes: Ints, strides: Ints) -> int:
    """The number of elements from the first to the last that a layout touches."""
    if 0 in sizes:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


@cache_by_sizes(1024)
def may_overlap_itself(sizes: Ints, strides: Ints) -> bool:
    """False only where every position is sure to have its own element."""
    reach = 0
    for stride, size in sorted(zip(strides, sizes, strict=True)):
        if size > 1 and stride <= reach:
            return 0 not in sizes
        reach += (size - 1) * stride
    return False


def is_dense(sizes: Ints, strides: Ints) -> bool:
    """Whether a layout fills its span exactly once, in any order of dimensions."""
    return span(sizes, strides) == prod(sizes) and not may_overlap_itself(sizes, strides)
