"""Tensors whose elements follow from their positions: ranges, and the identity matrix."""

import math

import numpy
import torch
from torch import Tensor

from custom_backend import dtypes
from custom_backend.dtypes import COMPLEX64, FLOAT32, INT64, DType
from custom_backend.kernels.copy.copy import fill_positions
from custom_backend.kernels.pointwise.pointwise import Formula, Position, apply
from custom_backend.view import Constant, View, contiguous_strides
from torch_custom._compat import installed_cpu
from torch_custom._device.memory import DTYPES, TORCH_DTYPES, view_of
from torch_custom._dispatch.outputs import output
from torch_custom._dispatch.placement import writable
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core import checks
from torch_custom.ops.core.dtypes import COMPLEX, require_dtype
from torch_custom.ops.core.scalars import Number, element_bytes

_REAL_DTYPES = [dtype for dtype in DTYPES if not dtype.is_complex]
# From whichever end is nearer, so that both are exact. e is the number of steps.
_SPACED = "d < e / 2 || e == 1 ? {fma}(c, (Value){forth}, a) : {fma}(-c, (Value){back}, b)"

# The start, the end and the step are pairs, which travel as complex numbers.
_IN_PAIRS = Formula(
    "g * stepped(d < e ? (Pair){a.x, a.y} : (Pair){b.x, b.y}, (Pair){c.x, c.y}, d < e ? d : d - f)",
    (*(COMPLEX64,) * 3, *(INT64,) * 3, FLOAT32),
    FLOAT32,
    FLOAT32,
    "core/float_pairs.cl",
)


def _target(out: Tensor, count: int) -> View:
    if out.dtype == torch.bool:
        raise checks.unsupported("a range", out.dtype)
    if out.numel() != count:
        output(out, (count,), out.dtype, out.device)
    writable(out)
    return view_of(out)


def _widest_float(target: View) -> DType:
    return dtypes.FLOAT64 if target.device.info.has_float64 else FLOAT32


def _widest(target: View) -> DType:
    """Of the target's kind, if that is complex."""
    if target.dtype.kind != "complex":
        return _widest_float(target)
    return dtypes.COMPLEX128 if target.device.info.has_float64 else COMPLEX64


def _constants(dtype: DType, *numbers: Number) -> list[Constant]:
    return [Constant(element_bytes(number, TORCH_DTYPES[dtype]), dtype) for number in numbers]


def _as_real(count: str, dtype: DType) -> str:
    """An expression for a count under 2^52. Few processors have a vector instruction for the cast."""
    if dtype.needs_float64:
        return f"(as_double(0x4330000000000000L | ({count})) - 0x1p52)"
    return f"(float)({count})"


def _counting(target: View) -> Position:
    return Position(0, contiguous_strides(target.sizes))


def _goes_in_pairs(target: View) -> bool:
    return target.dtype.widened is FLOAT32 and not target.device.has_fast_float64


def _fill_in_pairs(target: View, start: float, end: float, step: float, from_start: int) -> None:
    """The elements after the first `from_start` are counted back from `end`."""
    unit = 4.0 if max(map(abs, (start, end, step))) > 2**120 else 1.0  # or the span could overflow
    numbers = numpy.array([start, end, step]) / unit
    with numpy.errstate(over="ignore", invalid="ignore"):
        highs = numbers.astype(numpy.float32)
        lows = numpy.where(numpy.isfinite(highs), numbers - highs, 0)
    inputs: list[View | Position | Constant] = [
        *_constants(COMPLEX64, *map(complex, highs, lows)),
        _counting(target),
        *_constants(INT64, from_start, target.numel - 1),
        *_constants(FLOAT32, unit),
    ]
    apply(_IN_PAIRS, target, inputs)


def _as_int(number: float) -> int:
    """Unlike `int`, it leaves a traced size as it is."""
    return number if isinstance(number, int) and not isinstance(number, bool) else int(number)


def _check_steps(start: Number, end: Number, step: Number) -> None:
    if not (step.real > 0 or step.real < 0):
        raise RuntimeError("step must be nonzero")
    if not all(isinstance(limit, int) or math.isfinite(limit.real) for limit in (start, end)):
        raise RuntimeError(f"unsupported range: {start} -> {end}")
    if (end.real - start.real) * step.real < 0:
        raise RuntimeError("upper bound and lower bound inconsistent with step sign")


def _fill_steps(out: Tensor, count: float, start: Number, step: Number) -> Tensor:
    if not 0 <= count < 2**63:
        raise RuntimeError("invalid size, possible overflow?")
    target = _target(out, _as_int(count))
    if isinstance(start, int) and isinstance(step, int) and target.dtype is INT64:
        steps = tuple(step * stride for stride in contiguous_strides(target.sizes))
        if -(2**63) <= start < 2**63 and all(-(2**63) <= each < 2**63 for each in steps):
            fill_positions(target, Position(start, steps))
            return out
    if _goes_in_pairs(target):
        last = start.real + step.real * (count - 1)
        _fill_in_pairs(target, start.real, last, step.real, target.numel)
        return out
    dtype = INT64 if target.dtype.is_integer else _widest(target)
    formula = Formula("add(a, multiply(b, c))", (dtype,) * 3, dtype, dtype)
    if dtype.kind == "float":
        formula = Formula(f"a + b * {_as_real('c', dtype)}", (dtype, dtype, INT64), dtype, dtype)
    apply(formula, target, [*_constants(dtype, start, step), _counting(target)])
    return out


