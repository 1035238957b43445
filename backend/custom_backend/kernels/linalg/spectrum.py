"""Launches spectrum.cl and rounds.cl: Hermitian eigenvalues, and singular values.

The host asks nothing. It queues as many rounds as the iteration may take, and those that come
after a matrix has converged end at once.
"""

from typing import NamedTuple

from custom_backend.dtypes import INT32, DType
from custom_backend.kernels.copy.copy import contiguous_copy, copy
from custom_backend.kernels.core.numbers import wider_dtype
from custom_backend.kernels.core.walk import ceil_div
from custom_backend.kernels.linalg import qr
from custom_backend.kernels.linalg.band import reduce_to_band
from custom_backend.kernels.linalg.matrices import (
    after,
    copy_triangle,
    require_order,
    set_identity,
    workspace,
)
from custom_backend.kernels.linalg.scaling import load_scaled
from custom_backend.kernels.linalg.team import blocking, is_tiny, launch_groups, launch_tasks
from custom_backend.kernels.matmul.layouts import ALL, submatrix, transposed
from custom_backend.view import View

_STRIP = 32  # rows of the vectors that a core rotates at once
_MAX_ORDER = 1 << 14


class Spectrum(NamedTuple):
    """Where the results go, such that the matrix is left diag(values) right^T."""

    values: View
    info: View
    left: View | None
    right: View | None = None  # a Hermitian matrix has only `left`


def max_steps(order: int) -> int:
    """The bound on the iteration. It usually takes under 1.5 order^2."""
    return 6 * order**2 + 32 * order


def decompose(found: Spectrum, source: View, hermitian: bool) -> None:
    """`source` is not empty. Of a Hermitian one, the lower triangle is read."""
    count, rows, order = source.sizes
    if rows < order:
        swapped = found._replace(left=found.right, right=found.left)
        return decompose(swapped, transposed(source), hermitian)
    require_order("eigh" if hermitian else "svd", order, _MAX_ORDER)
    a, left = workspace(source, rows, order), found.left
    if is_tiny(a) or (a.device.schedule.is_cpu and rows <= blocking(a).panel):
        band = workspace(a, 2 * rows, dtype=found.values.dtype)
        return launch_tasks(
            "spectrum small_spectrum", count, 64 * rows * order, a, source, found.values, left or a,
            found.right or a, left.sizes[2] if left else 0, found.info, workspace(a, order, 2), band,
            max_steps(order), HERMITIAN=hermitian,
        )  # fmt: skip
    scales = workspace(a, 1, dtype=found.values.dtype)
    load_scaled(a, source, scales, hermitian)
    if left and rows > order:
        set_identity(left)
    if rows < 2 * order:
        return _decompose_scaled(found, a, scales, hermitian)
    # A tall matrix has the singular values of its R, which a blocked QR finds sooner.
    taus, square, top = workspace(a, order), workspace(a, order, order), slice(order)
    qr.factorise(a, taus, a)
    copy_triangle(square, submatrix(a, top), upper=True)
    _decompose_scaled(
        found._replace(left=left and submatrix(left, top, top)), square, scales, hermitian
    )
    if left:
        qr.reflect(left, a, taus)


def _decompose_scaled(found: Spectrum, a: View, scales: View, hermitian: bool) -> None:
    order, below = a.sizes[2], after(1)
    taus = workspace(a, order, 2)
    reduce_to_band(a, taus, hermitian)
    _diagonalise(found, a, scales, hermitian)
    if found.left and hermitian:
        qr.reflect(
            submatrix(found.left, below), submatrix(a, below), submatrix(taus, slice(order - 1))
        )
    elif found.left and found.right:
        qr.reflect(found.left, a, taus)
        of_rows = submatrix(submatrix(taus, ALL, below), slice(order - 1))
        qr.reflect(submatrix(found.right, below), submatrix(transposed(a), below), of_rows)


def _band_of(a: View, dtype: DType, hermitian: bool) -> View:
    """The diagonal and what is beside it, as two columns."""
    (count, _, order), (batch, row, column) = a.sizes, a.strides
    band = workspace(a, order, 2, dtype)
    for side, shift in enumerate((0, row if hermitian else column)):
        line = a.shaped((count, order - side, 1), (batch, row + column, 0), shift)
        copy(submatrix(band, slice(order - side), slice(side, side + 1)), line)
    return band


def _diagonalise(found: Spectrum, a: View, scales: View, hermitian: bool) -> None:
    (count, _, order), real = a.sizes, scales.dtype
    sides = bool(found.left) + bool(found.right)
    usable = max(min(order**2 // (3 * max(sides, 1)), blocking(a).steps), order)
    budget = usable + order  # a round may end a whole sweep short of it
    band, progress = (
        _band_of(a, wider_dtype(a.device, real), hermitian),
        workspace(a, 4, dtype=INT32),
    )
    logs = workspace(a, 2 * (budget + 1), sides, real)
    strips = workspace(a, ceil_div(order, _STRIP) * _STRIP * order, sides, real)
    for spent in range(0, max_steps(order), usable):
        launch_tasks(
            "rounds log_sweeps", count, 64 * budget, band, progress, logs, sides, budget, not spent,
            scales, found.info, HERMITIAN=hermitian, LOGGED=real,
        )  # fmt: skip
        rows = count * sides * order
        launch_tasks(
            "rounds apply_sweeps", rows, budget // 8, strips, logs, order, not spent, STRIP=_STRIP
        )
    values = contiguous_copy(submatrix(band, ALL, slice(1)), real)
    left, rest = (
        found.left or a,
        (found.right or a, found.values, values, strips, scales, order, bool(sides)),
    )
    macros = {"HERMITIAN": hermitian, "STRIP": _STRIP}
    if a.device.schedule.is_cpu or order <= blocking(a).unblocked:
        launch_tasks("spectrum arrange", count * order, 8 * order, left, *rest, **macros)
    else:
        launch_groups("spectrum arrange", count * order, left, *rest, **macros)
