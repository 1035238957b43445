"""Launches matmul.cl: batched GEMM of strided matrices."""

import struct
from typing import NamedTuple, cast

from custom_backend.dtypes import INT32, UINT8, DType
from custom_backend.kernels.core.library import Macros, kernel
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import ceil_div
from custom_backend.kernels.matmul import complex_matmul, small_matmul
from custom_backend.kernels.matmul.layouts import (
    BY_COLUMN,
    BY_ROW,
    NEITHER,
    matrix,
    transposed,
    unit_stride,
)
from custom_backend.kernels.matmul.partition import (
    UNTILED_COST,
    launch_chunks,
    reduce_splits,
    split_length,
)
from custom_backend.kernels.matmul.tiles import Tiling, byte_tiling, dot_tiling
from custom_backend.runtime.sizes import cache_by_sizes
from custom_backend.runtime.variables import Packed
from custom_backend.view import View, scratch

FEW_ROWS = 4  # up to this many rows, matvec.cl beats packing
ROW_DOTS_ROWS = 12  # and up to this many, row_dots.cl does
_CPU_MATVEC_BLOCK = 4096
_MAX_MATVEC_SPLIT_LENGTH = 8192  # keeps its accumulators accurate
_MIN_SPLIT_LENGTH = 2048
_MIN_MATVEC_TASK_SIZE = 1 << 16
_PARAMS = block("matmul/matmul.cl", "GemmParams")


class _Config(NamedTuple):
    rows: int
    columns: int
    split_length: int
    splits: int


def _compute_dtype(out: View, b: View) -> DType:
    return INT32 if out.dtype is INT32 else b.dtype


def suits_row_dots(tiles: Tiling, a: View, b: View) -> bool:
    is_along_k = (unit_stride(a), unit_stride(b)) == (BY_COLUMN, BY_ROW)
    return is_along_k and tiles.lanes > 1 and a.dtype is b.dtype and a.dtype.kind == "float"


def layout_macros(out: View, a: View, b: View) -> Macros:
    """What strided_gemm.cl needs."""
    return {
        "T": _compute_dtype(out, b),
        "A": a.dtype,
        "B": b.dtype,
        "OUT": out.dtype,
        "A_UNIT": unit_stride(a),
        "B_UNIT": unit_stride(b),
        "OUT_UNIT": unit_stride(out),
    }


def packed_one(dtype: DType) -> Packed:
    """The number 1 in the widened dtype."""
    wide = dtype.widened
    if wide.kind not in ("float", "complex"):
        return (1).to_bytes(wide.size, "little")
    return struct.pack("d" if wide.needs_float64 else "f", 1).ljust(wide.size, b"\0")


