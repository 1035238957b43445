"""Matmuls that a CSR matrix samples (SDDMM), or that reduce along its rows."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_custom._device.compressed import form_of, indices_of
from torch_custom._dispatch.placement import same_device
from torch_custom._dispatch.registration import COMPRESSED, kernel
from torch_custom._fallback.mirror import overwrite_sparse
from torch_custom.ops.core.dtypes import COMPLEX, FLOATS, HALVES, require_dtype
from torch_custom.ops.core.scalars import Number
from torch_custom.ops.sparse._entries import pairs_of, with_values
from torch_custom.ops.sparse._spmm import csr_matmul, dots_at_pairs, times_dense

_REDUCTIONS = {
    "max": "amax",
    "min": "amin",
    **{name: name for name in ("sum", "mean", "amax", "amin")},
}


def _sddmm(pattern: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """For each entry, the product of its row of `left` and its column's row of `right`."""
    indices = pairs_of(pattern)[0]
    if pattern.dim() == 2:
        return dots_at_pairs(left, right, indices)
    # As one matrix, with the batch's along its diagonal.
    matrices = torch.arange(math.prod(pattern.shape[:-2]), device=left.device).repeat_interleave(
        pattern._nnz()
    )
    shifts = torch.stack([matrices * size for size in pattern.shape[-2:]])
    dots = dots_at_pairs(left.flatten(0, -2), right.flatten(0, -2), indices[-2:] + shifts)
    return dots.view(pattern.values().shape)


def _check(name: str, matrix: Tensor, *dense: Tensor) -> None:
    same_device(matrix, *dense)
    if matrix.layout != torch.sparse_csr or matrix.dense_dim():
        raise RuntimeError(f"{name}: Expected self to be a CSR tensor without dense dimensions")
    for tensor in dense:
        if tensor.layout != torch.strided or tensor.dim() < 2 or tensor.dtype != matrix.dtype:
            raise RuntimeError(
                f"{name}: Expected strided matrices of {matrix.dtype}, but got a {tensor.dim()}-D "
                f"tensor of {tensor.layout} and {tensor.dtype}"
            )


@kernel("sparse_sampled_addmm", "sparse_sampled_addmm.out", on=(COMPRESSED,))
def sampled_addmm(
    self: Tensor,
    mat1: Tensor,
    mat2: Tensor,
    *,
    beta: Number = 1,
    alpha: Number = 1,
    out: Tensor | None = None,
) -> Tensor:
    _check("sampled_addmm", self, mat1, mat2)
    if self.dtype not in (torch.float32, torch.float64, *COMPLEX):
        raise RuntimeError(f"sampled_addmm: Expected float32, float64 or complex, not {self.dtype}")
    *batch, rows, inner = mat1.shape
    columns = mat2.shape[-1]
    shapes = (rows, columns), (*batch, rows, columns)
    if mat2.shape != (*batch, inner, columns) or self.shape not in shapes:
        raise RuntimeError(
            f"sampled_addmm: the product of shapes {list(mat1.shape)} and {list(mat2.shape)} "
            f"cannot be sampled by one of {list(self.shape)}"
        )
    if out is not None and (out.layout, out.dtype) != (self.layout, self.dtype):
        raise RuntimeError(f"sampled_addmm: Expected out to be a CSR tensor of {self.dtype}")
    same_device(self, out)
    values = _sddmm(self, mat1, mat2.mT).mul_(alpha).add_(self.values(), alpha=beta)
    result = with_values(self, values)
    return result if out is None else overwrite_sparse(out, result)


def _reduction(self: Tensor, other: Tensor, reduce: str) -> str:
    _check("sparse_mm_reduce", self, other)
    if not (self.dim() == other.dim() == 2 and self.shape[1] == len(other)):
        raise RuntimeError(
            f"sparse_mm_reduce: shapes {list(self.shape)} and {list(other.shape)} cannot be multiplied"
        )
    if reduce not in _REDUCTIONS:
        raise RuntimeError(
            f"sparse_mm_reduce: reduce must be sum, mean, amax or amin, not {reduce}"
        )
    require_dtype("sparse_mm_reduce", self.dtype, FLOATS)
    return _REDUCTIONS[reduce]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALVES else tensor


def _row_lengths(matrix: Tensor) -> Tensor:
    return matrix.crow_indices().diff()[:, None]


@kernel("_sparse_mm_reduce_impl", on=(COMPRESSED,))
def mm_reduce(self: Tensor, other: Tensor, reduce: str) -> tuple[Tensor, Tensor]:
    """Also gives, for the backward pass, the first entry that reaches each extreme."""
    reduce = _reduction(self, other, reduce)
    form_of(self)
    kind = "sum" if reduce == "mean" else reduce
    out, winners = csr_matmul(*indices_of(self), self.values(), _widened(other), kind)
    if reduce == "mean":
        out = out / _row_lengths(self).clamp(min=1)
    return out.to(other.dtype), winners if reduce in ("amax", "amin") else winners.new_empty(0)


@kernel("_sparse_mm_reduce_impl_backward", on=(COMPRESSED,))
def mm_reduce_backward(
    self: Tensor,
    grad_out: Tensor,
    weight: Tensor,
    reduce: str,
    arg_out: Tensor,
    output_mask: list[bool],
) -> tuple[Any, Any]:
    reduce = _reduction(self, weight, reduce)
    (indices, values), grad, dense = pairs_of(self), _widened(grad_out), _widened(weight)
    values, (needs_values, needs_weight) = _widened(values), output_mask
    grad_values, grad_weight = grad.new_zeros(values.shape), grad.new_zeros(weight.shape)
    if reduce in ("sum", "mean"):
        grad = grad / _row_lengths(self).clamp(min=1) if reduce == "mean" else grad
        if needs_values:
            grad_values = dots_at_pairs(grad, dense, indices)
        if needs_weight and grad.numel():
            grad_weight = times_dense(indices, values, grad, len(weight), transposes=True)
    elif len(values):
        # Each element of the result has one entry. Those of an empty row name none, and add zeros to the last.
        is_empty, winners = arg_out >= len(values), arg_out.clamp(max=len(values) - 1).long()
        columns = indices[1].take(winners)
        if needs_values:
            terms = (grad * dense.gather(0, columns)).masked_fill_(is_empty, 0)
            grad_values.put_(winners, terms, accumulate=True)
        if needs_weight:
            terms = (grad * values.take(winners)).masked_fill_(is_empty, 0)
            grad_weight.scatter_add_(0, columns, terms)
    return (
        with_values(self, grad_values.to(self.dtype)) if needs_values else None,
        grad_weight.to(weight.dtype) if needs_weight else None,
    )
