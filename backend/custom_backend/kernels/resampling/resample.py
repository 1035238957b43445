"""Launches resample.cl: averages, interpolation and their gradients, an axis at a time.

Every output gathers its own inputs, also in a gradient, so results do not vary between runs.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from custom_backend.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT8, DType
from custom_backend.kernels.copy.copy import apart_from, copy, fill_zero
from custom_backend.kernels.core import constants
from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import GRAIN, in_memory_order
from custom_backend.kernels.resampling import taps
from custom_backend.runtime.buffer import Argument
from custom_backend.runtime.device import Device
from custom_backend.view import Ints, View, scratch, scratch_in_order, scratch_like

LARGEST_KEPT_TABLE = 1 << 15  # entries
_FEW_READS = 1024  # they take about as long as a launch
_MANY_LINES = 32
_TRANSPOSED_A_READ = 6  # elements that are transposed in the time of one scalar tap
_MOST_TRANSPOSED = 1 << 24  # elements, which bounds the scratch memory
_ALONG = block("resampling/resample.cl", "Along")


class Axis(NamedTuple):
    """Along `dim`, outputs follow `rule(*arguments)`, or its transpose for a gradient."""

    dim: int
    rule: Callable[..., taps.Taps]
    arguments: tuple[object, ...]
    backward: bool = False


class _Table(NamedTuple):
    positions: View  # sources, begin, end
    factors: View  # weights, divisors
    taps: int
    reads: int  # by all outputs together, which may share taps
    weights_divide: bool


def coordinate(view: View, dim: int) -> View:
    """A walk's operand whose offset is the position along `dim`. It has no memory."""
    strides = [int(each == dim) for each in range(len(view.sizes))]
    return view._replace(offset=0, strides=tuple(strides))


def without_axes(source: View, sizes: Ints, dims: Sequence[int]) -> View:
    """`source` with the shape `sizes`, standing still along `dims`."""
    return source.shaped(sizes, [0 if d in dims else s for d, s in enumerate(source.strides)])


def uploaded(device: Device, values: taps.Array, dtype: DType) -> View:
    """In scratch memory."""
    values = np.ascontiguousarray(values, dtype=dtype.name)
    view = scratch(device, values.shape, dtype)
    device.upload(view.buffer, 0, values.data.cast("B"))
    return view


def resample(out: View, source: View, axes: Sequence[Axis]) -> None:
    """Apply each axis in turn. Bytes take fixed-point taps; other integers are only added up."""
    if not out.numel:
        return
    if not source.numel:
        fill_zero(out)
        return
    source = apart_from(out, source)
    if not axes:
        copy(out, source)
    if _resample_pair(out, source, axes):
        return
    for axis in axes:
        target = out
        if axis is not axes[-1]:
            sizes = (*source.sizes[: axis.dim], out.sizes[axis.dim], *source.sizes[axis.dim + 1 :])
            target = scratch_like(out, sizes, out.dtype.widened)
        _resample_axis(target, source, axis)
        source = target


def pick(out: View, source: View, axes: Sequence[Axis]) -> None:
    """Copy along one to three axes that have one tap for each output."""
    if not out.numel:
        return
    out, source = out.bits(), apart_from(out, source).bits()
    spare = 3 - len(axes)
    strides = [0] * spare + [source.strides[axis.dim] for axis in axes]
    places = [coordinate(out, dim) for dim in [-1] * spare + [axis.dim for axis in axes]]
    tables = [_table(out.device, axis, out.sizes[axis.dim], FLOAT32) for axis in axes]
    walk = in_memory_order(out, without_axes(source, out.sizes, [a.dim for a in axes]), *places)
    out.device.launch(
        kernel(out.device, "resampling/resample.cl", "pick", T=out.dtype, **walk.macros),
        walk.items,
        walk.at(out.offset, source.offset, 0, 0, 0),
        out.buffer,
        source.buffer,
        *(table.positions.buffer for table in tables[:1] * spare + tables),
        *longs(*strides),
    )


