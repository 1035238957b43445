"""Launches convolution.cl and depthwise.cl. Arrays are (batch, channels, 1 to 3 axes), never empty.

A result is fresh and dense, with its channels last or first; operands are copied to match it.
"""

from collections.abc import Sequence
from itertools import product
from math import gcd, prod
from typing import NamedTuple

from custom_backend.dtypes import BFLOAT16
from custom_backend.errors import UnsupportedError
from custom_backend.kernels.copy import contiguous_copy, copy, fill_zero
from custom_backend.kernels.library import Macros, kernel, longs
from custom_backend.kernels.reduce import Fold, run_fold
from custom_backend.kernels.tiles import tiling
from custom_backend.kernels.walk import ceil_div, dims_of, merged, work_items
from custom_backend.view import Ints, View, scratch, span

_LARGEST_COUNT = 2**31 - 1
_LARGEST_COORDINATE = 2**29
_FEW_CHANNEL_PAIRS = 4  # up to this many in a group, a direct kernel beats a matrix product
_SHORTEST_PART = 1024  # pixels
_DEPTHWISE_BLOCK = 128  # BLOCK in depthwise.cl


class Sweep(NamedTuple):
    """Along one axis, a tap reads the input at `place * step + tap * dilation + start`."""

    step: int
    dilation: int
    start: int


class _Correlation(NamedTuple):
    """The operands that patches.cl describes."""

    source: View
    dense: View
    extents: Ints
    sweeps: Sequence[Sweep]
    groups: int
    channels_last: bool
    bias: View | None = None

    @property
    def inputs(self) -> int:
        return self.source.sizes[1] // self.groups

    @property
    def outputs(self) -> int:
        return self.dense.sizes[1] // self.groups

    @property
    def patch(self) -> int:
        return self.inputs * prod(self.extents)

    @property
    def pixels(self) -> int:
        return self.dense.numel // self.dense.sizes[1]

    @property
    def is_depthwise(self) -> bool:
        return self.inputs * self.outputs <= _FEW_CHANNEL_PAIRS


def convolve(
    out: View, source: View, weight: View, bias: View | None, sweeps: Sequence[Sweep], groups: int,
    channels_last: bool,
) -> None:  # fmt: skip
    source, bias = _arranged(source, channels_last), _packed(bias)
    problem = _Correlation(source, out, weight.sizes[2:], sweeps, groups, channels_last, bias)
    _correlate(problem, _grouped(weight, groups))


def convolve_transposed(
    out: View, source: View, weight: View, bias: View | None, sweeps: Sequence[Sweep], groups: int,
    channels_last: bool,
) -> None:  # fmt: skip
    """The transpose of `convolve`. Outputs that the same taps reach form a correlation of their own."""
    source, bias = _arranged(source, channels_last), _packed(bias)
    weight = _permuted(_grouped(weight, groups), (0, 2, 1, *range(3, len(sweeps) + 3)))
    phases = list(map(_phases, out.sizes[2:], weight.sizes[3:], sweeps))
    axes = zip(phases, sweeps, out.sizes[2:], strict=True)
    if any(len(found) < min(sweep.step, size) for found, sweep, size in axes):
        if bias:
            copy(out, bias.shaped((*bias.sizes, *[1] * len(sweeps)), (1, *[0] * len(sweeps))))
        else:
            fill_zero(out)
    for phase in product(*phases):
        places, taps, phase_sweeps = zip(*phase, strict=True)
        dense, part = _sliced(out, places), _sliced(weight, taps)
        _correlate(
            _Correlation(source, dense, part.sizes[3:], phase_sweeps, groups, channels_last, bias),
            part,
        )


