"""Triangular solves."""

from torch import Tensor

from custom_backend.kernels.linalg import triangular
from torch_custom._dispatch.outputs import deliver, output
from torch_custom._dispatch.placement import no_overlap, same_device
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.linalg._matrices import (
    batched,
    check_dtype,
    check_same_dtype,
    check_system,
    empty_column_major,
    right_sides,
    serves,
)


def solve_in_place(x: Tensor, a: Tensor, upper: bool, unit_diagonal: bool = False) -> Tensor:
    """`x` is a fresh result, and `a` broadcasts to its batch."""
    triangular.solve_triangular(batched(x), batched(a, over=x.shape[:-2]), upper, unit_diagonal)
    return x


@kernel("linalg_solve_triangular", "linalg_solve_triangular.out")
def solve_triangular(
    self: Tensor,
    B: Tensor,
    *,
    upper: bool,
    left: bool = True,
    unitriangular: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    same_device(self, out)
    check_system("linalg.solve_triangular", self, B, left)
    check_dtype("linalg.solve_triangular", self, floats_first=False)
    result = right_sides(self, B)
    x, a = (result, self) if left else (result.mT, self.mT)
    solve_in_place(x, a, upper == left, unitriangular)
    # As on the CPU: by columns, unless A is the conjugate of matrices that lie by columns.
    if self.is_conj() and self.expand(*result.shape[:-2], -1, -1).mT.is_contiguous():
        result = result.contiguous()
    if out is None:
        return result
    no_overlap(out, B, in_step=True)
    return deliver(result, output(out, tuple(result.shape), out.dtype, out.device, result.stride()))


@serves("triangular_solve", "X", "X M")
def triangular_solve(
    self: Tensor,
    A: Tensor,
    upper: bool = True,
    transpose: bool = False,
    unitriangular: bool = False,
) -> tuple[Tensor, Tensor]:
    check_system("triangular_solve", A, self)
    check_same_dtype("triangular_solve", A, self)
    check_dtype("triangular_solve", A, floats_first=False)
    x = right_sides(A, self)
    solve_in_place(x, A.mT if transpose else A, upper != transpose, unitriangular)
    return x, empty_column_major(A, *x.shape[:-2], *A.shape[-2:]).copy_(A)
