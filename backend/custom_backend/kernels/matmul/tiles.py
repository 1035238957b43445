"""Cuts a GEMM into tiles: the host's half of gemm.cl, micro_kernel.cl and group_tile.cl."""

from functools import lru_cache, reduce
from typing import NamedTuple

from custom_backend.dtypes import BFLOAT16, INT32, DType
from custom_backend.kernels.core.library import Macros
from custom_backend.kernels.core.walk import ceil_div
from custom_backend.kernels.matmul import dots
from custom_backend.runtime.device import Device
from custom_backend.runtime.schedule import Schedule
from custom_backend.runtime.sizes import cache_by_sizes, maximum, minimum

MR = 6  # MR in micro_kernel.cl
_GROUPS_PER_UNIT = 64
_MIN_TASK_SIZE = 1 << 19  # fewer multiplications are not worth waking another core for
_PACKING_ROWS = 24  # packing a column of B costs about as much as multiplying it by this many rows
_PACKING_COLUMNS = 16  # likewise for a row of A

_RADIX = 4096  # above any tile's rows or columns


class Tiling(NamedTuple):
    """What gemm.cl is built with, for one device and dtype."""

    schedule: Schedule
    lanes: int  # elements of a vector
    vectors: int  # across the micro-kernel's tile
    rows: int  # of the largest tile
    columns: int
    depth: int  # elements of k that are staged at once
    local_bytes: int = 0
    is_bfloat16: bool = False
    pack: int = 1  # elements of k that a lane multiplies at once
    isa: str = ""  # of the instruction that does so
    sub_group: int = 0  # items, where the kernel asks for a width

    @property
    def macros(self) -> Macros:
        pairs = "PAIR_ISA" if self.schedule.is_cpu else "UNIT_ISA"
        isa: Macros = {pairs if self.pack == 2 else "QUAD_ISA": self.isa.upper() or 0}
        if self.sub_group:
            isa["SUB_GROUP"] = self.sub_group
        return isa | {
            "PACK": self.pack,
            "IS_BFLOAT16": self.is_bfloat16,
            "LANES": self.lanes,
            "VECTORS": self.vectors,
            "TILE_ROWS": self.rows,
            "TILE_COLUMNS": self.columns,
            "DEPTH": self.depth,
            "DEPTH_UNIT": min(self.depth, 64),
        }

    @property
    def untiled(self) -> "Tiling":
        """For a kernel that multiplies no tile, and so has no use for a GPU's matrix units."""
        if self.schedule.is_cpu:
            return self
        plain = self._replace(pack=1, isa="") if self.pack == 2 else self
        return plain._replace(sub_group=0)

    def items(self, tiles: int) -> int:
        """The launch size for FOR_EACH_TILE."""
        return minimum(tiles, self.schedule.units * _GROUPS_PER_UNIT) * self.schedule.group

    def tile_count(self, batch: int, m: int, n: int) -> int:
        """Of the largest tiles."""
        return batch * ceil_div(m, self.rows) * ceil_div(n, self.columns)

    def tile_shape(self, batch: int, m: int, n: int, k: int) -> tuple[int, int]:
        """The rows and columns of a tile, for `batch` matmuls of m x k by k x n."""
        return (
            _cpu_tile_shape(self, batch, m, n, k)
            if self.schedule.is_cpu
            else (self.rows, self.columns)
        )


def tiling(device: Device, dtype: DType) -> Tiling:
    """For operands that are widened, and multiplied one by one."""
    tiles = _tiling(device, device.schedule, dtype.widened, dtype.kind == "float")
    return tiles._replace(is_bfloat16=True) if dtype is BFLOAT16 else tiles


def dot_tiling(device: Device, dtype: DType, allow_pairs: bool = True) -> Tiling:
    """The same, but narrow floats go in pairs where the device has an instruction for them."""
    tiles, isa = _with_sub_group(device, tiling(device, dtype)), None
    if allow_pairs and not device.schedule.is_cpu:
        isa = dots.unit_isa(device.info, dtype, device.schedule.group)
    elif allow_pairs and dtype is BFLOAT16:
        isa = dots.pair_isa(device.info, tiles.lanes)
    return tiles._replace(pack=2, isa=isa) if isa else tiles


def byte_tiling(device: Device) -> Tiling:
    """For bytes that go in fours, into int32 accumulators."""
    tiles = _with_sub_group(device, _tiling(device, device.schedule, INT32, True))
    return tiles._replace(pack=4, isa=dots.quad_isa(device.info, tiles.lanes))


def _with_sub_group(device: Device, tiles: Tiling) -> Tiling:
    if device.schedule.is_cpu:
        return tiles
    return tiles._replace(sub_group=dots.sub_group(device.info, device.schedule.group))


@lru_cache(maxsize=256)
def _tiling(device: Device, schedule: Schedule, dtype: DType, has_vectors: bool) -> Tiling:
    words, sizes = max(dtype.size // 4, 1), schedule.sizes
    if not schedule.is_cpu:
        across = min(schedule.group, 16)
        rows = max(sizes.tile_rows // words, 1) * schedule.group // across
        columns, depth = sizes.tile_columns * across, sizes.tile_depth // words
        local_bytes = (rows + columns) * (depth + 4 // words) * dtype.size
        return Tiling(schedule, 1, 1, rows, columns, depth, local_bytes)
    width = device.info.native_floats
    lanes = width // words if has_vectors else 1
    vectors = 2 if width == 8 else 4  # AVX2 has half as many registers as AVX-512 and Arm
    columns = sizes.tile_columns // words or lanes * vectors
    return Tiling(schedule, lanes, vectors, sizes.tile_rows, columns, sizes.tile_depth)


@cache_by_sizes(4096)
def _cpu_tile_shape(tiling: Tiling, batch: int, m: int, n: int, k: int) -> tuple[int, int]:
    """The even tiling that the slowest core would finish soonest."""
    units = minimum(tiling.schedule.units, maximum(batch * m * n * k // _MIN_TASK_SIZE, 1))

    def candidates(length: int, largest: int, multiple: int) -> list[int]:
        fewest = ceil_div(length, largest)
        counts = [fewest + 1, *(fewest << doubling for doubling in range(units.bit_length() + 1))]
        return [ceil_div(ceil_div(length, count), multiple) * multiple for count in counts]

    def rank(rows: int, columns: int) -> int:
        """Digits of the cost, the narrowness and the rows. A number, so that one plan serves every winner."""
        rounds = ceil_div(batch * ceil_div(m, rows) * ceil_div(n, columns), units)
        cost = rounds * (rows + _PACKING_ROWS) * (minimum(columns, n) + _PACKING_COLUMNS)
        return (cost * _RADIX + (_RADIX - columns)) * _RADIX + rows

    heights = candidates(maximum(m, 1), tiling.rows, MR)
    widths = candidates(maximum(n, 1), tiling.columns, tiling.lanes * tiling.vectors)
    best = reduce(minimum, [rank(rows, columns) for rows in heights for columns in widths])
    return best % _RADIX, _RADIX - best // _RADIX % _RADIX
