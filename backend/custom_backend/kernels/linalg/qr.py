"""Launches qr.cl. In a large matrix, a panel of reflectors acts at once, through GEMMs."""

from custom_backend.kernels.copy.copy import copy
from custom_backend.kernels.linalg.matrices import (
    after,
    copy_triangle,
    set_identity,
    subtract_matmul,
    workspace,
)
from custom_backend.kernels.linalg.team import blocking, launch_tasks, launch_teams
from custom_backend.kernels.linalg.triangular import solve_triangular
from custom_backend.kernels.matmul.layouts import ALL, submatrix, transposed
from custom_backend.kernels.matmul.matmul import matmul
from custom_backend.view import View


def factorise(packed: View, taus: View, source: View) -> None:
    """`packed` has contiguous columns, and may be `source`."""
    if blocking(packed).is_small(packed):
        return launch_teams("qr qr", packed, source, taus, packed, 0, packed, 0)
    if source is not packed:
        copy(packed, source)
    for columns_of_panel in _panels(packed, taus):
        rest = after(columns_of_panel.start)
        panel, panel_taus = (
            submatrix(packed, rest, columns_of_panel),
            submatrix(taus, columns_of_panel),
        )
        launch_teams("qr qr", panel, panel, panel_taus, panel, 0, panel, 0)
        _reflect_by_panel(
            submatrix(packed, rest, after(columns_of_panel.stop)), panel, panel_taus, adjoint=True
        )


def decompose(q: View | None, r: View, source: View) -> None:
    """Both have contiguous columns."""
    _, rows, columns = source.sizes
    packed, taus = workspace(source, rows, columns), workspace(source, min(rows, columns))
    if _is_short(packed):
        return launch_teams(
            "qr qr", packed, source, taus, q or r, q.sizes[2] if q else 0, r, r.sizes[1]
        )
    factorise(packed, taus, source)
    copy_triangle(r, submatrix(packed, slice(r.sizes[1])), upper=True)
    if q:
        form_q(q, packed, taus)


def form_q(q: View, packed: View, taus: View) -> None:
    """The first columns of the reflectors' product."""
    set_identity(q)
    reflect(q, packed, taus, is_identity=True)


def reflect(
    x: View, packed: View, taus: View, adjoint: bool = False, is_identity: bool = False
) -> None:
    """Replace x with Q x or Q^H x, where Q is the product of one reflector for each of `taus`."""
    (count, rows, columns), reflectors = x.sizes, taus.sizes[1]
    if not (x.numel and reflectors):
        return
    if _is_short(packed):
        arguments = packed, taus, reflectors, adjoint
        return launch_tasks("qr reflect", count * columns, 4 * rows * reflectors, x, *arguments)
    panels = _panels(packed, taus)
    for columns_of_panel in panels if adjoint else reversed(panels):
        rest = after(columns_of_panel.start)
        changed = submatrix(x, rest, rest if is_identity else ALL)
        _reflect_by_panel(
            changed,
            submatrix(packed, rest, columns_of_panel),
            submatrix(taus, columns_of_panel),
            adjoint,
        )


def _is_short(packed: View) -> bool:
    return packed.sizes[1] <= blocking(packed).unblocked and blocking(packed).fits_in_cache(packed)


def _panels(packed: View, taus: View) -> list[slice]:
    count, width = taus.sizes[1], blocking(packed).panel_of(packed)
    return [slice(first, min(first + width, count)) for first in range(0, count, width)]


def _reflect_by_panel(x: View, panel: View, taus: View, adjoint: bool) -> None:
    """Each I - v w^T takes a multiple of v from x. Those multiples solve a triangular system."""
    if not x.numel:
        return
    _, rows, width = panel.sizes
    v, w = workspace(x, rows, width), workspace(x, rows, width)
    launch_tasks("qr unpack_reflectors", v.numel, 1, v, w, panel, taus, adjoint)
    overlaps, multiples = workspace(x, width, width), transposed(workspace(x, x.sizes[2], width))
    matmul(overlaps, transposed(w), v)
    matmul(multiples, transposed(w), x)
    solve_triangular(multiples, overlaps, upper=not adjoint, unit_diagonal=True)
    subtract_matmul(x, v, multiples)
