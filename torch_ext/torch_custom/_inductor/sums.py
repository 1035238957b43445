"""Lowerings of the reductions of floats, with the range that the eager kernels have.

A sum is written in float64. Its kernel adds in float32 first, and goes through the terms again only if
that sum has left the range: see `Accumulator.float32_acc`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import ops

from custom_backend.kernels.core.numbers import wider_dtype
from custom_backend.kernels.pointwise.pointwise import Formula
from custom_backend.kernels.reductions.reduce import squared
from custom_backend.runtime import devices
from torch_custom._device.memory import DTYPES, TORCH_DTYPES
from torch_custom._inductor import lowerings
from torch_custom._inductor.accumulators import TERM
from torch_custom._inductor.formulas import Call

_Dims = Sequence[int] | int | None
_MIN_EPSILON = 2.0**-60  # beside a larger one, squares that underflow do not matter


def _wide(x: Any) -> torch.dtype:
    return TORCH_DTYPES[wider_dtype(devices.get(x.get_device().index), DTYPES[x.get_dtype()])]


def _wide_sum(expression: str, operands: Sequence[Any], dims: _Dims, keepdim: bool) -> Any:
    wide = DTYPES[_wide(operands[0])]
    call = Call(TERM, Formula(expression, (wide,) * len(operands), wide, wide), list(operands))
    return lowering.sum_(lowerings.pointwise(call, operands[0].get_device()), dims, keepdim)


def _count(x: Any, dims: _Dims) -> sympy.Expr:
    sizes = [x.get_size()[dim] for dim in lowering._validate_reduction_axis(x, dims)]
    return sympy.sympify(sympy.prod(sizes))


def _project(function: Callable[..., Any], dtype: torch.dtype, *accs: Any) -> Any:
    """Stored at once, so that no later loop computes in float64."""
    loaders = [total.make_loader() for total in accs]
    result = ir.Pointwise.create(
        device=accs[0].get_device(),
        dtype=dtype,
        inner_fn=lambda index: ops.to_dtype(function(*(load(index) for load in loaders)), dtype),
        ranges=accs[0].get_size(),
    )
    if isinstance(accs[0].data.data, ir.Buffer):  # a sum of a few terms is pointwise itself
        result.realize()
    return result


def sum(x: Any, dim: _Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    x = lowering.to_dtype(x, dtype or x.get_dtype())
    return _project(lambda total: total, x.get_dtype(), _wide_sum("a", [x], dim, keepdim))


def mean(x: Any, dim: _Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    dtype = dtype or x.get_dtype()
    x = lowering.to_dtype(x, torch.promote_types(dtype, torch.float32))
    count, wide = _count(x, dim), _wide(x)
    return _project(
        lambda total: total / ops.index_expr(count, wide), dtype, _wide_sum("a", [x], dim, keepdim)
    )


def prod(x: Any, dim: _Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    """A product can pass through the subnormals and leave no trace, so it is wide from the start."""
    x = lowering.to_dtype(x, dtype or x.get_dtype())
    product = lowering.prod(lowering.to_dtype(x, _wide(x)), dim, keepdim)
    return _project(lambda total: total, x.get_dtype(), product)


def moments(
    x: Any, dims: Sequence[int], is_centred: bool, correction: float | None, eps: float
) -> tuple[Any, ...]:
    """See `ops/fusion/moments.py`. The distances from a first mean give that mean's rounding error too."""
    dtype, wide, count = x.get_dtype(), _wide(x), _count(x, dims)
    distance = "a - b" if is_centred else "a"
    square = squared(distance) if eps < _MIN_EPSILON else f"({distance}) * ({distance})"

    def number(value: Any) -> Any:
        return (ops.index_expr if isinstance(value, sympy.Expr) else ops.constant)(value, wide)

    def error_of(distances: Any) -> Any:
        return distances / number(count)

    def variance_of(squares: Any, distances: Any = None) -> Any:
        if distances is not None:
            squares = ops.maximum(squares - distances * error_of(distances), number(0))
        if correction is None:
            return squares
        return squares / ops.maximum(number(count) - number(correction), number(0))

    def corrected(first: Any, distances: Any) -> Any:
        first = ops.to_dtype(first, wide)
        return ops.where(ops.isnan(distances), first, first + error_of(distances))

    if is_centred and wide == dtype and eps < _MIN_EPSILON:
        # Nothing is wider. As in the eager kernel, measuring from the first element makes a large mean harmless.
        centre, element = mean(x, dims, True), x
        for dim in dims:
            element = lowering.slice_(element, dim, 0, 1)
        shift = _project(error_of, dtype, _wide_sum("a - b", [x, element], dims, True))
        accs = [_wide_sum(squared("a - b - c"), [x, element, shift], dims, True)]
    elif is_centred:
        x.mark_reuse(2)
        first = mean(x, dims, True)
        accs = [_wide_sum(term, [x, first], dims, True) for term in (square, distance)]
        centre = _project(corrected, dtype, first, accs[1])
    else:
        accs = [_wide_sum(square, [x], dims, True)]
        centre = lowering.full(accs[0].get_size(), 0, dtype=dtype, device=x.get_device())
    projections = (
        variance_of,
        lambda *sums: ops.sqrt(variance_of(*sums)),
        lambda *sums: number(1) / ops.sqrt(variance_of(*sums) + number(eps)),
    )
    return centre, *(_project(projection, dtype, *accs) for projection in projections)
