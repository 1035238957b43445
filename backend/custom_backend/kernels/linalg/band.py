"""Launches band.cl: panels of reflectors, until one team can keep the rest in its cache."""

from custom_backend.kernels.copy.copy import fill_zero
from custom_backend.kernels.linalg.matrices import (
    after,
    conjugate_into,
    subtract_matmul,
    workspace,
)
from custom_backend.kernels.linalg.team import blocking, launch_teams
from custom_backend.kernels.matmul.layouts import ALL, submatrix, transposed
from custom_backend.kernels.matmul.matmul import matmul
from custom_backend.view import View


def reduce_to_band(a: View, taus: View, hermitian: bool) -> None:
    """In place. `a` has contiguous columns, and `taus` is [batch, columns, 2]."""
    sizes, spare = blocking(a), workspace(a, a.sizes[1])
    while not sizes.fits_in_cache(a) and a.sizes[2] > sizes.panel:
        p, q = (workspace(a, length, 2 * sizes.panel) for length in a.sizes[1:])
        for j in range(sizes.panel):
            _reflect(a, p, q, spare, taus, 2 * j, j, j, hermitian)
            if not hermitian:
                of_rows = submatrix(taus, after(0), after(1))
                _reflect(transposed(a), q, p, spare, of_rows, 2 * j + 1, j, j + 1, hermitian)
        rest = after(sizes.panel)
        a, taus = submatrix(a, rest, rest), submatrix(taus, rest)
        subtract_matmul(a, submatrix(p, rest), transposed(submatrix(q, rest)))
    launch_teams("band to_band", a, taus, spare, HERMITIAN=hermitian)


def reduce_to_hessenberg(a: View, taus: View) -> None:
    """Likewise, to a matrix with one diagonal below the main one. Both sides have the same reflectors."""
    sizes, order, done = blocking(a), a.sizes[1], 0
    w = workspace(a, order)
    while (
        not sizes.fits_in_cache(submatrix(a, ALL, after(done))) and order - done > sizes.panel + 1
    ):
        p, q = (workspace(a, order, 2 * sizes.panel) for _ in range(2))
        for used, j in zip(range(0, p.sizes[2], 2), range(done, order), strict=False):
            launch_teams("band begin_reflection", a, p, q, w, taus, used, j, 0, j + 1)
            _extend(a, p, q, w, used, j, j + 1, hermitian=False)
            fill_zero(submatrix(p, slice(j + 1), _only(used)))
            conjugate_into(submatrix(q, ALL, _only(used + 1)), submatrix(p, ALL, _only(used)))
            conjugate_into(w, w)
            _extend(transposed(a), q, p, w, used + 1, -1, j + 1, hermitian=False)
        done += sizes.panel
        subtract_matmul(submatrix(a, ALL, after(done)), p, transposed(submatrix(q, after(done))))
    launch_teams("schur hessenberg", a, taus, w, done)


def _only(column: int) -> slice:
    return slice(column, column + 1)


def _reflect(
    a: View, p: View, q: View, w: View, taus: View, used: int, j: int, top: int, hermitian: bool
) -> None:
    launch_teams("band begin_reflection", a, p, q, w, taus, used, j, top, top + hermitian)
    _extend(a, p, q, w, used, j, top + hermitian, hermitian)


def _extend(
    a: View, p: View, q: View, w: View, used: int, j: int, first: int, hermitian: bool
) -> None:
    """Give q its column for a reflector of the rows from `first`, which changes the columns after j."""
    (_, rows, columns), later = a.sizes, after(j + 1)
    changed = submatrix(a, after(first), later)
    matmul(submatrix(q, later, _only(used)), transposed(changed), submatrix(w, slice(first, rows)))
    overlaps = workspace(a, p.sizes[2])
    launch_teams(
        "band end_reflection", p, q, w, overlaps, columns, used, j, first, HERMITIAN=hermitian
    )