def matmul(
    out: View, a: View, b: View, bias: View | None = None, alpha: Packed = b"", beta: Packed = b""
) -> None:
    """out = alpha a b + beta bias, over 3-D views whose first dimension is the batch.

    `out` is apart from the others, except that `bias` may be `out` itself. It has their dtype or
    the widened one, which `alpha` and `beta` (by default 1) are elements of. For an int32 `out`,
    `b` may also be int8, with an `a` of int8 or uint8.
    """
    batch, m, n = out.sizes
    if not batch * m * n:
        return
    if complex_matmul.suits(out, a):
        scales = (
            cast(bytes, scale or packed_one(out.dtype)) for scale in (alpha, beta)
        )  # never variables
        return complex_matmul.through_reals(matmul, out, a, b, bias, *scales)
    if small_matmul.suits(out, a, b):
        unit = packed_one(a.dtype)
        return small_matmul.small_matmul(out, a, b, bias, alpha or unit, beta or unit)
    has_mixed_signs = a.dtype is UINT8 and b.dtype is not UINT8  # only A's words may be unsigned
    is_better_transposed = (
        min(m, n) > FEW_ROWS and unit_stride(out) == BY_ROW and not has_mixed_signs
    )
    if n <= FEW_ROWS < m or is_better_transposed:
        out, a, b = transposed(out), transposed(b), transposed(a)
        bias, m, n = bias and transposed(bias), n, m
    device, k, dtype = out.device, a.sizes[2], _compute_dtype(out, b)
    tiles = dot_tiling(device, dtype) if dtype is b.dtype else byte_tiling(device)
    tiles = tiles.untiled if m <= FEW_ROWS else tiles
    macros = tiles.macros
    if m <= ROW_DOTS_ROWS and suits_row_dots(tiles, a, b) and k >= min(m, 8) * tiles.lanes // 2:
        name, config = "matvec", _few_rows_config(tiles, batch, m, n, k, _CPU_MATVEC_BLOCK)
        macros |= {"FEW_ROWS": ROW_DOTS_ROWS, "ROW_DOTS": True}
    elif m <= FEW_ROWS:
        widest = _matvec_block(tiles, unit_stride(b) == BY_ROW)
        name, config = "matvec", _few_rows_config(tiles, batch, m, n, k, widest)
        macros |= {"FEW_ROWS": FEW_ROWS, "MATVEC_BLOCK": widest}
    else:
        name, config = "matmul", _many_rows_config(tiles, batch, m, n, k)
    target = (
        out if config.splits == 1 else scratch(device, (config.splits * batch, m, n), dtype.widened)
    )
    if bias:
        macros["BIAS_UNIT"] = BY_COLUMN if unit_stride(bias) == BY_COLUMN else NEITHER
    program = kernel(device, "matmul/matmul.cl", name, **macros, **layout_macros(target, a, b))
    params = _PARAMS.pack(
        a=matrix(a), b=matrix(b), out=matrix(target), bias=matrix(bias or b),
        batch=batch, m=m, n=n, k=k,
        tile_rows=config.rows, tile_columns=config.columns, split_length=config.split_length,
    )  # fmt: skip
    buffers = (view.buffer for view in (a, b, target, bias or b))
    arguments = (params, *buffers, alpha or packed_one(dtype), beta or packed_one(dtype))
    tasks = config.splits * batch * ceil_div(m, config.rows) * ceil_div(n, config.columns)
    cost = max(config.rows, UNTILED_COST) * config.columns * config.split_length
    for count, chunk in launch_chunks(device.schedule, tasks, cost, dtype):
        device.launch(program, tiles.items(count), *arguments, chunk)
    if target is not out:
        reduce_splits(out, target)


def _matvec_block(tiles: Tiling, b_along_k: bool) -> int:
    """The most columns in a tile of few rows."""
    if tiles.schedule.is_cpu:
        return min(_CPU_MATVEC_BLOCK, 16 * tiles.columns)
    return max(tiles.schedule.group // 32, 1) if b_along_k else min(tiles.schedule.group, 32)


@cache_by_sizes(1024)
def _few_rows_config(tiles: Tiling, batch: int, m: int, n: int, k: int, widest: int) -> _Config:
    columns = widest
    if tiles.schedule.is_cpu:
        tasks = min(tiles.schedule.units, ceil_div(batch * n * k + 1, _MIN_MATVEC_TASK_SIZE))
        across = ceil_div(max(ceil_div(n, widest), ceil_div(tasks, batch)), tasks) * tasks
        columns = min(ceil_div(ceil_div(n, across), 16) * 16, widest)
    splits = max(ceil_div(k, _MAX_MATVEC_SPLIT_LENGTH), 1)
    if not tiles.schedule.is_cpu:  # the items of a group already share out k
        slices = tiles.schedule.group // columns
        steps = split_length(tiles.schedule, batch * ceil_div(n, columns), ceil_div(k, slices))
        splits = max(splits, ceil_div(k, steps * slices))
    return _Config(m, columns, ceil_div(k, splits), splits)


@cache_by_sizes(1024)
def _many_rows_config(tiles: Tiling, batch: int, m: int, n: int, k: int) -> _Config:
    """A small result with a long k, such as a weight's gradient, uses split-K."""
    whole_tiles = batch * ceil_div(m, tiles.rows) * ceil_div(n, tiles.columns)
    if not tiles.schedule.is_cpu:
        length = split_length(tiles.schedule, whole_tiles, k)
        return _Config(tiles.rows, tiles.columns, length, max(ceil_div(k, length), 1))
    splits = 1
    if whole_tiles < tiles.schedule.units:
        splits = max(min(k // _MIN_SPLIT_LENGTH, 8 * tiles.schedule.units // whole_tiles), 1)
    return _Config(
        *tiles.tile_shape(batch * splits, m, n, k // splits), ceil_div(k, splits), splits
    )
