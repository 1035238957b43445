"""Fourier transforms of any length along the last dimension, out of those that take one launch."""

from collections.abc import Iterator
from functools import lru_cache
from math import isqrt

from custom_backend.dtypes import real_dtype
from custom_backend.errors import UnsupportedError
from custom_backend.kernels.copy.copy import contiguous_copy, copy, fill_zero
from custom_backend.kernels.core.lines import with_last
from custom_backend.kernels.core.numbers import real_argument
from custom_backend.kernels.fft import tables
from custom_backend.kernels.fft.lines import (
    capacity_for,
    complex_dtype,
    radices,
    transform_short,
    untangle,
)
from custom_backend.kernels.pointwise.pointwise import Formula, apply
from custom_backend.view import Constant, Ints, View, scratch

_LONGEST = 1 << 30
_WHOLE_TWIDDLES = 1 << 16  # more are kept as the product of two small tables
_CHUNK_POINTS = 1 << 16  # of the lines that are padded or widened at once


def transform(out: View, source: View, is_forward: bool, scale: float = 1) -> None:
    """From complex to complex, which may be in place, or between a real signal and half its spectrum."""
    length = (source if is_forward else out).sizes[-1]
    if length > _LONGEST:
        raise UnsupportedError(f"A Fourier transform takes up to 2^30 points, not {length}.")
    if out.dtype is source.dtype:
        _complex(out, source, is_forward, scale)
    elif length % 2 == 0 and _is_short(out, length // 2):
        transform_short(out, source, is_forward, scale)
    else:
        for out_chunk, chunk in _batch_chunks(out, source):
            (_odd_real if length % 2 else _long_real)(out_chunk, chunk, is_forward, scale)


def _is_short(view: View, length: int) -> bool:
    return length <= capacity_for(view).longest and radices(length) is not None


def _span(view: View, start: int, count: int, step: int = 1) -> View:
    stride = view.strides[-1]
    return view.shaped(
        (*view.sizes[:-1], count), (*view.strides[:-1], stride * step), start * stride
    )


def _grid(view: View, rows: int) -> View:
    """Each line as a matrix, filled row by row."""
    columns, stride = view.sizes[-1] // rows, view.strides[-1]
    return view.shaped(
        (*view.sizes[:-1], rows, columns), (*view.strides[:-1], columns * stride, stride)
    )


def _columns(grid: View) -> View:
    return with_last(grid, len(grid.sizes) - 2)


def _lines_like(view: View, length: int) -> View:
    return scratch(view.device, (*view.sizes[:-1], length), complex_dtype(view.dtype))


def _batch_chunks(out: View, source: View) -> Iterator[tuple[View, ...]]:
    """Up to eight parts of the batch, which bounds the scratch memory."""
    batch = out.sizes[:-1]
    if not batch or out.numel <= 2 * _CHUNK_POINTS:
        yield out, source
        return
    dim = batch.index(max(batch))
    each = -(-batch[dim] // min(out.numel // _CHUNK_POINTS, 8))
    for first in range(0, batch[dim], each):
        count = min(each, batch[dim] - first)
        yield tuple(
            view.shaped(
                (*view.sizes[:dim], count, *view.sizes[dim + 1 :]),
                view.strides,
                first * view.strides[dim],
            )
            for view in (out, source)
        )


@lru_cache(maxsize=1024)
def _factors(length: int, longest: int) -> Ints:
    """Lengths that each fit, as even as may be. Multiples of 16 fill the vectors best."""
    if length <= longest:
        return (length,)
    divisors = [divisor for divisor in range(2, longest + 1) if length % divisor == 0]
    first = min(
        divisors,
        key=lambda divisor: (
            length // divisor > longest,
            (divisor + length // divisor) * (2 if divisor % 16 else 1),
        ),
    )
    return first, *_factors(length // first, longest)


def _multiply(out: View, *factors: View, scale: float = 1) -> None:
    dtype, real = out.dtype, real_dtype(out.dtype)
    product, size = (
        ("multiply(a, b)", "c") if len(factors) == 2 else ("multiply(a, multiply(b, c))", "d")
    )
    formula = Formula(f"{product} * {size}", (*(dtype for _ in factors), real), dtype, dtype)
    apply(formula, out, [*factors, Constant(real_argument(scale, real), real)])


def _twiddle(grid: View, is_forward: bool) -> None:
    """Multiply each cell by the root of the grid's order whose exponent is its row times its column."""
    rows, columns = grid.sizes[-2:]

    def table(count: int, step: int) -> View:
        sizes = rows, count, step, rows * columns
        return tables.table(grid.device, grid.dtype, tables.twiddles, *sizes, is_forward)

    if rows * columns <= _WHOLE_TWIDDLES:
        return _multiply(grid, grid, table(columns, 1))
    near = next(divisor for divisor in range(isqrt(columns), columns + 1) if columns % divisor == 0)
    far = columns // near
    cube, coarse, fine = _grid(grid, far), _grid(table(far, near), far), _grid(table(near, 1), 1)
    _multiply(cube, cube, coarse, fine)


def _complex(out: View, source: View, is_forward: bool, scale: float) -> None:
    length = out.sizes[-1]
    if _is_short(out, length):
        transform_short(out, source, is_forward, scale)
    elif radices(length) is None:
        for out_chunk, chunk in _batch_chunks(out, source):
            _bluestein(
                out_chunk, chunk, _lines_like(chunk, _padded_length(length)), is_forward, scale
            )
    elif source is out:
        for chunk, _ in _batch_chunks(out, out):
            _complex(chunk, contiguous_copy(chunk), is_forward, scale)
    else:  # the columns of a grid become rows, and then the new columns are transformed
        first = _factors(length, capacity_for(out).longest)[0]
        grid = _grid(out, length // first)
        transform_short(grid, _columns(_grid(source, first)), is_forward)
        _twiddle(grid, is_forward)
        columns = _columns(grid)
        _complex(columns, columns, is_forward, scale)


@lru_cache(maxsize=1024)
def _padded_length(length: int) -> int:
    least, odd_parts = 2 * length - 1, (1, 3, 5, 7, 9, 15)
    return min(odd << (-(-least // odd) - 1).bit_length() for odd in odd_parts)


def _bluestein(out: View, source: View, padded: View, is_forward: bool, scale: float) -> None:
    """Bluestein's method: any length, from a convolution with a chirp, of a length that suits."""
    device, dtype, length = out.device, out.dtype, out.sizes[-1]
    factors = _factors(padded.sizes[-1], capacity_for(out).longest)
    chirp = tables.table(device, dtype, tables.chirp, length, is_forward)
    _multiply(_span(padded, 0, length), source, chirp)
    fill_zero(_span(padded, length, padded.sizes[-1] - length))
    _convolve(
        padded, tables.table(device, dtype, tables.chirp_response, length, factors, is_forward)
    )
    _multiply(out, _span(padded, 0, length), chirp, scale=scale)


def _convolve(lines: View, response: View, level: int = 0) -> None:
    """In place, since the order of the frequencies does not matter between the two transforms."""
    if level == len(response.sizes) - 1:
        transform_short(lines, lines, is_forward=True)
        _multiply(lines, lines, response)
        return transform_short(lines, lines, is_forward=False)
    grid = _grid(lines, response.sizes[level])
    transform_short(_columns(grid), _columns(grid), is_forward=True)
    _twiddle(grid, is_forward=True)
    _convolve(grid, response, level + 1)
    _twiddle(grid, is_forward=False)
    transform_short(_columns(grid), _columns(grid), is_forward=False)


def _parts(lines: View, like: View) -> View:
    """Fresh complex lines, as real ones of twice the length."""
    strides = (*(2 * stride for stride in lines.strides[:-1]), 1)
    return lines.shaped((*lines.sizes[:-1], 2 * lines.sizes[-1]), strides).typed(like.dtype)


def _long_real(out: View, source: View, is_forward: bool, scale: float) -> None:
    """Neighbouring samples make a complex point, which halves the length."""
    length = (source if is_forward else out).sizes[-1] // 2
    pairs = _lines_like(out, length)
    if is_forward:
        copy(_parts(pairs, source), source)
        _complex(_span(out, 0, length), pairs, is_forward, scale)
        untangle(out, out, length, is_forward)
    else:
        untangle(pairs, source, length, is_forward)
        _complex(pairs, pairs, is_forward, scale)
        copy(out, _parts(pairs, out))


def _odd_real(out: View, source: View, is_forward: bool, scale: float) -> None:
    signal, half = (source, out) if is_forward else (out, source)
    length, kept, needs_padding = (
        signal.sizes[-1],
        half.sizes[-1],
        radices(signal.sizes[-1]) is None,
    )
    workspace = _lines_like(out, _padded_length(length) if needs_padding else length)
    whole, dtype = _span(workspace, 0, length), workspace.dtype
    first_imaginary_part = _span(_parts(whole, signal), 1, 1)
    if is_forward:
        copy(whole, signal)
    else:  # each missing frequency adds as much to the real part as its mirror image does
        fill_zero(whole)
        copy(_span(whole, 0, 1), _span(half, 0, 1))
        doubled = Formula("a + a", (dtype,), dtype, dtype)
        apply(doubled, _span(whole, 1, kept - 1), [_span(half, 1, kept - 1)])
        fill_zero(first_imaginary_part)
    if needs_padding:
        _bluestein(whole, whole, workspace, is_forward, scale)
    else:
        _complex(whole, whole, is_forward, scale)
    if is_forward:
        fill_zero(first_imaginary_part)
        copy(half, _span(whole, 0, kept))
    else:
        copy(signal, _span(_parts(whole, signal), 0, length, 2))
