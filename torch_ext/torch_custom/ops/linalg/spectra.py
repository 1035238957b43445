"""Eigenvalues and singular values, and the matrix functions that rest on them."""

import torch
from torch import Tensor

from custom_backend.kernels.linalg import schur
from custom_backend.kernels.linalg.matrices import set_identity
from custom_backend.kernels.linalg.spectrum import Spectrum, decompose
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.linalg._matrices import (
    batched,
    check_dtype,
    check_matrices,
    empty_column_major,
    integers,
    listed,
    out_form_of,
    serves,
)
from torch_custom.ops.linalg.failures import check_iteration


def _real_values(a: Tensor) -> Tensor:
    return a.new_empty((*a.shape[:-2], min(a.shape[-2:])), dtype=a.dtype.to_real())


@serves("_linalg_eigh", "eigenvalues", "eigenvalues eigenvectors", checked=True)
def eigh(A: Tensor, UPLO: str = "L", compute_v: bool = True) -> tuple[Tensor, Tensor]:
    check_matrices("linalg.eigh", A, square=True)
    if UPLO.upper() not in ("L", "U"):
        raise RuntimeError(f"Expected UPLO argument to be 'L' or 'U', but got {UPLO}")
    check_dtype("linalg.eigh", A, floats_first=False)
    values, info = _real_values(A), integers(A)
    vectors = empty_column_major(A, *A.shape) if compute_v else A.new_empty(0)
    if A.numel():
        found = Spectrum(listed(values), batched(info, 0), batched(vectors) if compute_v else None)
        decompose(found, batched(A if UPLO.upper() == "L" else A.mH), hermitian=True)
        # The CPU has formulas for the smallest orders, through which a NaN passes.
        check_iteration("linalg.eigh", info, "nan" if A.shape[-1] > 2 else "")
    return values, vectors


@serves("_linalg_svd", "U", "U S Vh", checked=True)
def svd(
    A: Tensor, full_matrices: bool = False, compute_uv: bool = True, *, driver: str | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    check_matrices("linalg.svd", A)
    check_dtype("linalg.svd", A)
    if driver is not None:
        raise RuntimeError(
            "torch.linalg.svd: keyword argument `driver=` is only supported on CUDA inputs with cuSOLVER backend."
        )
    *batch, rows, columns = A.shape
    values, info, u, vh = _real_values(A), integers(A), A.new_empty(0), A.new_empty(0)
    found = Spectrum(listed(values), batched(info, 0), None)
    if compute_uv:
        u = empty_column_major(A, *batch, rows, rows if full_matrices else min(rows, columns))
        vh = empty_column_major(
            A, *batch, columns if full_matrices else min(rows, columns), columns
        )
        found = found._replace(left=batched(u), right=batched(vh.mT))
    if A.numel():
        decompose(found, batched(A), hermitian=False)
        check_iteration("linalg.svd", info)
    elif compute_uv:
        set_identity(batched(u))
        set_identity(batched(vh))
    return u, values, vh


@serves("linalg_eig", outs="eigenvalues eigenvectors", casts=True, checked=True)
def eig(self: Tensor, has_vectors: bool = True) -> tuple[Tensor, Tensor]:
    check_matrices("linalg.eig", self, square=True)
    check_dtype("linalg.eig", self)
    dtype, info = self.dtype.to_complex(), integers(self)
    values = self.new_empty(self.shape[:-1], dtype=dtype)
    vectors = empty_column_major(self, *self.shape if has_vectors else (0, 0), dtype=dtype)
    if self.numel():
        wanted = batched(vectors) if has_vectors else None
        schur.decompose(listed(values), wanted, batched(info, 0), batched(self))
        check_iteration("torch.linalg.eig", info, "non-finite")
    return values, vectors


@kernel("_linalg_eigvals")
def eigvals(self: Tensor) -> Tensor:
    return eig(self, has_vectors=False)[0]


kernel("linalg_eigvals.out")(out_form_of(eigvals, "out", casts=True, checked=True))


def _rebuilt(vectors: Tensor, values: Tensor) -> Tensor:
    """Exactly Hermitian."""
    half = (vectors * (values / 2)[..., None, :]) @ vectors.mH
    return torch.add(half, half.mH, out=torch.empty_like(half))


@serves("linalg_polar", outs="U H", checked=True)
def polar(A: Tensor) -> tuple[Tensor, Tensor]:
    check_matrices("linalg.polar", A)
    if A.shape[-2] < A.shape[-1]:
        raise RuntimeError("linalg.polar: A must have at least as many rows as columns.")
    u, values, vh = svd(A)
    return u @ vh, _rebuilt(vh.mH, values)


@serves("linalg_matrix_sqrth", checked=True)
def matrix_sqrth(self: Tensor) -> Tensor:
    check_dtype("linalg.matrix_sqrth", self, halves_too=True)
    values, vectors = eigh(self)
    return _rebuilt(vectors, values.clamp(min=0).sqrt())
