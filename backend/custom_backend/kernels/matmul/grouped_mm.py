"""Launches grouped_mm.cl: a matmul for each ragged group, in one launch unless it is long."""

from typing import NamedTuple

from custom_backend.dtypes import FLOAT32, INT64
from custom_backend.errors import UnsupportedError
from custom_backend.kernels.core.bounds import BoundsCheck, CheckedOp, ErrorSpec
from custom_backend.kernels.core.first_error import UNLIMITED
from custom_backend.kernels.core.library import Macros, longs
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import ceil_div
from custom_backend.kernels.matmul.gemm import Gemm, Ragged, TileGrid, launch_gemm
from custom_backend.kernels.matmul.layouts import matrix
from custom_backend.kernels.matmul.matmul import ROW_DOTS_ROWS, layout_macros, suits_row_dots
from custom_backend.kernels.matmul.tiles import Tiling, dot_tiling
from custom_backend.runtime.buffer import Argument
from custom_backend.runtime.device import Device
from custom_backend.view import View, scratch

STRATEGIES = ("auto", "simple", "tiled")

_LAYOUTS = block("matmul/grouped_strided.cl", "Layouts")
_LARGER_THAN_CACHES = 32 << 20  # bytes
_SIMPLE_COLUMNS = 64
_OUT_OF_RANGE = ErrorSpec(
    RuntimeError,
    "Group {position} ends at {value}, which is outside the range [0, {largest}].",
    "group end",
)
_DECREASING = ErrorSpec(
    RuntimeError,
    "Group ends must not decrease, but group {position} has length {value}.",
    "group length",
)


class Operands(NamedTuple):
    header: str
    tiles: Tiling
    macros: Macros
    arguments: tuple[Argument, ...]
    out: View
    a: View


def check_strategy(strategy: str) -> None:
    if strategy not in STRATEGIES:
        raise ValueError(f'strategy must be "auto", "simple" or "tiled", not {strategy!r}.')


def choose(device: Device, tiles: Tiling, strategy: str) -> str:
    """The kernel that a strategy stands for."""
    fits = tiles.local_bytes <= device.info.handle.local_mem_size
    if strategy == "tiled" and not fits:
        raise UnsupportedError(
            f'The "tiled" strategy needs {tiles.local_bytes} bytes of local memory, which '
            f"{device.info.name} lacks."
        )
    return "tiled" if fits and strategy != "simple" else "simple"


def grouped_matmul(
    check: CheckedOp,
    out: View,
    a: View,
    b: View,
    ends: View,
    ragged: Ragged,
    strategy: str = "auto",
) -> None:
    """All are 3-D, with groups first; those that `ends` cuts have stride 0 there. `out` is fresh."""
    layouts = _LAYOUTS.pack(a=matrix(a), b=matrix(b), out=matrix(out))
    arguments = (layouts, a.buffer, b.buffer, out.buffer)
    tiles, macros = dot_tiling(out.device, a.dtype), layout_macros(out, a, b)
    if ragged == "m" and suits_row_dots(tiles, a, b):
        macros |= {"FEW_ROWS": ROW_DOTS_ROWS, "ROW_DOTS": True}
    if ragged == "k" and out.dtype is FLOAT32 and out.strides[2] == 1 < out.sizes[2]:
        macros["NONTEMPORAL_C"] = out.numel * out.dtype.size >= _LARGER_THAN_CACHES
    operands = Operands("matmul/grouped_strided.cl", tiles, macros, arguments, out, a)
    launch_groups(check, operands, ends, ragged, strategy)


def launch_groups(
    check: CheckedOp, operands: Operands, ends: View, ragged: Ragged, strategy: str
) -> None:
    out, a, tiles = operands.out, operands.a, operands.tiles
    device, groups = out.device, ends.sizes[0]
    name = choose(device, tiles, strategy)
    tiles = tiles if name == "tiled" else tiles.untiled
    sizes = {"m": out.sizes[-2], "n": out.sizes[-1], "k": a.sizes[-1]}
    in_range = BoundsCheck(ends, 0, sizes[ragged] + 1, _OUT_OF_RANGE)
    lengths = scratch(device, [groups], INT64)
    if groups:
        check.require(in_range, BoundsCheck(lengths, 0, UNLIMITED, _DECREASING))

    average = sizes | {ragged: ceil_div(sizes[ragged], max(groups, 1))}
    rows, columns = tiles.tile_shape(max(groups, 1), *average.values())
    if name == "simple":
        rows, columns = 1, max(tiles.schedule.group, _SIMPLE_COLUMNS)
    elif tiles.schedule.is_cpu and ragged == "m" and groups >= tiles.schedule.units:
        rows = tiles.rows  # a group far above the usual size should not be cut into slivers
    macros: Macros = {"RAGGED": f"RAGGED_{ragged.upper()}", "IS_TILED": name == "tiled"}
    of_ends = (ends.buffer, *longs(ends.offset, ends.strides[0]), lengths.buffer, check.flag)
    given = operands.macros | macros, (*operands.arguments, *of_ends)
    grid = TileGrid(groups, sizes["m"], sizes["n"], sizes["k"], rows, columns, sizes["k"], 1)
    file = f"{operands.header} matmul/grouped_mm.cl"
    launch_gemm(
        Gemm(file, "grouped_matmul", a.dtype, tiles, grid, lambda _: given, ragged=ragged), out
    )
