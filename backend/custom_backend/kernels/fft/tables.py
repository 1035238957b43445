"""The constants of Fourier transforms. They depend on lengths alone."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy

from custom_backend.dtypes import DType
from custom_backend.kernels.core import constants
from custom_backend.runtime.device import Device
from custom_backend.view import Ints, View


def table(device: Device, dtype: DType, make: Callable[..., Any], *arguments: Any) -> View:
    """`make(real, *arguments)`, where `real` is a NumPy type that is wider than the parts of `dtype`."""
    return constants.cached(_upload, device, dtype, make, *arguments)


def _upload(device: Device, dtype: DType, make: Callable[..., Any], *arguments: Any) -> View:
    wide = make(numpy.longdouble if dtype.needs_float64 else numpy.float64, *arguments)
    return constants.upload(device, wide, dtype)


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
