"""Launches schur.cl. As in spectrum.py, the host queues all the rounds that the iteration may take."""

from custom_backend.dtypes import INT32, real_dtype
from custom_backend.kernels.copy.copy import copy
from custom_backend.kernels.linalg import qr
from custom_backend.kernels.linalg.band import reduce_to_hessenberg
from custom_backend.kernels.linalg.matrices import (
    after,
    copy_triangle,
    require_order,
    set_identity,
    workspace,
)
from custom_backend.kernels.linalg.scaling import load_scaled
from custom_backend.kernels.linalg.team import blocking, launch_tasks, launch_teams
from custom_backend.kernels.matmul.layouts import submatrix
from custom_backend.kernels.matmul.matmul import matmul
from custom_backend.view import View

_MAX_ORDER = 4096  # one team does all of a matrix's sweeps
_PASSES = 512  # over a row, for each step that a launch may take


def max_steps(order: int) -> int:
    """The bound on the iteration. It usually takes about order^2."""
    return 10 * order**2 + 300 * order


def decompose(values: View, vectors: View | None, info: View, source: View) -> None:
    """The results are complex, and the columns of `vectors` are contiguous. `source` is not empty."""
    count, order, _ = source.sizes
    require_order("eig", order, _MAX_ORDER)
    a, real = workspace(source, order, order, values.dtype), real_dtype(values.dtype)
    scales, weights = workspace(a, 1, dtype=real), workspace(a, order, dtype=real)
    origins, progress = workspace(a, order, dtype=INT32), workspace(a, 2, dtype=INT32)
    copy(a, source)
    load_scaled(a, a, scales, hermitian=False)
    launch_teams("schur balance", a, origins, weights)

    budget = max(blocking(a).steps * _PASSES // order, 1)
    z = workspace(a, order, order) if vectors else None
    _to_hessenberg(a, z)
    for spent in range(0, max_steps(order), budget):
        steps = min(budget, max_steps(order))
        launch_teams(
            "schur schur_sweeps", a, z or a, bool(z), progress, steps, not spent, scales, info
        )

    balanced = a
    if vectors and z:
        launch_tasks("schur triangular_vectors", count * order, order**2, vectors, a)
        balanced = workspace(a, order, order)
        matmul(balanced, z, vectors)
    launch_tasks(
        "schur eigenpairs", count * order, 64 * order, a, values, vectors or a, balanced,
        bool(vectors), origins, weights, scales, source.dtype.kind == "float",
    )  # fmt: skip


def _to_hessenberg(a: View, z: View | None) -> None:
    """Such that the matrix is z a z^H."""
    taus, below = workspace(a, a.sizes[1] - 1), after(1)
    reduce_to_hessenberg(a, taus)
    if z:
        set_identity(z)
        qr.reflect(submatrix(z, below, below), submatrix(a, below), taus, is_identity=True)
    copy_triangle(submatrix(a, below), submatrix(a, below), upper=True)
