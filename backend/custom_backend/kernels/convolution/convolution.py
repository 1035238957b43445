"""Launches convolution.cl and depthwise.cl. Arrays are (batch, channels, 1 to 3 axes), never empty.

A result is fresh and dense, with its channels last or first; operands are copied to match it.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from math import gcd, prod

from custom_backend.dtypes import INT32
from custom_backend.kernels.convolution import winograd
from custom_backend.kernels.convolution.correlation import (
    Config,
    ConvAxis,
    Correlation,
    arguments,
    launch,
    shared_macros,
    tiles_of,
)
from custom_backend.kernels.copy.copy import contiguous_copy, copy, fill_zero
from custom_backend.kernels.core.library import Macros, longs
from custom_backend.kernels.core.walk import ceil_div, dims_of, merged, work_items
from custom_backend.kernels.matmul.epilogue import Epilogue, FusedOps
from custom_backend.kernels.matmul.gemm import Gemm, launch_gemm, tile_grid
from custom_backend.kernels.matmul.layouts import transposed
from custom_backend.kernels.matmul.matmul import linear
from custom_backend.kernels.matmul.packed_weights import can_pack, packer_for_gemm, panels
from custom_backend.kernels.matmul.partition import (
    UNTILED_COST,
    launch_chunks,
    reduce_splits,
    split_length,
)
from custom_backend.kernels.reductions.reduce import ReductionSpec, run_reduction
from custom_backend.runtime.buffer import NO_BUFFER, Argument
from custom_backend.runtime.sizes import minimum
from custom_backend.runtime.variables import Packed
from custom_backend.view import Ints, View, scratch

_FILE = "convolution/convolution.cl"
_MIN_SPLIT_LENGTH = 1024  # pixels
_PANEL, _MAX_PANELS, _STRIP, _MAX_TAPS = 16, 16, 6, 128  # as in depthwise_packed.cl
_MIN_TASK_SIZE = 1 << 16  # of that kernel, in multiplications
_DEPTHWISE_BLOCK = 256  # BLOCK in depthwise.cl


def convolve(
    out: View, source: View, weight: View, bias: View | None, conv_axes: Sequence[ConvAxis], groups: int,
    channels_last: bool, fused: FusedOps | None = None, reuses_weights: bool = False,
) -> None:  # fmt: skip
    """Ops are `fused` only where channels are last. Their rows are the pixels."""
    source, epilogue = _arranged(source, channels_last), _epilogue(bias, channels_last, fused)
    problem = Correlation(
        source, out, weight.sizes[2:], conv_axes, groups, channels_last, epilogue, reuses_weights
    )
    _correlate(problem, _grouped(weight, groups))


def _epilogue(bias: View | None, channels_last: bool, fused: FusedOps | None = None) -> Epilogue:
    if bias:
        row = bias.shaped((1, 1, *bias.sizes), (0, 0, *bias.strides))
        bias = row if channels_last else transposed(row)
    return Epilogue(bias, fused=fused)


def convolve_transposed(
    out: View, source: View, weight: View, bias: View | None, conv_axes: Sequence[ConvAxis], groups: int,
    channels_last: bool,
) -> None:  # fmt: skip
    """The transpose of `convolve`. Outputs that the same taps reach form a correlation of their own."""
    source, epilogue = _arranged(source, channels_last), _epilogue(bias, channels_last)
    weight = _permuted(_grouped(weight, groups), (0, 2, 1, *range(3, len(conv_axes) + 3)))
    phases = list(map(_phases, out.sizes[2:], weight.sizes[3:], conv_axes))
    axes = zip(phases, conv_axes, out.sizes[2:], strict=True)
    if any(len(found) < min(axis.step, size) for found, axis, size in axes):
        if bias:
            copy(
                out,
                bias.shaped(
                    (*bias.sizes, *[1] * len(conv_axes)), (*bias.strides, *[0] * len(conv_axes))
                ),
            )
        else:
            fill_zero(out)
    is_needed = None
    for phase in product(*phases):
        places, taps, phase_axes = zip(*phase, strict=True)
        dense, phase_weight = _sliced(out, places), _sliced(weight, taps)
        problem = Correlation(
            source, dense, phase_weight.sizes[3:], phase_axes, groups, channels_last, epilogue
        )
        _correlate(problem, phase_weight)
        if weight.dtype.kind == "float" and _reads_padding(problem):
            is_needed = is_needed or _is_any_not_finite(weight)
            _recompute_nans(problem, phase_weight, is_needed)


def _reads_padding(problem: Correlation) -> bool:
    axes = zip(
        problem.conv_axes,
        problem.extents,
        problem.dense.sizes[2:],
        problem.source.sizes[2:],
        strict=True,
    )
    return any(
        axis.start + (extent - 1) * axis.dilation < 0 or axis.start + length > size
        for axis, extent, length, size in axes
    )


def _is_any_not_finite(weight: View) -> View:
    flag = scratch(weight.device, (), INT32)
    spec = ReductionSpec("amax", INT32, (weight.dtype,), "a - a != 0")
    run_reduction(spec, flag, [weight], tuple(range(len(weight.sizes))))
    return flag


def _recompute_nans(problem: Correlation, weight: View, is_needed: View) -> None:
    device, spare = weight.device, 3 - len(problem.conv_axes)
    group, row, step, *taps = weight.strides
    config, more = Config(group, row, step), (is_needed.buffer, *longs(*[0] * spare, *taps))
    for count, chunk in _untiled_chunks(problem, problem.dense.numel, problem.patch):
        items, file = work_items(device.schedule, count), "convolution/nonfinite_weights.cl"
        launch(file, "recompute_nans", problem, weight, config, items, {}, *more, chunk)


def _untiled_chunks(problem: Correlation, tasks: int, steps: int) -> Iterator[tuple[int, Packed]]:
    schedule, dtype = problem.source.device.schedule, problem.source.dtype
    return launch_chunks(schedule, tasks, UNTILED_COST * steps, dtype, schedule.group)


def weight_gradient(
    out: View,
    source: View,
    gradient: View,
    conv_axes: Sequence[ConvAxis],
    groups: int,
    channels_last: bool,
) -> None:
    """`gradient` is that of `convolve(source)`."""
    source, gradient = (_arranged(view, channels_last) for view in (source, gradient))
    problem = Correlation(source, gradient, out.sizes[2:], conv_axes, groups, channels_last)
    device, (outputs, patch, pixels) = out.device, (problem.outputs, problem.patch, problem.pixels)
    if not problem.is_depthwise:
        tiles, splits = tiles_of(problem), pixels // _MIN_SPLIT_LENGTH
        splits = max(
            min(splits, 8 * device.schedule.units // tiles.tile_count(groups, outputs, patch)), 1
        )
        grid = tile_grid(tiles, groups, outputs, patch, pixels, splits)

        def operands(target: View) -> tuple[Macros, Sequence[Argument]]:
            return _gemm_operands(problem, target)

        matrices = out.shaped((groups, outputs, patch), (outputs * patch, patch, 1))
        return launch_gemm(
            Gemm(_FILE, "weight_gradient", source.dtype, tiles, grid, operands), matrices
        )
    channels, (block, length) = out.sizes[0], _depthwise_task_shape(problem, sums_pixels=True)
    partials = scratch(device, (ceil_div(pixels, length), channels, patch), out.dtype.widened)
    if channels_last:
        partials = partials.shaped(partials.sizes, (channels * patch, 1, channels))
    _launch_depthwise("weight_gradient", problem, partials, block, length)
    reduce_splits(out.shaped((channels, patch), (patch, 1)), partials)


def _phases(size: int, extent: int, axis: ConvAxis) -> list[tuple[slice, slice, ConvAxis]]:
    """Each set of outputs along an axis, with the taps that reach it and the inputs that they read."""
    step, dilation, start = axis
    shared, found = gcd(step, dilation), []
    for tap in range(min(extent, step // shared)):
        back, place = divmod(tap * dilation + start, step)
        if place < size:
            taps = slice(tap, extent, step // shared)
            found.append((slice(place, size, step), taps, ConvAxis(1, -dilation // shared, -back)))
    return found


def _sliced(view: View, last: Sequence[slice]) -> View:
    kept = len(view.sizes) - len(last)
    pairs = list(zip(last, view.strides[kept:], strict=True))
    return view.shaped(
        (
            *view.sizes[:kept],
            *(ceil_div(picked.stop - picked.start, picked.step) for picked in last),
        ),
        (*view.strides[:kept], *(picked.step * stride for picked, stride in pairs)),
        sum(picked.start * stride for picked, stride in pairs),
    )


def _permuted(view: View, order: Sequence[int]) -> View:
    return view.shaped([view.sizes[dim] for dim in order], [view.strides[dim] for dim in order])


def _grouped(weight: View, groups: int) -> View:
    each = weight.sizes[0] // groups
    return weight.shaped(
        (groups, each, *weight.sizes[1:]), (each * weight.strides[0], *weight.strides)
    )


def _arranged(view: View, channels_last: bool) -> View:
    """With neighbours in memory along the channels, or along the last axis."""
    rank = len(view.sizes)
    inner = 1 if channels_last else rank - 1
    if view.strides[inner] == 1 or view.sizes[inner] == 1:
        return view.shaped(view.sizes, (*view.strides[:inner], 1, *view.strides[inner + 1 :]))
    if not channels_last:
        return contiguous_copy(view)
    last = contiguous_copy(_permuted(view, (0, *range(2, rank), 1)))
    return _permuted(last, (0, rank - 1, *range(1, rank - 1)))


def _correlate(problem: Correlation, weight: View) -> None:
    """`weight` is (groups, outputs, inputs, taps...)."""
    rank, tiles = len(weight.sizes), tiles_of(problem)
    along_k = (*range(3, rank), 2) if problem.channels_last else tuple(range(2, rank))
    if problem.is_depthwise:
        return _correlate_depthwise(problem, weight, along_k)
    if rows := _as_matrices(problem):
        return linear(
            *rows,
            [_permuted(weight.shaped(weight.sizes[:3], weight.strides[:3]), (0, 2, 1))],
            problem.epilogue,
        )
    tile, packer, matrices = winograd.tile_for(problem), None, None
    is_done = winograd.correlate(problem, weight, tile) if tile else None
    if problem.channels_last and not tile and can_pack(tiles, weight):
        packer = packer_for_gemm(tiles, weight.dtype, [_permuted(weight, (0, *along_k, 1))], True)
    else:
        matrices = _weight_matrices(problem, weight, along_k, is_done)
    m, n = (
        (problem.pixels, problem.outputs)
        if problem.channels_last
        else (problem.outputs, problem.pixels)
    )
    grid = tile_grid(tiles, problem.groups, m, n, problem.patch)

    def operands(target: View) -> tuple[Macros, Sequence[Argument]]:
        return _gemm_operands(problem._replace(dense=target), matrices, is_done)

    gemm = Gemm(_FILE, "correlate", weight.dtype, tiles, grid, operands, problem.epilogue, packer)
    launch_gemm(gemm, problem.dense)


def _as_matrices(problem: Correlation) -> tuple[View, View] | None:
    """The output and the input, if the correlation is a plain GEMM of them."""
    views = problem.dense, problem.source
    if not (problem.channels_last and problem.groups == 1 and problem.patch == problem.inputs):
        return None
    if problem.dense.sizes[2:] != problem.source.sizes[2:] or any(
        axis.step != 1 or axis.start for axis in problem.conv_axes
    ):
        return None
    found = []
    for view in views:
        (batch, channels, *axes), (image, _, *steps) = view.sizes, view.strides
        row = _stride_as_one((batch, *axes), (image, *steps))
        if row is None:
            return None
        found.append(view.shaped((1, problem.pixels, channels), (0, row, 1)))
    return found[0], found[1]


def _weight_matrices(
    problem: Correlation, weight: View, along_k: Ints, is_done: View | None
) -> View:
    """As (groups, outputs, k), and contiguous along one of the last two."""
    sizes = (problem.groups, problem.outputs, problem.patch)
    ordered = _permuted(weight, (0, 1, *along_k))
    step = _stride_as_one(ordered.sizes[2:], ordered.strides[2:])
    if step is not None and 1 in (step, weight.strides[1]):
        return weight.shaped(sizes, (*weight.strides[:2], step))
    if weight.strides[1] == 1:
        flipped = _copied(_permuted(weight, (0, *along_k, 1)), is_done)
        return flipped.shaped(sizes, (flipped.strides[0], 1, problem.outputs))
    return _copied(ordered, is_done).shaped(sizes, (prod(sizes[1:]), problem.patch, 1))


def _copied(weight: View, unless: View | None) -> View:
    result = scratch(weight.device, weight.sizes, weight.dtype)
    copy(result, weight, unless.buffer if unless else None)
    return result


def _stride_as_one(sizes: Ints, strides: Ints) -> int | None:
    """The stride of these dimensions taken as a single one, if they can be."""
    dims = merged(dims_of(sizes, strides))
    return None if len(dims) > 1 else dims[0].strides[0] if dims else 1


def _gemm_operands(
    problem: Correlation, weight: View | None, is_done: View | None = None
) -> tuple[Macros, Sequence[Argument]]:
    strides = weight.strides if weight else (0, 0, 1)
    macros = shared_macros(problem) | tiles_of(problem).macros | {"WEIGHT_ALONG_K": strides[2] == 1}
    flag = is_done.buffer if is_done else NO_BUFFER
    return macros, (*arguments(problem, weight, Config(*strides)), flag)


def _correlate_depthwise(problem: Correlation, weight: View, along_k: Ints) -> None:
    channels, schedule = problem.groups, weight.device.schedule
    if (
        problem.channels_last
        and can_pack(tiles_of(problem), weight)
        and problem.inputs == problem.outputs == 1
        and channels >= _PANEL
        and problem.patch <= _MAX_TAPS
    ):
        filters = _permuted(weight, (1, *along_k, 0))
        packer = panels([filters], weight.dtype, _PANEL, channels - _PANEL, zeros=channels)
        blocks, work = ceil_div(channels, _MAX_PANELS * _PANEL), problem.dense.numel * problem.patch
        wanted = ceil_div(minimum(ceil_div(work, _MIN_TASK_SIZE), schedule.chunks), blocks)
        length = ceil_div(problem.pixels, wanted * _STRIP) * _STRIP
        splits = ceil_div(problem.pixels, length)
        config = Config(
            tile_rows=ceil_div(channels, blocks * _PANEL), split_length=length, splits=splits
        )
        file, items = "convolution/depthwise_packed.cl", splits * blocks
        return launch(file, "correlate", problem, None, config, items, {}, packer=packer)
    weight = _permuted(weight, (*along_k, 0, 1) if problem.channels_last else (0, 1, *along_k))
    if _stride_as_one(weight.sizes, weight.strides) != 1:
        weight = contiguous_copy(weight)
    _launch_depthwise(
        "correlate", problem, weight, *_depthwise_task_shape(problem, sums_pixels=False)
    )


def _depthwise_task_shape(problem: Correlation, sums_pixels: bool) -> tuple[int, int]:
    """The channels and pixels of a task."""
    device = problem.source.device
    if not device.schedule.is_cpu:
        groups = ceil_div(problem.dense.sizes[1] * problem.patch, device.schedule.group)
        return 1, min(
            split_length(device.schedule, groups, problem.pixels), 128
        ) if sums_pixels else 1
    if problem.channels_last:
        return _DEPTHWISE_BLOCK, 256
    tiles = tiles_of(problem)
    return 64, max(tiles.depth, tiles.columns)


def _launch_depthwise(
    name: str, problem: Correlation, weight: View, block: int, length: int
) -> None:
    schedule, splits = weight.device.schedule, ceil_div(problem.pixels, length)
    tasks, steps = splits * ceil_div(problem.dense.sizes[1], block), length * problem.patch
    if name == "weight_gradient" and not schedule.is_cpu:  # a task for each weight
        tasks, steps = tasks * problem.patch, length
    macros: Macros = {"ONE_TO_ONE": problem.inputs == problem.outputs == 1}
    config = Config(tile_rows=block, split_length=length, splits=splits)
    for count, chunk in _untiled_chunks(problem, tasks, steps):
        work = problem.dense.numel * problem.patch if schedule.is_cpu else count
        items = min(work_items(schedule, work), count)
        launch("convolution/depthwise.cl", name, problem, weight, config, items, macros, chunk)
