"""LU factorisation, and what rests on it: solves, inverses and determinants."""

import torch
from torch import Tensor

from custom_backend.kernels.core.bounds import BoundsCheck, ErrorSpec
from custom_backend.kernels.linalg import lu as launchers
from custom_backend.kernels.linalg.matrices import copy_triangle, set_identity
from torch_custom._device.memory import view_of
from torch_custom._dispatch.placement import same_device
from torch_custom.ops.core import checks
from torch_custom.ops.linalg import failures
from torch_custom.ops.linalg._matrices import (
    FACTORISED,
    batched,
    check_dtype,
    check_matrices,
    check_same_dtype,
    check_system,
    empty_column_major,
    integers,
    is_vector,
    listed,
    right_sides,
    serves,
)

_Triple = tuple[Tensor, Tensor, Tensor]


def _empty_factors(a: Tensor) -> _Triple:
    return empty_column_major(a, *a.shape), integers(a, min(a.shape[-2:])), integers(a)


@serves("linalg_lu_factor_ex", outs="LU pivots info")
def lu_factor_ex(A: Tensor, *, pivot: bool = True, check_errors: bool = False) -> _Triple:
    check_matrices("torch.lu_factor", A)
    check_dtype("torch.lu_factor", A, floats_first=False)
    lu, pivots, info = _empty_factors(A)
    if A.numel():
        launchers.factorise(batched(lu), listed(pivots), batched(info, 0), batched(A), pivot)
    if check_errors:
        failures.check_errors(info, "torch.linalg.lu_factor_ex")
    return lu, pivots, info


def _check_pivots(name: str, lu: Tensor, pivots: Tensor) -> None:
    same_device(lu, pivots)
    shape, rows = (*lu.shape[:-2], min(lu.shape[-2:])), lu.shape[-2]
    if pivots.dtype != torch.int32 or pivots.shape != shape:
        raise RuntimeError(
            f"{name}: Expected pivots of torch.int32 and shape {list(shape)}, as lu_factor gives "
            f"them, but got {pivots.dtype} and {list(pivots.shape)}"
        )
    text = f"Pivots given to {name} must be between 1 and {rows} inclusive, but one is {{value}}."
    failures.require_within(
        name, BoundsCheck(view_of(pivots), 1, rows + 1, ErrorSpec(RuntimeError, text, "pivot"))
    )


def _permutation(lu: Tensor, pivots: Tensor) -> Tensor:
    dtype = lu.dtype if lu.dtype in FACTORISED else torch.float32
    result = lu.new_empty((*lu.shape[:-1], lu.shape[-2]), dtype=dtype)
    set_identity(batched(result))
    launchers.swap_rows(batched(result), listed(pivots), undoes=True)
    return result.to(lu.dtype)


def _triangles(lu: Tensor) -> tuple[Tensor, Tensor]:
    rank = min(lu.shape[-2:])
    parts = lu[..., :rank], lu[..., :rank, :]
    lower, upper = (lu.new_empty(triangle.shape) for triangle in parts)
    copy_triangle(batched(lower), batched(parts[0]), upper=False)
    copy_triangle(batched(upper), batched(parts[1]), upper=True)
    lower.diagonal(0, -2, -1).fill_(1)
    return lower, upper


