"""The constants of Fourier transforms. They depend on lengths alone, and the recent ones are kept."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from math import prod
from typing import Any

import numpy

from custom_backend.dtypes import DType
from custom_backend.runtime import devices
from custom_backend.runtime.device import Device
from custom_backend.view import Ints, View, contiguous_strides

_KEPT_BYTES, _MAX_KEPT = 64 << 20, 1024
_lock = threading.Lock()
_tables: OrderedDict[tuple[object, ...], View] = OrderedDict()
devices.keep_in_forked_child(_tables)


def table(device: Device, dtype: DType, make: Callable[..., Any], *arguments: Any) -> View:
    """`make(real, *arguments)`, where `real` is a NumPy type that is wider than the parts of `dtype`."""
    key = (device, dtype, make, *arguments)
    with _lock:
        if key in _tables:
            _tables.move_to_end(key)
            return _tables[key]
    wide = make(numpy.longdouble if dtype.needs_float64 else numpy.float64, *arguments)
    values = wide.astype(dtype.name, order="C")
    buffer = device.table(values.reshape(-1).view(numpy.uint8).data)
    made = View(buffer, 0, values.shape, contiguous_strides(values.shape), dtype)
    with _lock:
        _tables[key] = made
        while len(_tables) > 1 and (
            len(_tables) > _MAX_KEPT
            or sum(view.buffer.nbytes for view in _tables.values()) > _KEPT_BYTES
        ):
            _tables.popitem(last=False)
    return made


def _powers(real: Any, exponents: Any, order: int, is_forward: bool) -> Any:
    """Of the first root of unity. Whole quarter turns are taken out first, so symmetries hold exactly."""
    quarters, rest = numpy.divmod(4 * (exponents % order), order)
    right_angle = 2 * numpy.arctan(real(1))
    cosines, sines = (numpy.sin(right_angle * angle / order) for angle in (order - rest, rest))
    found = (cosines + 1j * sines) * numpy.array([1, 1j, -1, -1j])[quarters]
    return found.conj() if is_forward else found


def roots(real: Any, count: int, order: int, is_forward: bool) -> Any:
    return _powers(real, numpy.arange(count), order, is_forward)


def twiddles(real: Any, rows: int, columns: int, step: int, order: int, is_forward: bool) -> Any:
    exponents = numpy.outer(numpy.arange(rows), step * numpy.arange(columns))
    return _powers(real, exponents, order, is_forward)


def chirp(real: Any, length: int, is_forward: bool) -> Any:
    return _powers(real, numpy.arange(length) ** 2, 2 * length, is_forward)


def chirp_response(real: Any, length: int, factors: Ints, is_forward: bool) -> Any:
    """The spectrum of Bluestein's filter, in the order that transforms along `factors` leave one."""
    taps, padded = chirp(real, length, is_forward).conj(), prod(factors)
    gap = numpy.zeros(padded - 2 * length + 1, taps.dtype)
    spectrum = numpy.fft.fft(numpy.concatenate([taps, gap, taps[:0:-1]]), norm="forward")
    return spectrum.reshape(factors[::-1]).T
