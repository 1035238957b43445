"""Cholesky and LDL factorisations, and the solves with them."""

import torch
from torch import Tensor

from custom_backend.dtypes import UINT8
from custom_backend.kernels.core.bounds import BoundsCheck, ErrorSpec
from custom_backend.kernels.linalg import cholesky as launchers
from custom_backend.kernels.linalg import ldl
from torch_custom._device.memory import view_of
from torch_custom._dispatch.placement import same_device
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core.dtypes import INTEGERS
from torch_custom.ops.linalg import failures
from torch_custom.ops.linalg._matrices import (
    batched,
    check_dtype,
    check_matrices,
    check_same_dtype,
    check_system,
    empty_column_major,
    integers,
    listed,
    out_form_of,
    right_sides,
    serves,
)
from torch_custom.ops.linalg.solve_triangular import solve_in_place


@serves("linalg_cholesky_ex", "L", "L info")
def cholesky_ex(
    self: Tensor, *, upper: bool = False, check_errors: bool = False
) -> tuple[Tensor, Tensor]:
    check_matrices("linalg.cholesky", self, square=True)
    check_dtype("linalg.cholesky", self)
    lower, info = empty_column_major(self, *self.shape), integers(self)
    if self.numel():
        launchers.cholesky(batched(lower), batched(info, 0), batched(self.mT if upper else self))
    if check_errors:
        failures.check_errors(info, "linalg.cholesky_ex")
    return (lower.contiguous().mT if upper else lower), info


def cholesky(self: Tensor, upper: bool = False) -> Tensor:
    factor, info = cholesky_ex(self, upper=upper)
    failures.check_errors(info, "cholesky")
    return factor


if hasattr(torch.ops.aten, "cholesky"):  # newer versions lack it
    kernel("cholesky")(cholesky)
    # Unlike the others, it gives an `out=` contiguous rows.
    kernel("cholesky.out")(
        out_form_of(lambda *args: cholesky(*args).contiguous(), "out", casts=True, checked=True)
    )


def _solve_in_place(x: Tensor, factor: Tensor, upper: bool) -> Tensor:
    lower = factor.mH if upper else factor
    return solve_in_place(solve_in_place(x, lower, upper=False), lower.mH, upper=True)


@serves("_cholesky_solve_helper")
def cholesky_solve(self: Tensor, A: Tensor, upper: bool) -> Tensor:
    check_system("cholesky_solve", A, self)
    check_same_dtype("cholesky_solve", A, self)
    check_dtype("cholesky_solve", A, floats_first=False)
    return _solve_in_place(right_sides(A, self), A, upper)


@serves("cholesky_inverse", casts=True, checked=True)
def cholesky_inverse(self: Tensor, upper: bool = False) -> Tensor:
    check_matrices("cholesky_inverse", self, square=True)
    check_dtype("cholesky_inverse", self, floats_first=False)
    failures.check_diagonal("cholesky_inverse", self)
    inverse = empty_column_major(self, *self.shape).zero_()
    inverse.diagonal(0, -2, -1).fill_(1)
    _solve_in_place(inverse, self, upper).mul_(0.5)
    return torch.add(inverse, inverse.mH, out=torch.empty_like(inverse))  # exactly Hermitian


@serves("linalg_ldl_factor_ex", outs="LD pivots info")
def ldl_factor_ex(
    self: Tensor, *, hermitian: bool = False, check_errors: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    name = "torch.linalg.ldl_factor_ex"
    check_matrices(name, self, square=True)
    check_dtype(name, self)
    packed = empty_column_major(self, *self.shape)
    pivots, info = integers(self, self.shape[-1]), integers(self)
    if self.numel():
        ldl.factorise(batched(packed), listed(pivots), batched(info, 0), batched(self), hermitian)
    if check_errors:
        failures.check_errors(info, name)
    return packed, pivots, info


def _check_pivots(name: str, pivots: Tensor, order: int) -> None:
    text = f"Pivots given to ldl_solve must all satisfy 1 <= |pivot| <= {order}, but one is "
    zeros = view_of(pivots == 0).typed(UINT8)
    failures.require_within(
        name,
        BoundsCheck(
            view_of(pivots), -order, order + 1, ErrorSpec(RuntimeError, text + "{value}.", "pivot")
        ),
        BoundsCheck(zeros, 0, 1, ErrorSpec(RuntimeError, text + "0.", "")),
    )


@serves("linalg_ldl_solve", checked=True)
def ldl_solve(LD: Tensor, pivots: Tensor, B: Tensor, *, hermitian: bool = False) -> Tensor:
    name = "torch.linalg.ldl_solve"
    check_system(name, LD, B)
    check_dtype(name, LD)
    check_same_dtype(name, LD, B)
    same_device(LD, pivots)
    if pivots.shape != LD.shape[:-1] or pivots.dtype not in INTEGERS:
        raise RuntimeError(
            f"{name}: Expected integer pivots of shape {list(LD.shape[:-1])}, but got "
            f"{pivots.dtype} of shape {list(pivots.shape)}"
        )
    x, order = right_sides(LD, B), LD.shape[-1]
    if x.numel():
        _check_pivots(name, pivots, order)
        batch = x.shape[:-2]
        ldl.solve_factorised(
            batched(x), batched(LD, over=batch), listed(pivots.int(), batch), hermitian
        )
    return x
