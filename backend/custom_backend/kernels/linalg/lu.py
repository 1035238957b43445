"""Launches lu.cl. A large matrix is halved by columns, down to panels that one team factorises."""

from custom_backend.kernels.copy.copy import copy
from custom_backend.kernels.linalg.matrices import after, set_identity, subtract_matmul
from custom_backend.kernels.linalg.team import blocking, is_tiny, launch_tasks, launch_teams
from custom_backend.kernels.linalg.triangular import halves, solve_triangular
from custom_backend.kernels.matmul.layouts import ALL, submatrix, transposed
from custom_backend.view import View


def factorise(lu: View, pivots: View, info: View, source: View, pivoting: bool = True) -> None:
    """The columns of `lu` are contiguous."""
    if blocking(lu).is_small(lu) or not lu.numel:
        return launch_teams("lu lu", lu, source, pivots, info, 0, pivoting, lu, lu, 0, False)
    copy(lu, source)
    rank = min(lu.sizes[1:])
    _factorise_columns(lu, pivots, info, pivoting, 0, rank)
    _update(lu, pivots, slice(0, rank), after(rank))


# Not nested: a closure that calls itself is a cycle, and would keep the tensors until a collection.
def _factorise_columns(
    lu: View, pivots: View, info: View, pivoting: bool, first: int, end: int
) -> None:
    width = blocking(lu).panel_of(lu)
    if end - first <= width:
        panel = submatrix(lu, after(first), slice(first, end))
        return launch_teams("lu lu", panel, panel, pivots, info, first, pivoting, lu, lu, 0, False)
    middle = first + halves(end - first, width)[0].stop
    left, right = slice(first, middle), slice(middle, end)
    _factorise_columns(lu, pivots, info, pivoting, first, middle)
    _update(lu, pivots, left, right)
    _factorise_columns(lu, pivots, info, pivoting, middle, end)
    swap_rows(submatrix(lu, ALL, left), pivots, right)


def _update(lu: View, pivots: View, done: slice, others: slice) -> None:
    swap_rows(submatrix(lu, ALL, others), pivots, done)
    beside, below = submatrix(lu, done, others), after(done.stop)
    solve_triangular(beside, submatrix(lu, done, done), upper=False, unit_diagonal=True)
    subtract_matmul(submatrix(lu, below, others), submatrix(lu, below, done), beside)


def swap_rows(x: View, pivots: View, listed: slice = ALL, undoes: bool = False) -> None:
    begin, end, _ = listed.indices(pivots.sizes[1])
    tasks = x.sizes[0] * x.sizes[2]
    launch_tasks("lu swap_rows", tasks, 8 * (end - begin), x, pivots, begin, end, undoes)


def solve_factorised(x: View, lu: View, pivots: View, transposes: bool = False) -> None:
    """Replace x with the product of the matrix's inverse, or its transpose, and x."""
    if transposes:
        solve_triangular(x, transposed(lu), upper=False)
        solve_triangular(x, transposed(lu), upper=True, unit_diagonal=True)
        swap_rows(x, pivots, undoes=True)
    else:
        swap_rows(x, pivots)
        solve_triangular(x, lu, upper=False, unit_diagonal=True)
        solve_triangular(x, lu, upper=True)


def solve(x: View, lu: View, pivots: View, info: View, source: View, b: View | None) -> None:
    """Factorise `source`, and solve for `b` or else the identity."""
    if is_tiny(lu) and is_tiny(x):
        return launch_teams(
            "lu lu", lu, source, pivots, info, 0, True, x, b or x, x.sizes[2], not b
        )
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
    launch_tasks("lu determinant", count, 16 * order, lu, *arguments)
