"""Launches exponential.cl."""

from custom_backend.dtypes import DType
from custom_backend.kernels.linalg.matrices import workspace
from custom_backend.kernels.linalg.team import launch_tasks
from custom_backend.view import View


def taylor_degree(dtype: DType) -> int:
    """Enough for a matrix whose norm is under 2."""
    return 24 if dtype.needs_float64 else 15


def exponential(out: View, a: View) -> None:
    (count, order, _), degree = a.sizes, taylor_degree(a.dtype)
    spare = workspace(a, order, 2 * order)
    launch_tasks("exponential exponential", count, 4 * degree * order**3, out, a, spare, degree)
