"""Launches ldl.cl: a team factorises each panel, and a GEMM updates the rest."""

from custom_backend.dtypes import INT32
from custom_backend.kernels.copy.copy import fill_zero
from custom_backend.kernels.linalg.lu import swap_rows
from custom_backend.kernels.linalg.matrices import (
    after,
    conjugated,
    copy_triangle,
    subtract_matmul,
    workspace,
)
from custom_backend.kernels.linalg.team import blocking, launch_tasks, launch_teams
from custom_backend.kernels.linalg.triangular import solve_triangular
from custom_backend.kernels.matmul.layouts import submatrix, transposed
from custom_backend.view import View


def factorise(packed: View, pivots: View, info: View, source: View, hermitian: bool) -> None:
    """From the lower triangle of `source`. The columns of `packed` are contiguous."""
    order = packed.sizes[1]
    width = min(blocking(packed).panel_of(packed), order)
    copy_triangle(packed, source, upper=False)
    p, q, pair = (workspace(packed, order, columns) for columns in (width + 1, width + 1, 2))
    next_column = workspace(packed, 1, dtype=INT32)
    for first in range(0, max(order, 1), max(width, 1)):
        end = min(first + width, order)
        if end < order:
            fill_zero(p)
            fill_zero(q)
        launch_teams(
            "ldl ldl", packed, pivots, info, next_column, p, q, pair, not first, end, hermitian
        )
        rest = after(end)
        subtract_matmul(
            submatrix(packed, rest, rest), submatrix(p, rest), transposed(submatrix(q, rest))
        )


def solve_factorised(x: View, packed: View, pivots: View, hermitian: bool) -> None:
    """In place. The columns of `x` are contiguous."""
    count, order, columns = x.sizes
    distinct = count if packed.strides[0] or pivots.strides[0] else 1  # one may serve them all
    first = packed.shaped((distinct, order, order), packed.strides)
    lower, swaps = workspace(first, order, order), workspace(first, order, dtype=INT32)
    launch_tasks("ldl ldl_unpack", distinct * order, 8 * order, lower, swaps, packed, pivots)
    mirrored = transposed(conjugated(lower) if hermitian else lower).expanded(packed.sizes)
    swaps = swaps.expanded((count, order, 1))
    swap_rows(x, swaps)
    solve_triangular(x, lower.expanded(packed.sizes), upper=False, unit_diagonal=True)
    launch_tasks("ldl solve_blocks", count * columns, 16 * order, x, packed, pivots, hermitian)
    solve_triangular(x, mirrored, upper=True, unit_diagonal=True)
    swap_rows(x, swaps, undoes=True)
