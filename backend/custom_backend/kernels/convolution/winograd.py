"""Launches winograd.cl, for the 3 x 3 correlations that repay its transforms."""

from functools import partial
from math import prod
from typing import NamedTuple

from custom_backend.dtypes import FLOAT32, INT32, UINT8
from custom_backend.kernels.convolution.correlation import (
    Config,
    ConvAxis,
    Correlation,
    launch,
    shared_macros,
    tiles_of,
)
from custom_backend.kernels.copy.copy import fill
from custom_backend.kernels.core.library import Macros, kernel, longs
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import ceil_div
from custom_backend.kernels.matmul.packed_weights import Packer
from custom_backend.kernels.matmul.tiles import MR
from custom_backend.view import View, scratch

_FILE = "convolution/winograd.cl"
_FILTERS = block("convolution/winograd.cl", "Filters")
_HEADER = block("convolution/winograd.cl", "Header")
_MAX_OUTPUTS = {False: 256, True: 128}  # of a task, by whether channels are last
_MAX_POINTS = 864  # of all the tiles of a task with channels last
_MIN_CHANNELS = 32
_MIN_PIXELS = 512  # that repay transforming the weights for one call
_MEMORY_TILES = 16  # reading weights takes as long as multiplying them by this many tiles
_TRANSFORM_COST = 24  # of each point of an input or an output, in multiplications


class Tile(NamedTuple):
    down: int
    across: int

    @property
    def points(self) -> int:
        return (self.down + 2) * (self.across + 2)

    @property
    def macros(self) -> Macros:
        return {"DOWN": self.down, "ACROSS": self.across}

    def counts(self, dense: View) -> tuple[int, int]:
        return ceil_div(dense.sizes[2], self.down), ceil_div(dense.sizes[3], self.across)


SMALL, WIDE, LARGE = Tile(2, 2), Tile(2, 4), Tile(4, 4)


def tile_for(problem: Correlation) -> Tile | None:
    """None if the correlation is better done directly."""
    device, dense = problem.source.device, problem.dense
    if not (
        problem.extents == (3, 3)
        and device.schedule.is_cpu
        and device.info.is_native_cpu
        and problem.source.dtype.widened is FLOAT32
        and problem.groups == 1
        and all(axis.step == abs(axis.dilation) == 1 for axis in problem.conv_axes)
        and (problem.channels_last or dense.strides[3] == 1)
        and min(problem.inputs, problem.outputs) >= _MIN_CHANNELS
        and min(dense.sizes[2:]) >= 4
    ):
        return None
    if not (problem.reuses_weights and problem.channels_last):
        return SMALL if problem.pixels >= _MIN_PIXELS else None
    # In float32, their error exceeds the gate's tolerance for some inputs.
    larger = [] if problem.source.dtype is FLOAT32 else [WIDE, LARGE]
    return min([None, SMALL, *larger], key=partial(_cost, problem))


def _cost(problem: Correlation, tile: Tile | None) -> int:
    pairs = problem.inputs * problem.outputs
    if not tile:
        return 9 * pairs * max(problem.pixels, _MEMORY_TILES)
    count = problem.dense.sizes[0] * prod(tile.counts(problem.dense))
    transforms = _TRANSFORM_COST * count * (problem.inputs + problem.outputs)
    return tile.points * (pairs * max(count, _MEMORY_TILES) + transforms)


def correlate(problem: Correlation, weight: View, tile: Tile) -> View:
    """`weight` is (1, outputs, inputs, 3, 3). Returns a flag that is set if the result is valid."""
    dense, device, tiles = problem.dense, weight.device, tiles_of(problem)
    (batch, outputs, height, width), (image, channel, row, column) = dense.sizes, dense.strides
    strides = (image, channel, tile.down * row, tile.across * column)
    axes = zip(tile, problem.conv_axes, strict=True)
    output_tiles = problem._replace(
        dense=dense.shaped((batch, outputs, *tile.counts(dense)), strides),
        extents=(tile.down + 2, tile.across + 2),
        conv_axes=[ConvAxis(side, 1, axis.start + axis.dilation - 1) for side, axis in axes],
    )
    is_done = scratch(device, (), INT32)
    fill(is_done, (1).to_bytes(4, "little"))

    most, count = _MAX_OUTPUTS[problem.channels_last], output_tiles.pixels
    if problem.channels_last:
        limits = tiles._replace(rows=_MAX_POINTS // tile.points, columns=most)
        columns, rows = limits.tile_shape(1, count, outputs, problem.inputs * tile.points)
    else:
        columns = tiles.lanes * tiles.vectors
        wanted = ceil_div(4 * device.schedule.units, ceil_div(count, columns))
        down = max(ceil_div(outputs, most), min(wanted, ceil_div(outputs, 128)))
        rows = min(ceil_div(ceil_div(outputs, down), MR) * MR, most)
    items = tiles.items(ceil_div(count, columns) * ceil_div(outputs, rows))
    packer, point_stride, row_stride = _transformer(problem, weight, tile)
    config = Config(point_stride, row_stride, 1, rows, columns)
    macros: Macros = tile.macros | {"MAX_OUTPUTS": most, "MAX_TILES": _MAX_POINTS // tile.points}
    more = is_done.buffer, *longs(height, width)
    launch(_FILE, "correlate", output_tiles, None, config, items, macros, *more, packer=packer)
    return is_done


def _transformer(problem: Correlation, weight: View, tile: Tile) -> tuple[Packer, int, int]:
    """With the strides between points and between rows that it gives, where channels are first."""
    tiles, (outer, inner) = tiles_of(problem), (2, 1) if problem.channels_last else (1, 2)
    rows, columns, panel = weight.sizes[outer], weight.sizes[inner], tiles.lanes * tiles.vectors
    if problem.channels_last:
        row_stride = ceil_div(columns, panel) * panel
        point_stride = rows * row_stride
    else:  # odd numbers of cache lines keep rows and points from crowding into a few cache sets
        row_stride = (ceil_div(columns, 16) | 1) * 16
        point_stride = (rows | 1) * row_stride
    nbytes = _HEADER.size + tile.points * point_stride * FLOAT32.size
    # A gradient's taps run backwards.
    down, across = (s.dilation * weight.strides[3 + a] for a, s in enumerate(problem.conv_axes))
    filters = _FILTERS.pack(
        bytes=nbytes, at=weight.offset - 2 * (min(down, 0) + min(across, 0)), down=down, across=across,
        outer=rows, inner=columns, outer_stride=weight.strides[outer], inner_stride=weight.strides[inner],
        point_stride=point_stride, row_stride=row_stride,
    )  # fmt: skip
    memory = scratch(weight.device, (nbytes,), UINT8)
    program = kernel(
        weight.device, _FILE, "transform_weights", **tile.macros, **shared_macros(problem)
    )
    return (
        Packer(program, (memory.buffer, filters, weight.buffer), memory),
        point_stride,
        row_stride,
    )