def _resample_pair(out: View, source: View, axes: Sequence[Axis]) -> bool:
    """Two axes in one launch, if saving the pass between them outweighs the work that is done twice."""
    if len(axes) != 2 or out.dtype.kind != "float":
        return False
    device, weight = out.device, out.dtype.widened
    rows = without_axes(source, out.sizes, [axis.dim for axis in axes])
    walk = in_memory_order(out, rows, *(coordinate(out, axis.dim) for axis in axes))
    has_lanes = (
        device.schedule.is_cpu
        and out.dtype is source.dtype is FLOAT32
        and walk.inner.strides == (1, 1, 0, 0)
        and not walk.inner.size % 16  # chunks are multiples of 64, so no run splits a vector
    )
    tables = [
        constants.cached(_small_table, device, axis._replace(dim=0), out.sizes[axis.dim], weight)
        for axis in axes
    ]
    inner, outer = tables
    if not (inner and outer) or inner.weights_divide != outer.weights_divide:
        return False
    reads = out.numel * inner.reads * outer.reads // prod(out.sizes[axis.dim] for axis in axes)
    if reads > _FEW_READS and not (has_lanes and reads <= max(source.numel, 2 * out.numel)):
        return False
    arguments: list[Argument] = [
        walk.at(out.offset, source.offset, 0, 0),
        out.buffer,
        source.buffer,
    ]
    for axis, table in zip(axes, (inner, outer), strict=True):
        along = _ALONG.pack(
            taps=table.taps, length=out.sizes[axis.dim], stride=source.strides[axis.dim]
        )
        arguments += [table.positions.buffer, table.factors.buffer, along]
    program = kernel(
        device,
        "resampling/resample.cl",
        "resample_pair",
        T=weight,
        INPUT=source.dtype,
        OUT=out.dtype,
        HAS_LANES=has_lanes,
        WEIGHTS_DIVIDE=inner.weights_divide,
        **walk.macros,
    )
    device.launch(program, walk.items, *arguments)
    return True


def _gains_from_transposing(out: View, source: View, dim: int, reads: int) -> bool:
    """Along the contiguous dimension each output has taps of its own, so no vector could share them."""
    return (
        out.device.schedule.is_cpu
        and out.dtype.widened is FLOAT32
        and out.strides[dim] == 1 < out.sizes[dim]
        and out.numel >= _MANY_LINES * out.sizes[dim]
        and _TRANSPOSED_A_READ * reads >= source.sizes[dim]
        and GRAIN <= max(out.numel, source.numel) <= _MOST_TRANSPOSED
    )


def _resample_axis(out: View, source: View, axis: Axis) -> None:
    device, length = out.device, out.sizes[axis.dim]
    fixed_point = axis.rule is taps.fixed_point
    assert not fixed_point or out.dtype is UINT8
    weight = INT32 if fixed_point else FLOAT64 if out.dtype.needs_float64 else FLOAT32
    table = _table(device, axis, length, weight)
    if _gains_from_transposing(out, source, axis.dim, table.reads):
        order = sorted(range(len(out.sizes)), key=lambda d: (d != axis.dim, -out.strides[d]))
        columns, result = (scratch_in_order(view, order) for view in (source, out))
        copy(columns, source)
        _launch_resample(result, columns, axis.dim, table, fixed_point)
        copy(out, result)
    else:
        _launch_resample(out, source, axis.dim, table, fixed_point)


def _launch_resample(out: View, source: View, dim: int, table: _Table, fixed_point: bool) -> None:
    device = out.device
    rows = without_axes(source, out.sizes, [dim])
    walk = in_memory_order(out, rows, coordinate(out, dim))
    program = kernel(
        device,
        "resampling/resample.cl",
        "resample",
        T=INT32 if fixed_point else out.dtype.widened,
        INPUT=source.dtype,
        OUT=out.dtype,
        WEIGHT=table.factors.dtype,
        FIXED_POINT=fixed_point,
        WEIGHTS_DIVIDE=table.weights_divide,
        **walk.macros,
    )
    device.launch(
        program,
        walk.items,
        walk.at(out.offset, source.offset, 0),
        out.buffer,
        source.buffer,
        table.positions.buffer,
        table.factors.buffer,
        *longs(table.taps, out.sizes[dim], source.strides[dim]),
    )


def _table(device: Device, axis: Axis, length: int, weight: DType) -> _Table:
    axis = axis._replace(dim=0)
    kept = constants.cached(_small_table, device, axis, length, weight)
    return kept or _upload(device, _taps_of(axis, length), weight, uploaded)


def _small_table(device: Device, axis: Axis, length: int, weight: DType) -> _Table | None:
    """None for one that is too large to keep."""
    if length > LARGEST_KEPT_TABLE:
        return None
    found = _taps_of(axis, length)
    if len(found.sources) > LARGEST_KEPT_TABLE:
        return None
    return _upload(device, found, weight, constants.upload)


def _taps_of(axis: Axis, length: int) -> taps.Taps:
    found = axis.rule(*axis.arguments)
    return taps.transposed(found, length) if axis.backward else found


def _upload(device: Device, found: taps.Taps, weight: DType, upload: Callable[..., View]) -> _Table:
    return _Table(
        upload(device, np.concatenate([found.sources, found.begin, found.end]), INT64),
        upload(device, np.concatenate([found.weights, found.divisors]), weight),
        len(found.sources),
        int((found.end - found.begin).sum()),
        found.weights_divide,
    )
