"""Triangular solves. Large ones are halved, so that most of their work is matrix products."""

from custom_backend.dtypes import real_dtype
from custom_backend.kernels.core.walk import ceil_div
from custom_backend.kernels.linalg.matrices import after, subtract_product
from custom_backend.kernels.linalg.team import blocking, by_tasks
from custom_backend.kernels.matmul.layouts import part
from custom_backend.view import View

_PIECE_BYTES = 256
_FEW_COLUMNS = 6


def halves(order: int, multiple: int) -> tuple[slice, slice]:
    middle = ceil_div(order // 2, multiple) * multiple
    return slice(middle), after(middle)


def solve_triangular(x: View, a: View, upper: bool, unit_diagonal: bool = False) -> None:
    """Replace x with a^-1 x. Both may have any strides."""
    (count, order, columns), whole = x.sizes, blocking(a).whole
    if not x.numel:
        return
    if order > whole:
        first, second = halves(order, whole)[:: -1 if upper else 1]
        solve_triangular(part(x, first), part(a, first, first), upper, unit_diagonal)
        subtract_product(part(x, second), part(a, second, first), part(x, first))
        solve_triangular(part(x, second), part(a, second, second), upper, unit_diagonal)
    elif x.device.schedule.is_cpu and columns > _FEW_COLUMNS:
        piece, reals = (_PIECE_BYTES // one.size for one in (x.dtype, real_dtype(x.dtype)))
        by_tasks(
            "triangular substitute_many", count * ceil_div(columns, piece), 4 * order * piece,
            x, a, upper, unit_diagonal, VECTORS=reals // 16, LARGEST_ORDER=whole,
        )  # fmt: skip
    else:
        by_tasks("triangular substitute", count * columns, order**2, x, a, upper, unit_diagonal)
