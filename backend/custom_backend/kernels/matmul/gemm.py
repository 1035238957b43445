"""Launches a GEMM of any kind: its tiles, its split-K, its packed operand and its epilogue."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from custom_backend.dtypes import DType
from custom_backend.kernels.core.library import Macros, longs
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import ceil_div, work_items
from custom_backend.kernels.matmul.epilogue import PLAIN, Epilogue
from custom_backend.kernels.matmul.packed_weights import Packer, attach
from custom_backend.kernels.matmul.partition import (
    UNTILED_COST,
    launch_chunks,
    reduce_splits,
    split_length,
)
from custom_backend.kernels.matmul.tiles import Tiling
from custom_backend.runtime.buffer import Argument
from custom_backend.runtime.sizes import cache_by_sizes
from custom_backend.view import View, scratch_like

_GRID = block("matmul/tile_grid.cl", "TileGrid")
Ragged = Literal["m", "n", "k"]


class TileGrid(NamedTuple):
    """As in tile_grid.cl."""

    batch: int
    m: int
    n: int
    k: int
    tile_rows: int
    tile_columns: int
    split_length: int
    splits: int


class Gemm(NamedTuple):
    """A kernel that takes GRID_PARAMETERS. Most include gemm.cl: see Note [GEMM hooks] there."""

    file: str
    name: str
    dtype: DType  # that it multiplies
    tiles: Tiling
    grid: TileGrid
    # Its loaders' macros and its own arguments, given where it is to store. That is laid out like the result.
    operands: Callable[[View], tuple[Macros, Sequence[Argument]]]
    epilogue: Epilogue = PLAIN
    packer: Packer | None = None  # never with split-K
    ragged: Ragged | None = (
        None  # the size that the batch shares out, at ends that only the device knows
    )


@cache_by_sizes(1024)
def tile_grid(tiles: Tiling, batch: int, m: int, n: int, k: int, cpu_splits: int = 1) -> TileGrid:
    """The gpu schedule splits k wherever the tiles would not fill the device."""
    if tiles.schedule.is_cpu:
        length = ceil_div(k, cpu_splits)
        splits = 1 if cpu_splits == 1 else ceil_div(k, length)
        return TileGrid(
            batch, m, n, k, *tiles.tile_shape(batch * splits, m, n, length), length, splits
        )
    length = split_length(tiles.schedule, tiles.tile_count(batch, m, n), k)
    return TileGrid(batch, m, n, k, tiles.rows, tiles.columns, length, max(ceil_div(k, length), 1))


def launch_gemm(gemm: Gemm, out: View) -> None:
    """With fused ops, `out` is dense, and its elements are in the order of the rows and columns."""
    grid, device, epilogue, target = gemm.grid, out.device, gemm.epilogue, out
    if grid.splits > 1:
        like = out.shaped((grid.splits, *out.sizes), (out.nbytes + 1, *out.strides))
        partials = scratch_like(like, like.sizes, gemm.dtype.widened)
        target = partials.shaped(out.sizes, partials.strides[1:])
        epilogue = epilogue._replace(fused=None)
    macros, arguments = gemm.operands(target)
    macros = (
        {"T": gemm.dtype} | gemm.tiles.macros | macros | (gemm.packer.macros if gemm.packer else {})
    )
    program = epilogue.kernel(target, gemm.file, gemm.name, macros)
    *sizes, splits = grid
    described = _GRID.pack(**dict(zip(grid._fields, sizes, strict=False)), split_stride=out.numel)
    arguments = (*attach(program, gemm.packer, out), *arguments, described)
    tasks, repeats, expected = _tile_counts(grid, gemm.ragged)
    cost = max(grid.tile_rows, UNTILED_COST) * grid.tile_columns * grid.split_length
    for count, chunk in launch_chunks(device.schedule, tasks, cost, gemm.dtype):
        items = gemm.tiles.items(max(min(count * repeats, expected), 1) if gemm.ragged else count)
        device.launch(program, items, *arguments, chunk, *epilogue.arguments(gemm.dtype))
    if splits > 1 and gemm.epilogue.fused:
        _finish_splits(out, partials, grid.batch * grid.n, Epilogue(fused=gemm.epilogue.fused))
    elif splits > 1:
        reduce_splits(out, partials)


def _tile_counts(grid: TileGrid, ragged: Ragged | None) -> tuple[int, int, int]:
    """The most tiles to cut into launch chunks, how many matrices run each of them, and the tiles of even groups."""
    down, across = ceil_div(grid.m, grid.tile_rows), ceil_div(grid.n, grid.tile_columns)
    if ragged in ("m", "n"):
        cut, whole = (down, across) if ragged == "m" else (across, down)
        # Each group may add a tile that is not full.
        return (cut + grid.batch) * whole, 1, grid.batch * ceil_div(cut, max(grid.batch, 1)) * whole
    tiles = grid.splits * grid.batch * down * across
    return (down * across, grid.batch, tiles) if ragged else (tiles, 1, tiles)


def _finish_splits(out: View, partials: View, width: int, epilogue: Epilogue) -> None:
    device = out.device
    device.launch(
        epilogue.kernel(out, "matmul/finish_splits.cl", "finish_splits", {"T": partials.dtype}),
        work_items(device.schedule, out.numel),
        out.buffer, *longs(out.offset), partials.buffer, *longs(partials.sizes[0], out.numel // width, width),
        *epilogue.arguments(partials.dtype),
    )  # fmt: skip
