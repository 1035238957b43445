"""Launches scaled_matmul.cl: matmuls straight from block-scaled weights."""

from custom_backend.dtypes import BFLOAT16
from custom_backend.kernels.copy.copy import contiguous_copy
from custom_backend.kernels.core.library import Macros, kernel
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import ceil_div
from custom_backend.kernels.matmul.partition import (
    UNTILED_COST,
    launch_chunks,
    reduce_splits,
    split_length,
)
from custom_backend.kernels.matmul.tiles import Tiling, dot_tiling
from custom_backend.kernels.quantization.scaled import Scaled
from custom_backend.runtime.buffer import Argument
from custom_backend.runtime.schedule import Schedule
from custom_backend.view import View, scratch

_PARAMS = block("quantization/scaled_matmul.cl", "ScaledGemmParams")
_LAYOUTS = block("quantization/scaled_matmul.cl", "Layouts")
_WEIGHTS = block("quantization/scaled_matmul.cl", "Weights")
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


def gemm_arguments(out: View, x: View, w: Scaled, bias: View | None) -> tuple[Argument, ...]:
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
        bias=bias.offset if bias else -1, w=weights,
        elements=w.elements.offset, scales=w.scales.offset, tensor_scale=w.tensor_scale_offset,
    )  # fmt: skip
    return layouts, x.buffer, out.buffer, (bias or x).buffer, *w.buffers()


def with_unit_step(view: View) -> View:
    return view if view.strides[-1] == 1 or view.sizes[-1] <= 1 else contiguous_copy(view)


def scaled_matmul(out: View, x: View, w: Scaled, bias: View | None, as_stored: bool) -> None:
    """out = x w^T + bias, or x w + bias if `as_stored`. The blocks of `w` run along its rows.

    `out` is contiguous, and all three have one dtype.
    """
    if not out.numel:
        return
    device, (m, n), k = out.device, out.sizes, x.sizes[1]
    x, bias = with_unit_step(x), bias and with_unit_step(bias)
    schedule, tiles = device.schedule, tiles_for(x, w)
    is_few = m <= few_rows(schedule, as_stored)
    tiles = tiles.untiled if is_few else tiles
    rows, columns = (
        (m, _few_rows_columns(schedule, n, k)) if is_few else tiles.tile_shape(1, m, n, k)
    )
    tasks = ceil_div(m, rows) * ceil_div(n, columns)
    length = max(k, 1) if schedule.is_cpu or is_few else split_length(schedule, tasks, k)
    splits = max(ceil_div(k, length), 1)
    target = out if splits == 1 else scratch(device, (splits * m, n), out.dtype.widened)
    macros: Macros = {"T": x.dtype, "AS_STORED": as_stored, "FEW_ROWS": is_few, **w.macros()}
    macros |= tiles.macros | ({} if splits == 1 else {"OUT": target.dtype})
    program = kernel(device, "quantization/scaled_matmul.cl", "scaled_matmul", **macros)
    params = _PARAMS.pack(m=m, n=n, k=k, tile_rows=rows, tile_columns=columns, split_length=length)
    arguments = gemm_arguments(target, x, w, bias)
    cost = max(rows, UNTILED_COST) * columns * length
    for count, chunk in launch_chunks(schedule, splits * tasks, cost, x.dtype):
        device.launch(program, tiles.items(count), params, *arguments, chunk)
    if splits > 1:
        reduce_splits(out, target)
