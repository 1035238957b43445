"""The lowering of a read through indices. Each is guarded, unless it is proved to be in range."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from sympy import Expr
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V, ops

from custom_backend.dtypes import INT64
from torch_custom._inductor.formulas import from_text

# The formula of rsub has its operands swapped already.
_OPERATORS: dict[str, Callable[..., Expr]] = {
    "add": operator.add,
    "mul": operator.mul,
    "neg": operator.neg,
    "rsub": operator.sub,
    "sub": operator.sub,
}
_Position = Callable[[Sequence[Expr]], Expr]


def index(table: Any, indices: Sequence[Any]) -> Any:
    sizes, load = table.get_size(), table.make_loader()
    dims = [dim for dim, given in enumerate(indices) if given is not None]
    picks = lowering.broadcast_tensors(*(indices[dim] for dim in dims))
    positions = [_position(pick, sizes[dim]) for dim, pick in zip(dims, picks, strict=True)]
    # The indices' dimensions replace the indexed ones if those are adjacent, and else come first.
    start = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    picked = slice(start, start + len(picks[0].get_size()))
    ranges = [size for dim, size in enumerate(sizes) if dim not in dims]
    ranges[start:start] = picks[0].get_size()

    def inner_fn(at: Sequence[Expr]) -> Any:
        coordinates = [*at[: picked.start], *at[picked.stop :]]
        for dim, position in zip(dims, positions, strict=True):
            coordinates.insert(dim, position(at[picked]))
        return load(coordinates)

    return ir.Pointwise.create(
        device=table.get_device(), dtype=table.get_dtype(), inner_fn=inner_fn, ranges=ranges
    )


def _position(pick: Any, size: Expr) -> _Position:
    load, counts = pick.make_loader(), pick.get_size()
    variables = [sympy.Symbol(f"p{n}", integer=True, nonnegative=True) for n in range(len(counts))]
    try:
        with V.set_ops_handler(_Linear()):  # type: ignore[arg-type]
            formula = sympy.expand(load(variables).value)
        formula = _in_range(formula, dict(zip(variables, counts, strict=True)), size)
    except _Unproved:
        return lambda at: ops.indirect_indexing(load(at), size, check=False)
    return lambda at: formula.xreplace(dict(zip(variables, map(sympy.sympify, at), strict=True)))


class _Unproved(Exception):
    pass


class _Linear:
    """An OpsHandler that gives a formula for sums and multiples of an int64 `arange`."""

    def index_expr(self, value: Any, dtype: torch.dtype) -> Expr:
        if dtype != torch.int64 or not sympy.sympify(value).is_integer:
            raise _Unproved
        return sympy.sympify(value)

    constant = value_expr = index_expr

    def inline_asm_elementwise(self, *operands: Expr, asm: str, **_: Any) -> Expr:
        name, formula = from_text(asm)
        if name not in _OPERATORS or formula.compute is not INT64 or len(operands) > 2:
            raise _Unproved
        return _OPERATORS[name](*operands)

    def __getattr__(self, name: str) -> Any:
        raise _Unproved


def _in_range(formula: Expr, counts: dict[sympy.Symbol, Expr], size: Expr) -> Expr:
    """A linear formula has its extremes where each variable has one of its own."""
    coefficients = {variable: formula.coeff(variable) for variable in counts}
    lowest = highest = sympy.expand(
        formula - sum(name * coefficient for name, coefficient in coefficients.items())
    )
    if lowest.has(*counts) or not all(
        coefficient.is_Integer for coefficient in coefficients.values()
    ):
        raise _Unproved
    for variable, coefficient in coefficients.items():
        lowest += min(coefficient, 0) * (counts[variable] - 1)
        highest += max(coefficient, 0) * (counts[variable] - 1)
    for shift in (0, size):  # a negative index counts from the end
        known = V.graph.sizevars
        if known.statically_known_leq(0, lowest + shift) and known.statically_known_lt(
            highest + shift, size
        ):
            return formula + shift
    raise _Unproved


def index_of_stored(table: Any, indices: Any) -> Any:
    """The table is computed once, and not for each read of an element."""
    table.realize()
    return index(table, indices)
