"""Launches matmul.cl: batched GEMM of strided matrices."""

from collections.abc import Sequence
from typing import cast

from custom_backend.dtypes import BFLOAT16, FLOAT32, INT32, UINT8
from custom_backend.kernels.core.library import Macros, longs
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import ceil_div
from custom_backend.kernels.matmul import complex_matmul, small_matmul
from custom_backend.kernels.matmul.epilogue import Epilogue, packed_one
from custom_backend.kernels.matmul.gemm import Gemm, TileGrid, launch_gemm, tile_grid
from custom_backend.kernels.matmul.layouts import (
    BY_COLUMN,
    BY_ROW,
    matrix,
    transposed,
    unit_stride,
)
from custom_backend.kernels.matmul.packed_weights import can_pack, packer_for_gemm
from custom_backend.kernels.matmul.partition import split_length
from custom_backend.kernels.matmul.tiles import Tiling, byte_tiling, dot_tiling
from custom_backend.runtime.buffer import Argument
from custom_backend.runtime.sizes import cache_by_sizes
from custom_backend.runtime.variables import Packed
from custom_backend.view import View

FEW_ROWS = 4  # up to this many rows, matvec.cl beats packing
ROW_DOTS_ROWS = 12  # and up to this many, row_dots.cl does
_CPU_MATVEC_BLOCK = 4096
_MAX_MATVEC_SPLIT_LENGTH = 8192  # keeps its accumulators accurate
_MIN_SPLIT_LENGTH = 2048
_MIN_MATVEC_TASK_SIZE = 1 << 16
_MIN_PACKED_WEIGHTS = 1 << 12
_MIN_UNSPLIT_OUTPUTS = 1024  # for each core. With as many, a packed copy is worth more than split-K
_LAYOUTS = block("matmul/matmul.cl", "Layouts")


def suits_row_dots(tiles: Tiling, a: View, b: View) -> bool:
    is_along_k = (unit_stride(a), unit_stride(b)) == (BY_COLUMN, BY_ROW)
    return is_along_k and tiles.lanes > 1 and a.dtype is b.dtype and a.dtype.kind == "float"


def layout_macros(out: View, a: View, b: View) -> Macros:
    """What strided_gemm.cl needs."""
    return {
        "A": a.dtype,
        "B": b.dtype,
        "A_UNIT": unit_stride(a),
        "B_UNIT": unit_stride(b),
        "OUT_UNIT": unit_stride(out),
    }


def matmul(
    out: View, a: View, b: View, bias: View | None = None, alpha: Packed = b"", beta: Packed = b""
) -> None:
    """out = alpha a b + beta bias, over 3-D views whose first dimension is the batch.

    `out` is apart from the others, except that `bias` may be `out` itself. It has their dtype or
    the widened one, which `alpha` and `beta` (by default 1) are elements of. For an int32 `out`,
    `b` may also be int8, with an `a` of int8 or uint8.
    """
    _multiply(out, a, [b], Epilogue(bias, alpha, beta), False, False)


def linear(
    out: View, a: View, weights: Sequence[View], epilogue: Epilogue, allows_bfloat16: bool = False
) -> None:
    """As `matmul`, where the second operand may be read again by later calls, and so is worth a packed copy.

    `weights` is one batch, or several single matrices of one layout, which then make up the batch.
    """
    _multiply(out, a, weights, epilogue, True, allows_bfloat16)


def _multiply(
    out: View,
    a: View,
    parts: Sequence[View],
    epilogue: Epilogue,
    is_weight: bool,
    allows_bfloat16: bool,
) -> None:
    (batch, m, n), b, bias = out.sizes, parts[0], epilogue.bias
    if not batch * m * n:
        return
    if len(parts) > 1 or epilogue.fused:
        return launch_gemm(_gemm(out, a, parts, epilogue, is_weight, allows_bfloat16), out)
    if complex_matmul.suits(out, a):
        given = epilogue.alpha, epilogue.beta  # never variables
        scales = (cast(bytes, scale or packed_one(out.dtype)) for scale in given)
        return complex_matmul.through_reals(matmul, out, a, b, bias, *scales)
    if small_matmul.suits(out, a, b):
        return small_matmul.small_matmul(out, a, b, epilogue)
    if bias and (bias is out or bias.may_overlap(out)):
        epilogue = epilogue._replace(bias_is_out=True)
    has_mixed_signs = a.dtype is UINT8 and b.dtype is not UINT8  # only A's words may be unsigned
    is_better_transposed = (
        min(m, n) > FEW_ROWS and unit_stride(out) == BY_ROW and not has_mixed_signs
    )
    if n <= FEW_ROWS < m or is_better_transposed:
        out, a, b, is_weight = transposed(out), transposed(b), transposed(a), False
        epilogue = epilogue._replace(bias=bias and transposed(bias))
    launch_gemm(_gemm(out, a, [b], epilogue, is_weight, allows_bfloat16), out)


