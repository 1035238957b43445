"""Works out how a kernel steps through strided operands: the host's half of walk.cl."""

from collections.abc import Iterable, Sequence
from functools import cache, partial
from itertools import chain
from math import prod
from typing import NamedTuple

from custom_backend.errors import TooManyDimensionsError
from custom_backend.kernels.core.parameters import block
from custom_backend.runtime.device import Device
from custom_backend.runtime.schedule import Schedule
from custom_backend.runtime.sizes import cache_by_sizes, maximum, minimum
from custom_backend.runtime.variables import Packed, PatchableStruct
from custom_backend.view import Ints, View

GRAIN = 16384  # fewer positions are not worth waking another core for
# One core streams this much from its caches in the time that sharing a launch would cost.
ONE_CORE_BYTES = 1 << 20
_OTHER_ARGUMENT_BYTES = 160
_FEW_POSITIONS = 2**31
ANY_STEP = 2


class Dim(NamedTuple):
    size: int
    strides: Ints  # one for each operand


def dims_of(sizes: Ints, *strides: Ints) -> list[Dim]:
    """The dimensions that matter, outermost first."""
    pairs = zip(sizes, zip(*strides, strict=True), strict=True)
    return [Dim(size, each) for size, each in pairs if size != 1]


def merged(dims: Iterable[Dim]) -> list[Dim]:
    """Join neighbours that every operand steps through as one."""
    result: list[Dim] = []
    for dim in dims:
        if result and result[-1].strides == tuple(stride * dim.size for stride in dim.strides):
            dim = Dim(result.pop().size * dim.size, dim.strides)
        result.append(dim)
    return result


def ceil_div(count: int, divisor: int) -> int:
    return (count + (divisor - 1)) // divisor


def chunk_size(schedule: Schedule, count: int, multiple: int = 64, grain: int | None = None) -> int:
    """Consecutive positions for each work-group, when `count` of them are shared out."""
    least = (grain or GRAIN) if schedule.is_cpu else 4 * schedule.group
    chunk = maximum(ceil_div(count, schedule.chunks), least)
    return ceil_div(chunk, multiple) * multiple


def work_items(schedule: Schedule, count: int) -> int:
    """How many work-items share `count` positions."""
    if schedule.is_cpu:
        return ceil_div(count, chunk_size(schedule, count))
    return minimum(count, schedule.units * schedule.sizes.groups_per_unit * schedule.group)


def packed_steps(classes: Iterable[int]) -> int:
    """The STEPS of walk.cl."""
    return sum(step << 2 * operand for operand, step in enumerate(classes))


class Walk:
    """A Walk argument, less the operands' offsets, and the macros and launch size that go with it."""

    def __init__(
        self,
        device: Device,
        dims: Sequence[Dim],
        operands: int,
        *,
        multiple: int = 64,
        grain: int | None = None,
        rank: int = 0,
        copies: int = 1,
        most_positions: int | None = None,
    ) -> None:
        """`multiple` aligns the chunks, and `grain` replaces GRAIN for work that is light or heavy.

        A kernel that takes several `copies` needs one `rank`, and is faster given their `most_positions`.
        """
        schedule = device.schedule
        inner_first = merged(dims)[::-1] or [Dim(1, (1,) * operands)]
        self.count = prod(dim.size for dim in inner_first)
        self.dims, self.inner = inner_first, inner_first[0]
        self.rank = max(rank, _rank_class(schedule, len(inner_first)))
        self.chunk = chunk_size(schedule, self.count, multiple, grain)
        self.chunks = ceil_div(self.count, self.chunk)
        self.items = self.chunks if schedule.is_cpu else work_items(schedule, self.count)

        classes = (
            step % 4 if schedule.is_cpu and step in (0, 1, -1) else ANY_STEP
            for step in self.inner.strides
        )
        self.macros = {"OPERANDS": operands, "RANK": self.rank, "STEPS": packed_steps(classes)}
        most = self.count if copies == 1 and not rank else most_positions
        if not schedule.is_cpu and most is not None and most < _FEW_POSITIONS:
            self.macros["FEW_POSITIONS"] = 1

        padding = [Dim(1, (0,) * operands)] * (self.rank - len(inner_first))
        sizes, strides = zip(*inner_first, *padding, strict=True)
        self._layout, shape = _layouts(operands, self.rank)
        self._rest = shape.pack(self.count, self.chunk, *sizes, *chain(*zip(*strides, strict=True)))
        if copies * len(self._rest) + _OTHER_ARGUMENT_BYTES > device.max_argument_bytes:
            raise TooManyDimensionsError(
                f"{len(inner_first)} dimensions that cannot be merged are more than the kernel "
                f"arguments of {device.info.name} hold."
            )

    def is_dense(self, operand: int) -> bool:
        """Whether that operand's offset grows by 1 with each position."""
        expected = 1
        for size, strides in self.dims:
            if strides[operand] != expected:
                return False
            expected *= size
        return True

    def at(self, *offsets: int) -> Packed:
        return self._layout.pack(*offsets, self._rest)


@cache
def _layouts(operands: int, rank: int) -> tuple[PatchableStruct, PatchableStruct]:
    """Packers for a whole Walk, and for what follows its offsets. By position, which is faster than by name."""
    declared = block("core/walk.cl", "Walk", OPERANDS=operands, RANK=rank)
    assert list(declared.spans) == ["offset", "count", "chunk", "size", "stride"]
    start, rest = 8 * operands, declared.size - 8 * operands
    return (
        PatchableStruct(
            [*(("q", at) for at in range(0, start, 8)), (f"{rest}s", start)], declared.size
        ),
        PatchableStruct([("q", at) for at in range(0, rest, 8)], rest),
    )


def _rank_class(schedule: Schedule, rank: int) -> int:
    # Unused dimensions cost the cpu schedule once a run, and the gpu schedule once an element.
    if not schedule.is_cpu and rank <= 4:
        return rank
    if rank <= 2:
        return 2
    return ceil_div(rank, 4) * 4


def walk_pair(device: Device, first: Sequence[Dim], second: Sequence[Dim]) -> tuple[Walk, Walk]:
    """Two walks of two operands each, for one kernel."""
    rank = _rank_class(device.schedule, max(len(merged(first)), len(merged(second)), 1))
    most = max(prod(dim.size for dim in dims) for dims in (first, second))
    walk = partial(Walk, device, operands=2, rank=rank, copies=2, most_positions=most)
    return walk(first), walk(second)


def in_memory_order(*views: View) -> Walk:
    """For work whose order is free: follows the first view's memory. All have one shape."""
    device = views[0].device
    return cached_walk(
        device, device.schedule, views[0].sizes, tuple([v.strides for v in views]), True
    )


def in_row_major_order(device: Device, sizes: Ints, *strides: Ints) -> Walk:
    return cached_walk(device, device.schedule, sizes, strides, False)


@cache_by_sizes(4096)
def cached_walk(
    device: Device,
    _: Schedule,
    sizes: Ints,
    strides: tuple[Ints, ...],
    reorder: bool,
    grain: int | None = None,
) -> Walk:
    dims = dims_of(sizes, *strides)
    if reorder:
        dims.sort(key=lambda dim: -dim.strides[0])
    return Walk(device, dims, len(strides), grain=grain)