def weight_gradient(
    out: View,
    source: View,
    gradient: View,
    sweeps: Sequence[Sweep],
    groups: int,
    channels_last: bool,
) -> None:
    """`gradient` is that of `convolve(source)`."""
    source, gradient = (_arranged(view, channels_last) for view in (source, gradient))
    problem = _Correlation(source, gradient, out.sizes[2:], sweeps, groups, channels_last)
    device, wide = out.device, out.dtype.widened
    channels, patch, pixels = out.sizes[0], problem.patch, problem.pixels
    whole = out.shaped((1, channels, patch), (0, patch, 1))
    if problem.is_depthwise:
        block, length = _depthwise_cut(problem, sums_pixels=True)
        partials = scratch(device, (ceil_div(pixels, length), channels, patch), wide)
        if channels_last:
            partials = partials.shaped(partials.sizes, (channels * patch, 1, channels))
        _launch_depthwise("weight_gradient", problem, partials, block, length)
    else:
        tiles, outputs = tiling(device, wide), problem.outputs
        count = groups * ceil_div(outputs, tiles.rows) * ceil_div(patch, tiles.columns)
        parts = max(min(pixels // _SHORTEST_PART, 8 * device.schedule.units // count), 1)
        length = ceil_div(pixels, parts)
        parts = ceil_div(pixels, length)
        partials = whole if parts == 1 else scratch(device, (parts, channels, patch), wide)
        matrices = partials.shaped((parts * groups, outputs, patch), (outputs * patch, patch, 1))
        _launch_product("weight_gradient", problem, matrices, (outputs, patch, pixels), length)
    if partials is not whole:
        run_fold(Fold("sum", wide, (wide,)), whole, [partials], (0,))


def _phases(size: int, extent: int, sweep: Sweep) -> list[tuple[range, range, Sweep]]:
    """Each set of outputs along an axis, with the taps that reach it and the inputs that they read."""
    step, dilation, start = sweep
    shared, found = gcd(step, dilation), []
    for tap in range(min(extent, step // shared)):
        back, place = divmod(tap * dilation + start, step)
        if place < size:
            taps = range(tap, extent, step // shared)
            found.append((range(place, size, step), taps, Sweep(1, -dilation // shared, -back)))
    return found


def _sliced(view: View, last: Sequence[range]) -> View:
    kept = len(view.sizes) - len(last)
    pairs = list(zip(last, view.strides[kept:], strict=True))
    return view.shaped(
        (*view.sizes[:kept], *map(len, last)),
        (*view.strides[:kept], *(one.step * stride for one, stride in pairs)),
        sum(one.start * stride for one, stride in pairs),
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


def _correlate(problem: _Correlation, weight: View) -> None:
    """`weight` is (groups, outputs, inputs, taps...)."""
    rank = len(weight.sizes)
    along_k = (*range(3, rank), 2) if problem.channels_last else tuple(range(2, rank))
    if problem.is_depthwise:
        weight = _permuted(weight, (*along_k, 0, 1) if problem.channels_last else (0, 1, *along_k))
        if _stride_as_one(weight.sizes, weight.strides) != 1:
            weight = contiguous_copy(weight)
        block, length = _depthwise_cut(problem, sums_pixels=False)
        _launch_depthwise("correlate", problem, weight, block, length)
        return
    sizes = (problem.groups, problem.outputs, problem.patch)
    ordered = _permuted(weight, (0, 1, *along_k))
    step = _stride_as_one(ordered.sizes[2:], ordered.strides[2:])
    if step is not None and 1 in (step, weight.strides[1]):
        matrices = weight.shaped(sizes, (*weight.strides[:2], step))
    elif weight.strides[1] == 1:
        flipped = contiguous_copy(_permuted(weight, (0, *along_k, 1)))
        matrices = flipped.shaped(sizes, (flipped.strides[0], 1, problem.outputs))
    else:
        matrices = contiguous_copy(ordered).shaped(sizes, (prod(sizes[1:]), problem.patch, 1))
    m, n = (problem.pixels, problem.outputs)[:: 1 if problem.channels_last else -1]
    _launch_product("correlate", problem, matrices, (m, n, problem.patch), problem.patch)


def _stride_as_one(sizes: Ints, strides: Ints) -> int | None:
    """The stride of these dimensions taken as a single one, if they can be."""
    dims = merged(dims_of(sizes, strides))
    return None if len(dims) > 1 else dims[0].strides[0] if dims else 1


def _launch_product(
    name: str, problem: _Correlation, weight: View, sizes: Ints, part_length: int
) -> None:
    (m, n, k), tiles = sizes, tiling(weight.device, weight.dtype)
    parts = ceil_div(k, part_length)
    rows, columns = tiles.cut(parts * problem.groups, m, n, part_length)
    items = tiles.items(parts * problem.groups * ceil_div(m, rows) * ceil_div(n, columns))
    macros: Macros = {"WEIGHT": weight.dtype, "WEIGHT_ALONG_K": weight.strides[2] == 1}
    words = (*weight.strides, rows, columns, part_length, parts)
    _launch("convolution.cl", name, problem, weight, words, items, macros)


def _depthwise_cut(problem: _Correlation, sums_pixels: bool) -> tuple[int, int]:
    """The channels and pixels of a task."""
    device = problem.source.device
    if not device.schedule.is_cpu:
        return 1, 128 if sums_pixels else 1
    if problem.channels_last:
        return _DEPTHWISE_BLOCK, 128
    tiles = tiling(device, problem.source.dtype)
    return 16, max(tiles.depth, tiles.columns)


def _launch_depthwise(
    name: str, problem: _Correlation, weight: View, block: int, length: int
) -> None:
    schedule, parts = weight.device.schedule, ceil_div(problem.pixels, length)
    tasks = parts * ceil_div(problem.dense.sizes[1], block)
    items = work_items(schedule, problem.dense.numel * problem.patch if schedule.is_cpu else tasks)
    macros: Macros = {"ONE_TO_ONE": problem.inputs == problem.outputs == 1}
    words = (0, 0, 0, block, 0, length, parts)
    _launch("depthwise.cl", name, problem, weight, words, min(items, tasks), macros)


def _launch(
    file: str, name: str, problem: _Correlation, weight: View, own_words: Ints, items: int,
    macros: Macros,
) -> None:  # fmt: skip
    source, dense, extents, sweeps, groups, channels_last, bias = problem
    _check_limits(problem)
    device, spare = source.device, 3 - len(sweeps)
    steps, dilations, starts = zip(*[Sweep(1, 1, 0)] * spare, *sweeps, strict=True)
    words = [groups, problem.inputs, problem.outputs, prod(extents), problem.pixels]
    for sizes in (dense.sizes[2:], source.sizes[2:], extents):
        words += [1] * spare + list(sizes)
    words += [*steps, *dilations, *starts]
    for view in (source, dense):
        words += [view.offset, *view.strides[:2], *[0] * spare, *view.strides[2:]]
    words += [source.offset + span(source.sizes, source.strides), weight.offset]
    words += [bias.offset if bias else -1, *own_words]
    planar_cpu = device.schedule.is_cpu and not channels_last
    program = kernel(
        device,
        file,
        name,
        T=source.dtype,
        IS_BFLOAT16=source.dtype is BFLOAT16,
        AXES=max(len(sweeps), 2),
        CHANNELS_LAST=channels_last,
        LANE_STEP=steps[2] if planar_cpu and steps[2] <= 2 else 0,
        **tiling(device, source.dtype).macros,
        **macros,
    )
    buffers = (view.buffer for view in (source, dense, weight, bias or source))
    device.launch(program, items, b"".join(longs(*words)), *buffers)


def _check_limits(problem: _Correlation) -> None:
    axes = zip(problem.sweeps, problem.dense.sizes[2:], problem.extents, strict=True)
    reach = max(size * s.step + extent * abs(s.dilation) + abs(s.start) for s, size, extent in axes)
    if max(reach, *problem.source.sizes[2:]) > _LARGEST_COORDINATE:
        raise UnsupportedError("A convolution's padded axes must be shorter than 2^29.")
    if max(problem.pixels, problem.patch) > _LARGEST_COUNT:
        raise UnsupportedError(
            "A convolution must have fewer than 2^31 positions in its batch and weights in a filter."
        )