def _gemm(
    out: View,
    a: View,
    parts: Sequence[View],
    epilogue: Epilogue,
    is_weight: bool,
    allows_bfloat16: bool,
) -> Gemm:
    (batch, m, n), k, b, device = out.sizes, a.sizes[2], parts[0], out.device
    dtype = INT32 if out.dtype is INT32 else b.dtype
    tiles = dot_tiling(device, dtype) if dtype is b.dtype else byte_tiling(device)
    tiles = tiles.untiled if m <= FEW_ROWS else tiles
    macros: Macros = {}
    name, packer = "matvec", None
    if m <= ROW_DOTS_ROWS and suits_row_dots(tiles, a, b) and k >= min(m, 8) * tiles.lanes // 2:
        grid = _few_rows_grid(tiles, batch, m, n, k, _CPU_MATVEC_BLOCK)
        macros |= {"FEW_ROWS": ROW_DOTS_ROWS, "ROW_DOTS": True}
    elif m <= FEW_ROWS:
        widest = _matvec_block(tiles, unit_stride(b) == BY_ROW)
        grid = _few_rows_grid(tiles, batch, m, n, k, widest)
        macros |= {"FEW_ROWS": FEW_ROWS, "MATVEC_BLOCK": widest}
    else:
        if allows_bfloat16 and dtype is FLOAT32 and dot_tiling(device, BFLOAT16).pack == 2:
            dtype, tiles = BFLOAT16, dot_tiling(device, BFLOAT16)
        if is_weight and batch == len(parts) and _gains_from_packing(tiles, out, a, b):
            packer = packer_for_gemm(tiles, dtype, parts, is_required=False)
        splits = 1 if packer else _cpu_splits(tiles, batch, m, n, k)
        name, grid = "matmul", tile_grid(tiles, batch, m, n, k, splits)
    of_b: list[Argument] = [] if packer else [b.buffer]
    if len(parts) > 1 and not packer:
        macros["SEPARATE_B"] = True
        of_b += [
            parts[1].buffer,
            *longs(parts[1].offset),
            parts[-1].buffer,
            *longs(parts[-1].offset),
        ]

    def operands(target: View) -> tuple[Macros, Sequence[Argument]]:
        layouts = _LAYOUTS.pack(a=matrix(a), b=matrix(b), out=matrix(target))
        arguments: list[Argument] = [layouts, a.buffer, target.buffer, *of_b]
        return macros | layout_macros(target, a, b), arguments

    return Gemm("matmul/matmul.cl", name, dtype, tiles, grid, operands, epilogue, packer)


def _gains_from_packing(tiles: Tiling, out: View, a: View, b: View) -> bool:
    (_, m, n), k = out.sizes, a.sizes[2]
    return (
        can_pack(tiles, b)
        and k * n >= _MIN_PACKED_WEIGHTS
        and unit_stride(a) == BY_COLUMN
        and (k < 2 * _MIN_SPLIT_LENGTH or m * n >= _MIN_UNSPLIT_OUTPUTS * tiles.schedule.units)
    )


def _matvec_block(tiles: Tiling, b_along_k: bool) -> int:
    """The most columns in a tile of few rows."""
    if tiles.schedule.is_cpu:
        return min(_CPU_MATVEC_BLOCK, 16 * tiles.columns)
    return max(tiles.schedule.group // 32, 1) if b_along_k else min(tiles.schedule.group, 32)


@cache_by_sizes(1024)
def _few_rows_grid(tiles: Tiling, batch: int, m: int, n: int, k: int, widest: int) -> TileGrid:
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
    return TileGrid(batch, m, n, k, m, columns, ceil_div(k, splits), splits)


def _cpu_splits(tiles: Tiling, batch: int, m: int, n: int, k: int) -> int:
    """A small result with a long k, such as a weight's gradient, uses split-K."""
    whole_tiles, units = tiles.tile_count(batch, m, n), tiles.schedule.units
    if whole_tiles >= units:
        return 1
    return max(min(k // _MIN_SPLIT_LENGTH, 8 * units // whole_tiles), 1)
