"""Triangular solves. Large ones are halved, so that most of their work is GEMMs."""

from custom_backend.dtypes import real_dtype
from custom_backend.kernels.core.walk import ceil_div
from custom_backend.kernels.linalg.matrices import after, subtract_matmul
from custom_backend.kernels.linalg.team import blocking, launch_tasks
from custom_backend.kernels.matmul.layouts import submatrix
from custom_backend.view import View

_PIECE_BYTES = 256
_FEW_COLUMNS = 6


def halves(order: int, multiple: int) -> tuple[slice, slice]:
    middle = ceil_div(order // 2, multiple) * multiple
    return slice(middle), after(middle)


def solve_triangular(x: View, a: View, upper: bool, unit_diagonal: bool = False) -> None:
    """Replace x with a^-1 x. Both may have any strides."""
    (count, order, columns), unblocked = x.sizes, blocking(a).unblocked
    if not x.numel:
        return
    if order > unblocked:
        first, second = halves(order, unblocked)
        if upper:
            first, second = second, first
        solve_triangular(submatrix(x, first), submatrix(a, first, first), upper, unit_diagonal)
        subtract_matmul(submatrix(x, second), submatrix(a, second, first), submatrix(x, first))
        solve_triangular(submatrix(x, second), submatrix(a, second, second), upper, unit_diagonal)
    elif x.device.schedule.is_cpu and columns > _FEW_COLUMNS:
        piece, reals = (_PIECE_BYTES // dtype.size for dtype in (x.dtype, real_dtype(x.dtype)))
        launch_tasks(
            "triangular substitute_many", count * ceil_div(columns, piece), 4 * order * piece,
            x, a, upper, unit_diagonal, VECTORS=reals // 16, MAX_ORDER=unblocked,
        )  # fmt: skip
    else:
        launch_tasks("triangular substitute", count * columns, order**2, x, a, upper, unit_diagonal)
