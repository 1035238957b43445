"""QR factorisation, and the ops on its Householder reflectors."""

from torch import Tensor

from custom_backend.kernels.linalg import qr as launchers
from torch_custom.ops.linalg._matrices import (
    batched,
    check_dtype,
    check_matrices,
    check_same_dtype,
    empty_column_major,
    listed,
    serves,
)


@serves("linalg_qr", outs="Q R")
def qr(A: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    check_matrices("linalg.qr", A)
    check_dtype("linalg.qr", A)
    if mode not in ("reduced", "complete", "r"):
        raise RuntimeError(
            f"qr received unrecognized mode '{mode}' but expected one of 'reduced' (default), 'r', or 'complete'"
        )
    *batch, rows, columns = A.shape
    inner = rows if mode == "complete" else min(rows, columns)
    q = A.new_empty(0) if mode == "r" else empty_column_major(A, *batch, rows, inner)
    r = empty_column_major(A, *batch, inner, columns)
    if q.numel() or r.numel():
        launchers.decompose(None if mode == "r" else batched(q), batched(r), batched(A))
    return q, r


@serves("geqrf", "a", "a tau", casts=True)
def geqrf(self: Tensor) -> tuple[Tensor, Tensor]:
    check_matrices("torch.geqrf", self, "input")
    check_dtype("torch.geqrf", self, floats_first=False)
    packed = empty_column_major(self, *self.shape)
    taus = self.new_empty((*self.shape[:-2], min(self.shape[-2:])))
    if self.numel():
        launchers.factorise(batched(packed), listed(taus), batched(self))
    return packed, taus


def _check_reflectors(name: str, packed: Tensor, taus: Tensor) -> None:
    check_matrices(name, packed, "input")
    check_same_dtype(name, packed, taus)
    if taus.dim() != packed.dim() - 1 or taus.shape[:-1] != packed.shape[:-2]:
        raise RuntimeError(
            f"{name}: Expected tau to have the batch dimensions of input and one more, but got "
            f"shapes {list(taus.shape)} and {list(packed.shape)}"
        )
    if taus.shape[-1] > min(packed.shape[-2:]):
        raise RuntimeError(
            f"{name}: tau.shape[-1] must be less than or equal to input.shape[-1] and input.shape[-2]"
        )
    check_dtype(name, packed, floats_first=False)


@serves("linalg_householder_product", casts=True)
def householder_product(input: Tensor, tau: Tensor) -> Tensor:
    name = "torch.linalg.householder_product"
    _check_reflectors(name, input, tau)
    if input.shape[-2] < input.shape[-1]:
        raise RuntimeError(
            f"{name}: input.shape[-2] must be greater than or equal to input.shape[-1]"
        )
    q = empty_column_major(input, *input.shape)
    launchers.form_q(batched(q), batched(input), listed(tau))
    return q


@serves("ormqr")
def ormqr(
    self: Tensor, input2: Tensor, input3: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    name, side = "torch.ormqr", -2 if left else -1
    _check_reflectors(name, self, input2)
    check_matrices(name, input3, "other")
    check_same_dtype(name, self, input3)
    if input3.shape[:-2] != self.shape[:-2] or input3.shape[side] != self.shape[-2]:
        raise RuntimeError(
            f"{name}: other must have the batch dimensions of input, and other.shape[{side}] must be "
            f"equal to input.shape[-2], but got shapes {list(input3.shape)} and {list(self.shape)}"
        )
    result = empty_column_major(self, *input3.shape).copy_(input3)
    # X Q is the transpose of conj(Q)^H X^T.
    x, packed, taus = (result, self, input2) if left else (result.mT, self.conj(), input2.conj())
    launchers.reflect(batched(x), batched(packed), listed(taus), adjoint=transpose == left)
    return result
