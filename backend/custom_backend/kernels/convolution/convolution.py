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
    launch,
    tiles_of,
)
from custom_backend.kernels.copy.copy import contiguous_copy, copy, fill_zero
from custom_backend.kernels.core.library import Macros, longs
from custom_backend.kernels.core.walk import ceil_div, dims_of, merged, work_items
from custom_backend.kernels.matmul.partition import (
    UNTILED_COST,
    launch_chunks,
    reduce_splits,
    split_length,
)
from custom_backend.kernels.reductions.reduce import ReductionSpec, run_reduction
from custom_backend.runtime.variables import Packed
from custom_backend.view import Ints, View, scratch, strides_in_order

_MIN_SPLIT_LENGTH = 1024  # pixels
_DEPTHWISE_BLOCK = 256  # BLOCK in depthwise.cl


def convolve(
    out: View, source: View, weight: View, bias: View | None, conv_axes: Sequence[ConvAxis], groups: int,
    channels_last: bool,
) -> None:  # fmt: skip
    source, bias = _arranged(source, channels_last), _packed(bias)
    problem = Correlation(source, out, weight.sizes[2:], conv_axes, groups, channels_last, bias)
    _correlate(problem, _grouped(weight, groups))


def convolve_transposed(
    out: View, source: View, weight: View, bias: View | None, conv_axes: Sequence[ConvAxis], groups: int,
    channels_last: bool,
) -> None:  # fmt: skip
    """The transpose of `convolve`. Outputs that the same taps reach form a correlation of their own."""
    source, bias = _arranged(source, channels_last), _packed(bias)
    weight = _permuted(_grouped(weight, groups), (0, 2, 1, *range(3, len(conv_axes) + 3)))
    phases = list(map(_phases, out.sizes[2:], weight.sizes[3:], conv_axes))
    axes = zip(phases, conv_axes, out.sizes[2:], strict=True)
    if any(len(found) < min(axis.step, size) for found, axis, size in axes):
        if bias:
            copy(out, bias.shaped((*bias.sizes, *[1] * len(conv_axes)), (1, *[0] * len(conv_axes))))
        else:
            fill_zero(out)
    is_needed = None
    for phase in product(*phases):
        places, taps, phase_axes = zip(*phase, strict=True)
        dense, phase_weight = _sliced(out, places), _sliced(weight, taps)
        problem = Correlation(
            source, dense, phase_weight.sizes[3:], phase_axes, groups, channels_last, bias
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
    device, wide = out.device, out.dtype.widened
    channels, patch, pixels = out.sizes[0], problem.patch, problem.pixels
    whole = out.shaped((1, channels, patch), (0, patch, 1))
    if problem.is_depthwise:
        block, length = _depthwise_task_shape(problem, sums_pixels=True)
        partials = scratch(device, (ceil_div(pixels, length), channels, patch), wide)
        if channels_last:
            partials = partials.shaped(partials.sizes, (channels * patch, 1, channels))
        _launch_depthwise("weight_gradient", problem, partials, block, length)
    else:
        tiles, outputs = tiles_of(problem), problem.outputs
        count = groups * ceil_div(outputs, tiles.rows) * ceil_div(patch, tiles.columns)
        if device.schedule.is_cpu:
            splits = max(min(pixels // _MIN_SPLIT_LENGTH, 8 * device.schedule.units // count), 1)
            length = ceil_div(pixels, splits)
        else:
            length = split_length(device.schedule, count, pixels)
        splits = ceil_div(pixels, length)
        partials = whole if splits == 1 else scratch(device, (splits, channels, patch), wide)
        matrices = partials.shaped((splits * groups, outputs, patch), (outputs * patch, patch, 1))
        _launch_gemm("weight_gradient", problem, matrices, (outputs, patch, pixels), length)
    if partials is not whole:
        reduce_splits(whole, partials)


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


def _packed(bias: View | None) -> View | None:
    return contiguous_copy(bias) if bias and bias.strides != (1,) else bias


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
    rank = len(weight.sizes)
    along_k = (*range(3, rank), 2) if problem.channels_last else tuple(range(2, rank))
    if problem.is_depthwise:
        weight = _permuted(weight, (*along_k, 0, 1) if problem.channels_last else (0, 1, *along_k))
        if _stride_as_one(weight.sizes, weight.strides) != 1:
            weight = contiguous_copy(weight)
        block, length = _depthwise_task_shape(problem, sums_pixels=False)
        _launch_depthwise("correlate", problem, weight, block, length)
        return
    is_done = winograd.correlate(problem, weight) if winograd.suits(problem) else None
    sizes = (problem.groups, problem.outputs, problem.patch)
    ordered = _permuted(weight, (0, 1, *along_k))
    step = _stride_as_one(ordered.sizes[2:], ordered.strides[2:])
    if step is not None and 1 in (step, weight.strides[1]):
        matrices = weight.shaped(sizes, (*weight.strides[:2], step))
    elif weight.strides[1] == 1:
        flipped = _copied(_permuted(weight, (0, *along_k, 1)), is_done)
        matrices = flipped.shaped(sizes, (flipped.strides[0], 1, problem.outputs))
    else:
        matrices = _copied(ordered, is_done).shaped(sizes, (prod(sizes[1:]), problem.patch, 1))
    m, n = problem.pixels, problem.outputs
    if not problem.channels_last:
        m, n = n, m
    tiles, dense, length = tiles_of(problem), problem.dense, problem.patch
    if not tiles.schedule.is_cpu:
        count = problem.groups * ceil_div(m, tiles.rows) * ceil_div(n, tiles.columns)
        length = split_length(tiles.schedule, count, problem.patch)
    if length >= problem.patch:
        _launch_gemm("correlate", problem, matrices, (m, n, problem.patch), length, is_done)
        return
    # The splits lie one after another, as more images would.
    images = ceil_div(problem.patch, length) * dense.sizes[0]
    partials = _fresh((images, *dense.sizes[1:]), dense, problem.channels_last)
    first = problem._replace(dense=partials.shaped(dense.sizes, partials.strides))
    _launch_gemm("correlate", first, matrices, (m, n, problem.patch), length)
    reduce_splits(dense, partials)


def _fresh(sizes: Ints, like: View, channels_last: bool) -> View:
    order = (0, *range(2, len(sizes)), 1) if channels_last else range(len(sizes))
    memory = scratch(like.device, sizes, like.dtype.widened)
    return memory.shaped(sizes, strides_in_order(sizes, order))


def _copied(weight: View, unless: View | None) -> View:
    result = scratch(weight.device, weight.sizes, weight.dtype)
    copy(result, weight, unless.buffer if unless else None)
    return result


def _stride_as_one(sizes: Ints, strides: Ints) -> int | None:
    """The stride of these dimensions taken as a single one, if they can be."""
    dims = merged(dims_of(sizes, strides))
    return None if len(dims) > 1 else dims[0].strides[0] if dims else 1


def _launch_gemm(
    name: str, problem: Correlation, weight: View, sizes: Ints, length: int,
    is_done: View | None = None,
) -> None:  # fmt: skip
    (m, n, k), tiles = sizes, tiles_of(problem)
    splits = ceil_div(k, length)
    rows, columns = tiles.tile_shape(splits * problem.groups, m, n, length)
    tasks = splits * problem.groups * ceil_div(m, rows) * ceil_div(n, columns)
    macros: Macros = {"WEIGHT": weight.dtype, "WEIGHT_ALONG_K": weight.strides[2] == 1}
    if problem.dense.dtype is not problem.source.dtype:
        macros["DENSE"] = problem.dense.dtype
    flag = ((is_done or weight).buffer, *longs(is_done is not None))
    group, row, step = weight.strides
    config = Config(group, row, step, rows, columns, length, splits)
    file, dtype = "convolution/convolution.cl", problem.source.dtype
    for count, chunk in launch_chunks(tiles.schedule, tasks, rows * columns * length, dtype):
        launch(
            file,
            name,
            problem,
            weight,
            config,
            tiles.items(count),
            macros | tiles.macros,
            *flag,
            chunk,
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
