"""A complex matmul as a real one, which the cpu schedule vectorises.

Both take the same multiplications. The smaller operand is rewritten, and the larger is read as the
real numbers that it is made of.
"""

from collections.abc import Callable

from custom_backend.dtypes import COMPLEX64, COMPLEX128, INT64, real_dtype
from custom_backend.kernels.copy.copy import contiguous_copy
from custom_backend.kernels.matmul.layouts import (
    ALL,
    BY_COLUMN,
    BY_ROW,
    submatrix,
    transposed,
    unit_stride,
)
from custom_backend.kernels.pointwise.pointwise import Formula, Position, apply
from custom_backend.runtime.variables import real_view_offset
from custom_backend.view import Constant, View, scratch

_MIN_WORK = 2048  # multiplications in each matmul of the batch
_MIN_COLUMNS = 32  # fill a micro-kernel's tile
_LOPSIDED = 4  # times as many rows as columns, from which the larger operand is never copied

RealMatmul = Callable[..., None]  # as `matmul`


def suits(out: View, a: View) -> bool:
    is_large = a.sizes[2] * out.sizes[1] * out.sizes[2] >= _MIN_WORK
    return out.dtype in (COMPLEX64, COMPLEX128) and out.device.schedule.is_cpu and is_large


def through_reals(
    multiply: RealMatmul, out: View, a: View, b: View, bias: View | None, alpha: bytes, beta: bytes
) -> None:
    _, m, n = out.sizes
    is_lopsided = max(m, n) >= _LOPSIDED * min(m, n)
    if m < n if is_lopsided else unit_stride(out) == BY_ROW:
        out, a, b, bias = transposed(out), transposed(b), transposed(a), bias and transposed(bias)
    if is_lopsided and unit_stride(a) == BY_ROW:
        result = transposed(_by_real_and_imaginary(multiply, transposed(b), transposed(a)))
        return _epilogue(out, result, bias, alpha, beta)
    a = a if _has_rows(a) else _copied(a)
    (_, m, n), k = out.sizes, a.sizes[2]
    # So that the rewritten columns take half the memory of `a` or of `out`.
    width = max(m * max(k, n) // (4 * k) // _MIN_COLUMNS, 1) * _MIN_COLUMNS
    for first in range(0, n, width):
        columns = slice(first, first + width)
        target, addend = submatrix(out, ALL, columns), bias and submatrix(bias, ALL, columns)
        _multiply_piece(multiply, target, a, submatrix(b, ALL, columns), addend, alpha, beta)


def _multiply_piece(
    multiply: RealMatmul, out: View, a: View, b: View, bias: View | None, alpha: bytes, beta: bytes
) -> None:
    operands, half = (_reals(a), _with_multiples_of_i(b)), len(alpha) // 2
    if _has_rows(out) and _has_rows(bias or out) and not any(alpha[half:] + beta[half:]):
        return multiply(_reals(out), *operands, bias and _reals(bias), alpha[:half], beta[:half])
    result = scratch(out.device, out.sizes, out.dtype)
    multiply(_reals(result), *operands)
    _epilogue(out, result, bias, alpha, beta)


def _has_rows(view: View) -> bool:
    return view.sizes[2] == 1 or view.strides[2] == 1


def _reals(view: View) -> View:
    """Contiguous rows, as real ones of twice the length."""
    (batch, rows, columns), (batch_stride, row, _) = view.sizes, view.strides
    halves = view._replace(offset=real_view_offset(view.offset), dtype=real_dtype(view.dtype))
    return halves.shaped((batch, rows, 2 * columns), (2 * batch_stride, 2 * row, 1))


def _distinct(view: View) -> View:
    """Once, if the whole batch is one matrix."""
    return view if view.strides[0] else view.shaped((1, *view.sizes[1:]), view.strides)


def _copied(view: View) -> View:
    return contiguous_copy(_distinct(view)).expanded(view.sizes)


def _two_rows_of_each(view: View, formula: Formula) -> View:
    """The formula's `b` says which of the two it makes."""
    (count, rows, columns), (batch_stride, row, column) = _distinct(view).sizes, view.strides
    pairs = scratch(view.device, (count, rows, 2, columns), formula.result)
    source = view.shaped((count, rows, 1, columns), (batch_stride, row, 0, column))
    apply(formula, pairs, [source, Position(0, (0, 0, 1, 0))])
    doubled = pairs.shaped((count, 2 * rows, columns), (pairs.strides[0], columns, 1))
    return doubled.expanded((view.sizes[0], 2 * rows, columns))


def _with_multiples_of_i(b: View) -> View:
    """The real matrix in which i times each row follows that row. It lies as `b` does."""
    types = (b.dtype, INT64), b.dtype, b.dtype
    if unit_stride(b) == BY_COLUMN:
        return _reals(_two_rows_of_each(b, Formula("b ? (Value)(-a.y, a.x) : a", *types)))
    columns = _two_rows_of_each(transposed(b), Formula("b ? a.yx : (Value)(a.x, -a.y)", *types))
    return transposed(_reals(columns))


def _by_real_and_imaginary(multiply: RealMatmul, a: View, b: View) -> View:
    """The real and the imaginary part of each row of `a` multiply `b`, whose rows are contiguous."""
    (batch, m, _), n, dtype = a.sizes, b.sizes[2], a.dtype
    parts = _two_rows_of_each(a, Formula("b ? a.y : a.x", (dtype, INT64), dtype, real_dtype(dtype)))
    both = scratch(a.device, (batch, 2 * m, n), dtype)
    multiply(_reals(both), parts, _reals(b))
    first, second = (both.shaped((batch, m, n), (2 * m * n, 2 * n, 1), shift) for shift in (0, n))
    joined = Formula("(Value)(a.x - b.y, a.y + b.x)", (dtype, dtype), dtype, dtype)
    apply(joined, first, [first, second])
    return first


def _epilogue(out: View, result: View, bias: View | None, alpha: bytes, beta: bytes) -> None:
    """As with_bias in epilogue.cl."""
    dtype, expression = out.dtype, "equal(b, (Value)(1, 0)) ? a : multiply(a, b)"
    inputs: list[View | Constant] = [result, Constant(alpha, dtype)]
    if bias:
        expression, inputs = (
            f"add_scaled({expression}, c, d)",
            [*inputs, bias, Constant(beta, dtype)],
        )
    apply(Formula(expression, (dtype,) * len(inputs), dtype, dtype), out, inputs)
