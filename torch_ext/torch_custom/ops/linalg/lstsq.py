"""Least squares by a QR factorisation, and by the singular values of R where the rank is in doubt."""

import math

import torch
from torch import Tensor, linalg

from custom_backend.kernels.core.transfers import read_element
from custom_backend.kernels.linalg.qr import reflect
from torch_custom._device.graphs import is_current_stream_capturing
from torch_custom._device.memory import view_of
from torch_custom.ops.core import checks
from torch_custom.ops.linalg._matrices import (
    batched,
    check_dtype,
    check_matrices,
    check_same_dtype,
    empty_column_major,
    is_vector,
    listed,
    right_sides,
    serves,
)
from torch_custom.ops.linalg.failures import check_diagonal
from torch_custom.ops.linalg.qr import geqrf
from torch_custom.ops.linalg.solve_triangular import solve_in_place
from torch_custom.ops.linalg.spectra import svd

_NAME = "torch.linalg.lstsq"
_FEW_UNKNOWNS = 32  # whose singular values cost less than a question to the device


def _check(a: Tensor, b: Tensor, driver: str) -> None:
    check_matrices(_NAME, a, "input")
    check_same_dtype(_NAME, a, b)
    if not (b.dim() and 0 <= a.dim() - b.dim() <= 1):
        raise RuntimeError(
            f"{_NAME}: other must have at least 1 dimension, and as many as input or one fewer"
        )
    if a.shape[-2] != b.shape[-1 if is_vector(a, b) else -2]:
        raise RuntimeError(f"{_NAME}: input.size(-2) should match the rows of other")
    if driver not in ("gels", "gelsy", "gelsd", "gelss"):
        raise RuntimeError(
            f"{_NAME}: parameter `driver` should be one of (gels, gelsy, gelsd, gelss)"
        )
    check_dtype(_NAME, a, floats_first=False)


def _reflect(x: Tensor, packed: Tensor, taus: Tensor, adjoint: bool) -> None:
    batch = x.shape[:-2]
    reflect(batched(x), batched(packed, over=batch), listed(taus, batch), adjoint)


def _solve_by_substitution(x: Tensor, triangle: Tensor, upper: bool) -> None:
    is_zero = (triangle == 0).flatten(-2).all(-1)  # whose solution LAPACK takes to be zero
    check_diagonal(_NAME, triangle, spared=is_zero)
    solve_in_place(x, triangle, upper).masked_fill_(is_zero[..., None, None], 0)


def _has_full_rank(factor: Tensor, rcond: float) -> bool:
    """True only if that is sure for every upper triangle, by a bound on its condition number."""
    if factor.shape[-1] <= _FEW_UNKNOWNS or not factor.numel() or is_current_stream_capturing():
        return False
    work = empty_column_major(factor, *factor.shape).copy_(factor).triu_()
    size = linalg.vector_norm(work, math.inf, (-2, -1), keepdim=True)
    work /= size
    # The fourth powers of all singular values bound the largest more closely than their squares do.
    parts = [linalg.matrix_norm(work.mH @ columns) for columns in work.chunk(4, -1)]
    largest = linalg.vector_norm(torch.stack(parts), dim=0).sqrt_()
    work.zero_().diagonal(0, -2, -1).copy_(size[..., 0])
    of_inverse = linalg.matrix_norm(solve_in_place(work, factor, upper=True))
    return _all(largest * of_inverse * (2 * rcond) < 1)


def _solve_by_singular_values(x: Tensor, square: Tensor, rcond: float) -> tuple[Tensor, Tensor]:
    """Returns the ranks and the values."""
    u, values, vh = svd(square)
    is_dropped = values <= rcond * values[..., :1]
    along = (u.mH @ x).div_(values[..., None]).masked_fill_(is_dropped[..., None], 0)
    x.copy_(vh.mH @ along)
    return (~is_dropped).sum(-1), values


@serves("linalg_lstsq", outs="solution residuals rank singular_values", casts=True, checked=True)
def lstsq(
    self: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> tuple[Tensor, ...]:
    driver = "gelsy" if driver is None else driver.lower()
    _check(self, b, driver)
    (rows, columns), has_vectors = self.shape[-2:], is_vector(self, b)
    sides, is_tall, rank = b[..., None] if has_vectors else b, rows >= columns, min(rows, columns)

    # A = Q R or A = R^H Q^H leaves a square system in the first rows of x.
    packed, taus = geqrf(self if is_tall else self.mH)
    factor = packed[..., :rank, :]
    if is_tall:
        x = right_sides(self, sides)
        _reflect(x, packed, taus, adjoint=True)
    else:
        batch = checks.broadcast_shapes(tuple(self.shape[:-2]), tuple(sides.shape[:-2]))
        x = empty_column_major(self, *batch, columns, sides.shape[-1]).zero_()
        x[..., :rank, :] = sides
    real = self.dtype.to_real()
    ranks, values = self.new_empty(0, dtype=torch.int64), self.new_empty(0, dtype=real)
    eps = torch.finfo(real).eps
    rcond = eps * max(rows, columns) if rcond is None else eps / 2 if rcond < 0 else rcond
    is_regular = driver == "gelsy" and _has_full_rank(factor, rcond)
    square = factor.triu() if is_tall else factor.triu().mH
    if driver == "gels":
        _solve_by_substitution(x[..., :rank, :], square, upper=is_tall)
    elif is_regular:
        solve_in_place(x[..., :rank, :], square, upper=is_tall)
        ranks = ranks.new_full(self.shape[:-2], rank)
    else:
        ranks, values = _solve_by_singular_values(x[..., :rank, :], square, rcond)
    if not is_tall:
        _reflect(x, packed, taus, adjoint=False)

    residuals = self.new_empty(0, dtype=real)
    if rows > columns and driver != "gelsy" and (driver == "gels" or _all(ranks == columns)):
        residuals = x[..., columns:, :].abs().square_().sum(-2)
    solution = x[..., :columns, 0] if has_vectors else x[..., :columns, :]
    return solution, residuals, ranks, values.new_empty(0) if driver == "gelsy" else values


def _all(flags: Tensor) -> bool:
    """The shape of a result, or the way to it, depends on it."""
    return any(read_element(view_of(flags.all()), "size"))