@serves("lu_unpack", outs="P L U", checked=True)
def lu_unpack(
    LU_data: Tensor, LU_pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> _Triple:
    check_matrices("torch.lu_unpack", LU_data, "LU_data")
    order, lower, upper = (LU_data.new_empty(0) for _ in range(3))
    if unpack_pivots:
        _check_pivots("lu_unpack", LU_data, LU_pivots)
        order = _permutation(LU_data, LU_pivots)
    if unpack_data:
        lower, upper = _triangles(LU_data)
    return order, lower, upper


@serves("linalg_lu", outs="P L U")
def plu(A: Tensor, *, pivot: bool = True) -> _Triple:
    lu, pivots, _ = lu_factor_ex(A, pivot=pivot)
    return _permutation(lu, pivots) if pivot else A.new_empty(0), *_triangles(lu)


def _solved(lu: Tensor, pivots: Tensor, b: Tensor, left: bool, adjoint: bool) -> Tensor:
    """X A = B is A^T X^T = B^T, and A^H is the transpose of the conjugate's factors."""
    x = right_sides(lu, b if left else b.mT)
    if x.numel():
        batch = x.shape[:-2]
        factors = batched(lu.conj() if adjoint else lu, over=batch)
        launchers.solve_factorised(batched(x), factors, listed(pivots, batch), left == adjoint)
    return x if left else x.mT


@serves("linalg_lu_solve", checked=True)
def lu_solve(
    LU: Tensor, pivots: Tensor, B: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    check_system("linalg.lu_solve", LU, B, left)
    check_dtype("linalg.lu_solve", LU)
    check_same_dtype("linalg.lu_solve", LU, B)
    _check_pivots("lu_solve", LU, pivots)
    return _solved(LU, pivots, B, left, adjoint)


def _factorise_and_solve(a: Tensor, b: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For a `b` of the same batch, or else the identity."""
    x, (lu, pivots, info) = empty_column_major(a, *(a if b is None else b).shape), _empty_factors(a)
    if a.numel():
        sides = None if b is None else batched(b)
        launchers.solve(
            batched(x), batched(lu), listed(pivots), batched(info, 0), batched(a), sides
        )
    return x, lu, pivots, info


@serves("_linalg_solve_ex", "result", "result LU pivots info")
def solve_ex(
    A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False
) -> tuple[Tensor, ...]:
    name, has_vectors = "linalg.solve", is_vector(A, B)
    b = B[..., None] if has_vectors else B
    check_dtype(name, A)
    check_same_dtype(name, A, B)
    check_system(name, A, b, left)
    if has_vectors and not left:
        raise RuntimeError(f"{name}: Vector broadcasting of B is not supported for left=False.")
    batch = checks.broadcast_shapes(tuple(A.shape[:-2]), tuple(b.shape[:-2]))
    if left and batch == A.shape[:-2]:
        x, lu, pivots, info = _factorise_and_solve(A, b.expand(*batch, -1, -1))
    else:
        lu, pivots, info = lu_factor_ex(A)
        x = _solved(lu, pivots, b, left, adjoint=False)
    if check_errors:
        failures.check_errors(info, "torch.linalg.solve_ex")
    if has_vectors:  # the CPU lays a batch of them out as a matrix by columns
        x = x[..., 0].mT.contiguous().mT if batch else x[..., 0]
    return x, lu, pivots, info


@serves("linalg_inv_ex", "inverse", "inverse info")
def inv_ex(A: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    check_matrices("linalg.inv", A, square=True)
    check_dtype("linalg.inv", A, halves_too=True)
    inverse, _, _, info = _factorise_and_solve(A, None)
    if check_errors:
        failures.check_errors(info, "linalg.inv_ex")
    return inverse, info


def _determinant(name: str, a: Tensor, takes_logarithm: bool) -> tuple[Tensor, ...]:
    check_matrices(name, a, square=True)
    check_dtype(name, a, halves_too=takes_logarithm)
    # PyTorch's gradient expects the factors of the transpose just then.
    lu, pivots, _ = lu_factor_ex(a.mT if a.is_contiguous() and not a.is_complex() else a)
    dtypes = (a.dtype, a.dtype.to_real())[: 1 + takes_logarithm]
    results = [a.new_empty(a.shape[:-2], dtype=dtype) for dtype in dtypes]
    launchers.determinant(batched(lu), listed(pivots), *(batched(result, 0) for result in results))
    return *results, lu, pivots


@serves("_linalg_det", "result", "result LU pivots")
def det(A: Tensor) -> tuple[Tensor, ...]:
    return _determinant("linalg.det", A, takes_logarithm=False)


@serves("_linalg_slogdet", "sign", "sign logabsdet LU pivots")
def slogdet(A: Tensor) -> tuple[Tensor, ...]:
    return _determinant("linalg.slogdet", A, takes_logarithm=True)
