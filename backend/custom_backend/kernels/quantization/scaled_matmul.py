"""Launches scaled_matmul.cl: matmuls straight from block-scaled weights."""

from collections.abc import Sequence

from custom_backend.dtypes import BFLOAT16
from custom_backend.kernels.copy.copy import contiguous_copy
from custom_backend.kernels.core.library import Macros
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import ceil_div
from custom_backend.kernels.matmul.epilogue import Epilogue
from custom_backend.kernels.matmul.gemm import Gemm, TileGrid, launch_gemm, tile_grid
from custom_backend.kernels.matmul.tiles import Tiling, dot_tiling
from custom_backend.kernels.quantization.scaled import Scaled
from custom_backend.runtime.buffer import Argument
from custom_backend.runtime.schedule import Schedule
from custom_backend.view import View

_FILE = "quantization/scaled_matmul.cl"
_LAYOUTS = block("quantization/scaled_gemm.cl", "Layouts")
_WEIGHTS = block("quantization/scaled_gemm.cl", "Weights")
_MIN_TASK_SIZE = 1 << 17  # fewer weights are not worth waking another core for


def few_rows(schedule: Schedule, as_stored: bool) -> int:
    """Up to this many rows, decoding into registers beats staging tiles."""
    return 0 if as_stored else 24 if schedule.is_cpu else 8


def tiles_for(x: View, w: Scaled) -> Tiling:
    """bfloat16 holds a decoded weight exactly, unless a tensor scale is part of it."""
    is_exact = x.dtype is BFLOAT16 and not w.tensor_scale
    return dot_tiling(x.device, x.dtype, allow_pairs=is_exact)


def _few_rows_columns(schedule: Schedule, n: int, k: int) -> int:
    if not schedule.is_cpu:
        return max(schedule.group // 32, 1)
    tasks = min(schedule.chunks, ceil_div(n * k + 1, _MIN_TASK_SIZE))
    return ceil_div(ceil_div(n, tasks), 16) * 16


def gemm_arguments(out: View, x: View, w: Scaled) -> tuple[Argument, ...]:
    """The GEMM_PARAMETERS of scaled_gemm.cl."""
    weights = _WEIGHTS.pack(
        rows=w.sizes[-2],
        length=w.sizes[-1],
        block=w.block,
        row_bytes=w.elements.sizes[-1],
        row_scales=w.scales.sizes[-1],
    )
    layouts = _LAYOUTS.pack(
        x=x.offset, x_row=x.strides[0], out=out.offset, out_row=out.strides[0],
        w=weights,
        elements=w.elements.offset, scales=w.scales.offset, tensor_scale=w.tensor_scale_offset,
    )  # fmt: skip
    return layouts, x.buffer, out.buffer, *w.buffers()


def with_unit_step(view: View) -> View:
    return view if view.strides[-1] == 1 or view.sizes[-1] <= 1 else contiguous_copy(view)


def scaled_matmul(out: View, x: View, w: Scaled, epilogue: Epilogue, as_stored: bool) -> None:
    """The epilogue of x w^T, or of x w if `as_stored`. The blocks of `w` run along its rows. `out` is contiguous."""
    if not out.numel:
        return
    (m, n), k, x = out.sizes, x.sizes[1], with_unit_step(x)
    schedule, tiles = out.device.schedule, tiles_for(x, w)
    is_few = m <= few_rows(schedule, as_stored)
    if is_few:
        tiles, grid = (
            tiles.untiled,
            TileGrid(1, m, n, k, m, _few_rows_columns(schedule, n, k), k, 1),
        )
    else:
        grid = tile_grid(tiles, 1, m, n, k)
    macros: Macros = {"AS_STORED": as_stored, "FEW_ROWS": is_few, **w.macros()}

    def operands(target: View) -> tuple[Macros, Sequence[Argument]]:
        return macros, gemm_arguments(target, x, w)

    launch_gemm(Gemm(_FILE, "scaled_matmul", x.dtype, tiles, grid, operands, epilogue), out)
