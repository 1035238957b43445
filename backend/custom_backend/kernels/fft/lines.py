"""Launches fft.cl and untangle.cl. Lines lie along the last dimension of each view."""

from functools import lru_cache
from typing import NamedTuple

from custom_backend.dtypes import COMPLEX64, COMPLEX128, DType, real_dtype
from custom_backend.kernels.core.library import Macros, kernel, longs
from custom_backend.kernels.core.lines import items_for
from custom_backend.kernels.core.numbers import real_argument
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import Walk, ceil_div, dims_of
from custom_backend.kernels.fft import tables
from custom_backend.runtime.device import Device
from custom_backend.runtime.schedule import Schedule
from custom_backend.runtime.variables import Packed
from custom_backend.view import Ints, View

_MAX_RADIX = 61  # a pass costs its radix for each point
_MAX_PASSES, _MAX_LINES = 12, 64  # as in fft.cl
_CACHED_BYTES = 1 << 18  # for each of a core's two copies of a bundle
_SPACING, _PARAMS = block("fft/fft.cl", "Spacing"), block("fft/fft.cl", "FftParams")


class Capacity(NamedTuple):
    lanes: int
    longest: int  # complex points of a line


def capacity_for(view: View) -> Capacity:
    return _capacity(view.device, view.device.schedule, view.dtype.needs_float64)


@lru_cache(maxsize=64)
def _capacity(device: Device, schedule: Schedule, is_double: bool) -> Capacity:
    point_bytes = 16 if is_double else 8
    if schedule.is_cpu and device.info.is_native_cpu:
        lanes = max(device.info.native_floats * 8 // point_bytes, 2)
        return Capacity(lanes, _CACHED_BYTES // (lanes * point_bytes))
    # Two copies take at most half of the local memory, so that two groups share a processor.
    fitting = min(device.info.handle.local_mem_size, 1 << 16) // (4 * point_bytes)
    return Capacity(1, 1 << fitting.bit_length() - 1)


@lru_cache(maxsize=1024)
def radices(length: int) -> Ints | None:
    """The passes for a transform. None if its length has a large prime factor."""
    found = []
    for radix in (8, 4, *range(2, _MAX_RADIX + 1)):
        while length % radix == 0:
            found.append(radix)
            length //= radix
    return tuple(found[::-1]) if length == 1 else None


def complex_dtype(dtype: DType) -> DType:
    return COMPLEX128 if dtype.needs_float64 else COMPLEX64


def _walk(out: View, source: View, lanes: int) -> tuple[Walk, Macros]:
    dims = dims_of(out.sizes[:-1], out.strides[:-1], source.strides[:-1])
    walk = Walk(out.device, sorted(dims, key=lambda dim: -min(dim.strides)), 2, rank=4)
    real = real_dtype(out.dtype)
    return walk, {**walk.macros, "STEPS": 0, "T": real, "LANES": lanes, "VECTORS": 1}


def _spacing(view: View) -> Packed:
    """Two real elements make a point."""
    width, stride = 1 + (view.dtype.kind == "complex"), view.strides[-1]
    return _SPACING.pack(width=width, step=2 * stride, to_imaginary=stride if width == 1 else 1)


def transform_short(out: View, source: View, is_forward: bool, scale: float = 1) -> None:
    """Lines that fit in `capacity_for`, in one launch. A real side has an even length."""
    device, limits, is_real = out.device, capacity_for(out), out.dtype is not source.dtype
    order = (source if is_forward else out).sizes[-1]
    length, (walk, macros) = order >> is_real, _walk(out, source, limits.lanes)
    passes, capacity = radices(length) or (), limits.longest + _MAX_LINES
    if device.schedule.is_cpu:
        bundle = 1
        items = items_for(
            device.schedule, ceil_div(walk.count, limits.lanes), 4 * length * limits.lanes
        )
    else:
        bundle = min(limits.longest // length, _MAX_LINES, walk.count)
        items = ceil_div(walk.count, bundle) * device.schedule.group
    roots = tables.table(device, complex_dtype(out.dtype), tables.roots, order, order, is_forward)
    device.launch(
        kernel(device, "fft/fft.cl", "fourier_lines", CAPACITY=capacity, **macros),
        items,
        walk.at(out.offset, source.offset),
        _PARAMS.pack(
            out=_spacing(out),
            source=_spacing(source),
            length=length,
            bundle=bundle,
            is_forward=is_forward,
            is_real=is_real,
            passes=len(passes),
            radices=passes + (0,) * (_MAX_PASSES - len(passes)),
        ),
        out.buffer,
        source.buffer,
        roots.buffer,
        real_argument(scale, out.dtype),
    )


def untangle(out: View, source: View, length: int, is_forward: bool) -> None:
    """Between the transform of `length` pairs, and the `length` + 1 frequencies of their signal."""
    device, (walk, macros), pairs = out.device, _walk(out, source, 1), length // 2 + 1
    device.launch(
        kernel(device, "fft/untangle.cl", "untangle_lines", **macros),
        items_for(device.schedule, walk.count * pairs, 4),
        walk.at(out.offset, source.offset),
        out.buffer,
        source.buffer,
        tables.table(device, out.dtype, tables.roots, pairs, 2 * length, is_forward).buffer,
        *longs(out.strides[-1], source.strides[-1], length, is_forward),
    )