def _count(start: float, end: float, step: float) -> float:
    _check_steps(start, end, step)
    if isinstance(start, int) and isinstance(end, int) and isinstance(step, int):
        return -((start - end) // step)
    count = (end - start) / step
    return math.ceil(count) if math.isfinite(count) else count


def _complex_count(start: Number, end: Number, step: Number) -> float:
    parts = (start.real, end.real, step.real), (start.imag, end.imag, step.imag)
    moving = [part for part in parts if part[2] or part[0] != part[1]] or parts
    count, *others = {_count(*part) for part in moving}
    if others:
        raise RuntimeError("The real and imaginary parts of a range need equally many steps.")
    return count


@kernel("arange.start_out", sizes=["start", "end"])
def arange(start: Number, end: Number, step: Number = 1, *, out: Tensor) -> Tensor:
    if out.dtype in COMPLEX and installed_cpu.accepts("complex ranges"):
        return _fill_steps(out, _complex_count(start, end, step), start, step)
    _check_steps(start, end, step)
    require_dtype("a range", out.dtype, _REAL_DTYPES)
    if out.dtype == torch.int64 and installed_cpu.counts_int64_ranges_in_integers():
        start, end, step = (_as_int(limit.real) for limit in (start, end, step))
        if step == 0:
            raise ValueError("step must be nonzero")
    return _fill_steps(out, _count(start.real, end.real, step.real), start, step)


@kernel("range.out")
def range_(start: Number, end: Number, step: Number = 1, *, out: Tensor) -> Tensor:
    _check_steps(start, end, step)
    require_dtype("a range", out.dtype, _REAL_DTYPES)
    return _fill_steps(out, (end.real - start.real) / step.real + 1, start, step)


def _fill_spaced(out: Tensor, start: Number, end: Number, steps: int, base: float | None) -> Tensor:
    if steps < 0:
        raise RuntimeError("number of steps must be non-negative")
    if not out.is_complex() and (start.imag or end.imag):
        raise RuntimeError(f"The ends {start} and {end} cannot be converted to {out.dtype}.")
    target = _target(out, steps)
    dtype, part = _widest(target), _widest_float(target)
    if steps > 1:  # the CPU first converts the ends
        start, end = (
            torch.full((), limit, dtype=out.dtype, device="cpu").item() for limit in (start, end)
        )
    # The CPU rounds a real logspace's product, which decides on which side of an integer a power falls.
    fma = "fma" if base is None or out.is_complex() else "unfused"
    expression = _SPACED.format(
        fma=fma, forth=_as_real("d", part), back=_as_real("e - 1 - d", part)
    )
    header = ""
    step = (end - start) / (steps - 1) if steps > 1 else 0
    if base is None and _goes_in_pairs(target):
        _fill_in_pairs(target, start.real, end.real, step.real, max(steps // 2, 1))
        return out
    if base is not None:
        if out.is_complex() and step:  # as the CPU divides; the power magnifies its rounding error
            step = (end - start) * (1 / (steps - 1))
        power, header = (
            ("power", "pointwise/complex.cl")
            if out.is_complex()
            else ("pow", "pointwise/elementary.cl")
        )
        if not (out.is_complex() or out.is_floating_point()):
            power = "power_to_truncate"
        expression = f"{power}(f, {expression})"
    inputs = [
        *_constants(dtype, start, end, step),
        _counting(target),
        *_constants(INT64, steps),
        *_constants(dtype, base or 0),
    ]
    types = (dtype, dtype, dtype, INT64, INT64, dtype)
    apply(Formula(expression, types, dtype, dtype, header), target, inputs)  # type: ignore[arg-type]
    return out


@kernel("linspace.out")
def linspace(start: Number, end: Number, steps: int, *, out: Tensor) -> Tensor:
    return _fill_spaced(out, start, end, steps, None)


@kernel("logspace.out")
def logspace(start: Number, end: Number, steps: int, base: float = 10.0, *, out: Tensor) -> Tensor:
    return _fill_spaced(out, start, end, steps, base)


@kernel("eye.out", "eye.m_out")
def eye(n: int, m: int | None = None, *, out: Tensor) -> Tensor:
    shape = (n, n if m is None else m)
    for name, size in zip("nm", shape, strict=True):
        if size < 0:
            raise RuntimeError(f"{name} must be greater or equal to 0, got {size}")
    out.resize_(shape).zero_().diagonal().fill_(1)
    return out
