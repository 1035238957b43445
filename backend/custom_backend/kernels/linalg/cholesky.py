"""Launches cholesky.cl. Each panel of a large matrix is updated by one GEMM."""

from custom_backend.kernels.linalg.matrices import (
    after,
    conjugated,
    copy_triangle,
    subtract_matmul,
)
from custom_backend.kernels.linalg.team import blocking, launch_teams
from custom_backend.kernels.linalg.triangular import solve_triangular
from custom_backend.kernels.matmul.layouts import submatrix, transposed
from custom_backend.view import View


def cholesky(lower: View, info: View, source: View) -> None:
    """From the lower triangle of `source`. The columns of `lower` are contiguous."""
    order, width = lower.sizes[1], blocking(lower).unblocked
    if order <= width:
        return launch_teams("cholesky cholesky", lower, source, info, 0)
    copy_triangle(lower, source, upper=False)
    for first in range(0, order, width):
        done, panel, rest = slice(first), slice(first, first + width), after(first)
        if first:
            adjoint = transposed(conjugated(submatrix(lower, panel, done)))
            subtract_matmul(submatrix(lower, rest, panel), submatrix(lower, rest, done), adjoint)
        corner, below = submatrix(lower, panel, panel), submatrix(lower, after(panel.stop), panel)
        launch_teams("cholesky cholesky", corner, corner, info, first)
        solve_triangular(transposed(below), conjugated(corner), upper=False)
