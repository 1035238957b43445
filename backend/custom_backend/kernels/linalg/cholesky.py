"""Launches cholesky.cl. Each panel of a large matrix takes what it lacks in one product."""

from custom_backend.kernels.linalg.matrices import (
    after,
    conjugated,
    copy_triangle,
    subtract_product,
)
from custom_backend.kernels.linalg.team import blocking, by_teams
from custom_backend.kernels.linalg.triangular import solve_triangular
from custom_backend.kernels.matmul.layouts import part, transposed
from custom_backend.view import View


def cholesky(lower: View, info: View, source: View) -> None:
    """From the lower triangle of `source`. The columns of `lower` are contiguous."""
    order, width = lower.sizes[1], blocking(lower).whole
    if order <= width:
        return by_teams("cholesky cholesky", lower, source, info, 0)
    copy_triangle(lower, source, upper=False)
    for first in range(0, order, width):
        done, panel, rest = slice(first), slice(first, first + width), after(first)
        if first:
            adjoint = transposed(conjugated(part(lower, panel, done)))
            subtract_product(part(lower, rest, panel), part(lower, rest, done), adjoint)
        corner, below = part(lower, panel, panel), part(lower, after(panel.stop), panel)
        by_teams("cholesky cholesky", corner, corner, info, first)
        solve_triangular(transposed(below), conjugated(corner), upper=False)
