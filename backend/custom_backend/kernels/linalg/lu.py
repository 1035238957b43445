"""Launches lu.cl. A large matrix is halved by columns, down to panels that one team factorises."""

from custom_backend.kernels.copy.copy import copy
from custom_backend.kernels.linalg.matrices import after, set_identity, subtract_product
from custom_backend.kernels.linalg.team import blocking, by_tasks, by_teams, is_tiny
from custom_backend.kernels.linalg.triangular import halves, solve_triangular
from custom_backend.kernels.matmul.layouts import ALL, part, transposed
from custom_backend.view import View


def factorise(lu: View, pivots: View, info: View, source: View, exchanges: bool = True) -> None:
    """The columns of `lu` are contiguous."""
    if blocking(lu).is_small(lu) or not lu.numel:
        return by_teams("lu lu", lu, source, pivots, info, 0, exchanges, lu, lu, 0, False)
    copy(lu, source)
    rank = min(lu.sizes[1:])
    _factorise_columns(lu, pivots, info, exchanges, 0, rank)
    _update(lu, pivots, slice(0, rank), after(rank))


# Not nested: a closure that calls itself is a cycle, and would keep the tensors until a collection.
def _factorise_columns(
    lu: View, pivots: View, info: View, exchanges: bool, first: int, end: int
) -> None:
    width = blocking(lu).panel_of(lu)
    if end - first <= width:
        panel = part(lu, after(first), slice(first, end))
        return by_teams("lu lu", panel, panel, pivots, info, first, exchanges, lu, lu, 0, False)
    middle = first + halves(end - first, width)[0].stop
    left, right = slice(first, middle), slice(middle, end)
    _factorise_columns(lu, pivots, info, exchanges, first, middle)
    _update(lu, pivots, left, right)
    _factorise_columns(lu, pivots, info, exchanges, middle, end)
    exchange_rows(part(lu, ALL, left), pivots, right)


def _update(lu: View, pivots: View, done: slice, others: slice) -> None:
    exchange_rows(part(lu, ALL, others), pivots, done)
    beside, below = part(lu, done, others), after(done.stop)
    solve_triangular(beside, part(lu, done, done), upper=False, unit_diagonal=True)
    subtract_product(part(lu, below, others), part(lu, below, done), beside)


def exchange_rows(x: View, pivots: View, listed: slice = ALL, undoes: bool = False) -> None:
    begin, end, _ = listed.indices(pivots.sizes[1])
    tasks = x.sizes[0] * x.sizes[2]
    by_tasks("lu exchange_rows", tasks, 8 * (end - begin), x, pivots, begin, end, undoes)


def solve_factorised(x: View, lu: View, pivots: View, transposes: bool = False) -> None:
    """Replace x with the product of the matrix's inverse, or its transpose, and x."""
    if transposes:
        solve_triangular(x, transposed(lu), upper=False)
        solve_triangular(x, transposed(lu), upper=True, unit_diagonal=True)
        exchange_rows(x, pivots, undoes=True)
    else:
        exchange_rows(x, pivots)
        solve_triangular(x, lu, upper=False, unit_diagonal=True)
        solve_triangular(x, lu, upper=True)


def solve(x: View, lu: View, pivots: View, info: View, source: View, b: View | None) -> None:
    """Factorise `source`, and solve for `b` or else the identity."""
    if is_tiny(lu) and is_tiny(x):
        return by_teams("lu lu", lu, source, pivots, info, 0, True, x, b or x, x.sizes[2], not b)
    factorise(lu, pivots, info, source)
    if b:
        copy(x, b)
    else:
        set_identity(x)
    solve_factorised(x, lu, pivots)


def determinant(lu: View, pivots: View, product: View, logarithm: View | None = None) -> None:
    """With a `logarithm`, `product` is the sign."""
    count, order, _ = lu.sizes
    arguments = pivots, product, logarithm or product, bool(logarithm)
    by_tasks("lu determinant", count, 16 * order, lu, *arguments)
