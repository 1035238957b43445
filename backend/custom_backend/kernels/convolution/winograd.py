"""Launches winograd.cl, for the 3 x 3 correlations that repay its transforms."""

from custom_backend.dtypes import FLOAT32, INT32
from custom_backend.kernels.convolution.correlation import (
    Config,
    ConvAxis,
    Correlation,
    launch,
    shared_macros,
    tiles_of,
)
from custom_backend.kernels.copy.copy import fill
from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.walk import ceil_div, work_items
from custom_backend.kernels.matmul.tiles import MR
from custom_backend.view import View, scratch

_POINTS, _MAX_OUTPUTS, _TILES = 16, 256, 6 * MR  # as in winograd.cl
_MIN_CHANNELS = 32
_MIN_PIXELS = 512


def suits(problem: Correlation) -> bool:
    device, dense = problem.source.device, problem.dense
    return (
        problem.extents == (3, 3)
        and device.schedule.is_cpu
        and device.info.is_native_cpu
        and dense.dtype.widened is FLOAT32
        and problem.groups == 1
        and all(axis.step == abs(axis.dilation) == 1 for axis in problem.conv_axes)
        and (problem.channels_last or dense.strides[3] == 1)
        and min(problem.inputs, problem.outputs) >= _MIN_CHANNELS
        and min(dense.sizes[2:]) >= 4
        and problem.pixels >= _MIN_PIXELS
    )


def correlate(problem: Correlation, weight: View) -> View:
    """`weight` is (1, outputs, inputs, 3, 3). Returns a flag that is set if the result is valid."""
    dense, device = problem.dense, weight.device
    (batch, outputs, height, width), (image, channel, row, column) = dense.sizes, dense.strides
    sizes = (batch, outputs, ceil_div(height, 2), ceil_div(width, 2))
    output_tiles = problem._replace(
        dense=dense.shaped(sizes, (image, channel, 2 * row, 2 * column)),
        extents=(4, 4),
        conv_axes=[ConvAxis(2, 1, axis.start + axis.dilation - 1) for axis in problem.conv_axes],
    )
    is_done = scratch(device, (), INT32)
    fill(is_done, (1).to_bytes(4, "little"))
    points = _transformed(problem, weight, is_done)

    tiles = tiles_of(problem)
    panel = tiles.lanes * tiles.vectors
    columns, multiple = (_TILES, panel) if problem.channels_last else (panel, MR)
    across = ceil_div(output_tiles.pixels, columns)
    fewest = ceil_div(outputs, _MAX_OUTPUTS)
    down = max(fewest, min(ceil_div(4 * device.schedule.units, across), ceil_div(outputs, 128)))
    rows = min(ceil_div(ceil_div(outputs, down), multiple) * multiple, _MAX_OUTPUTS)
    items = tiles.items(across * ceil_div(outputs, rows))
    group, row, step = points.strides
    config = Config(group, row, step, rows, columns)
    launch(
        "convolution/winograd.cl",
        "correlate",
        output_tiles,
        points,
        config,
        items,
        {},
        is_done.buffer,
        *longs(height, width),
    )
    return is_done


def _transformed(problem: Correlation, weight: View, is_done: View) -> View:
    device = weight.device
    outer, inner = (2, 1) if problem.channels_last else (1, 2)
    # Odd numbers of cache lines keep rows and points from crowding into a few cache sets.
    rows, row = weight.sizes[outer] | 1, (ceil_div(weight.sizes[inner], 16) | 1) * 16
    points = scratch(device, (_POINTS, rows, row), FLOAT32)
    # A gradient's taps run backwards.
    down, across = (s.dilation * weight.strides[3 + a] for a, s in enumerate(problem.conv_axes))
    first = weight.offset - 2 * (min(down, 0) + min(across, 0))
    strides = weight.strides[outer], weight.strides[inner], down, across
    device.launch(
        kernel(device, "convolution/winograd.cl", "transform_weights", **shared_macros(problem)),
        work_items(device.schedule, points.numel),
        points.buffer,
        weight.buffer,
        is_done.buffer,
        *longs(first, weight.sizes[outer], weight.sizes[inner], *strides, *points.strides[:2]),
    )
    return points
