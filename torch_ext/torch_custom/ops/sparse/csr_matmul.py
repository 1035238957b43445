"""Matmuls that a CSR matrix samples (SDDMM), or that reduce along its rows."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from custom_backend.kernels.core.bounds import CheckedOp, ErrorSpec
from custom_backend.kernels.indexing.embedding_bag import MODES
from custom_backend.kernels.indexing.sampled_dots import sampled_dots
from torch_custom._device.memory import view_of
from torch_custom._dispatch.placement import same_device
from torch_custom._dispatch.registration import COMPRESSED, kernel
from torch_custom._fallback.mirror import overwrite_sparse
from torch_custom.ops.core.dtypes import COMPLEX, FLOATS, HALVES, require_dtype
from torch_custom.ops.core.scalars import Number
from torch_custom.ops.core.segments import ids_of_positions
from torch_custom.ops.indexing.embedding import reduce_bags

_BAD_ENTRY = ErrorSpec(
    RuntimeError, "index {value} of a CSR matrix is out of bounds for size {size}"
)
_REDUCTIONS = {
    "max": "amax",
    "min": "amin",
    **{name: name for name in ("sum", "mean", "amax", "amin")},
}


def chunks(entries: int, width: int) -> Iterator[slice]:
    """Ranges of entries, which bound the memory of their terms."""
    chunk = math.ceil(2**22 / max(width, 1))
    if 0 < entries <= chunk:
        return iter([slice(None)])
    return (slice(first, first + chunk) for first in range(0, entries, chunk))


def _rows_and_columns(matrix: Tensor) -> tuple[Tensor, Tensor]:
    columns = matrix.col_indices()
    return ids_of_positions(matrix.crow_indices()[..., 1:], columns.shape[-1]), columns.long()


def _with_values(pattern: Tensor, values: Tensor) -> Tensor:
    batch = values.shape[:-1]
    starts, columns = (
        indices.expand(*batch, -1).clone(memory_format=torch.contiguous_format)
        for indices in (pattern.crow_indices(), pattern.col_indices())
    )
    shape = (*batch, *pattern.shape[-2:])
    return torch.sparse_csr_tensor(
        starts, columns, values, shape, device=values.device, check_invariants=False
    )


def _sddmm(pattern: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """For each entry, the product of its row of `left` and its column's row of `right`."""
    rows, columns = (index.expand(*left.shape[:-2], -1) for index in _rows_and_columns(pattern))
    dots = left.new_empty(rows.shape)
    if not (dots.numel() and left.shape[-1]):
        return dots.zero_()
    device = view_of(dots).device
    with device.lock, CheckedOp(device, "aten::sparse_sampled_addmm") as check:
        sampled_dots(check, _BAD_ENTRY, *map(view_of, (dots, left, rows, right, columns)))
    return dots


def reduce_rows(matrix: Tensor, dense: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    """Each row of a CSR matrix is a bag of weighted ids. Also gives the first entry that reaches each extreme."""
    columns, starts = matrix.col_indices(), matrix.crow_indices()
    values, number = matrix.values().to(dense.dtype), MODES.index(mode.upper())
    if starts.shape != (len(matrix) + 1,) or values.shape != columns.shape:
        raise RuntimeError(
            f"A CSR matrix of {len(matrix)} rows cannot have {starts.numel()} row offsets, "
            f"{columns.numel()} column indices and {values.numel()} values"
        )
    out, _, winners = reduce_bags(dense, columns, starts, len(matrix), number, values)
    return out, winners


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
    result = _with_values(self, values)
    return result if out is None else overwrite_sparse(out, result)


@kernel("sparse_mask", on=(COMPRESSED,))
def sparse_mask(self: Tensor, mask: Tensor) -> Any:
    """As the gradient of a sampled product needs it."""
    is_plain = mask.layout == torch.sparse_csr and not mask.dense_dim()
    if not (is_plain and self.layout == torch.strided and self.shape == mask.shape):
        return NotImplemented
    same_device(self, mask)
    rows, columns = _rows_and_columns(mask)
    count = math.prod(self.shape[:-2])
    batch_indices = torch.arange(count, device=self.device).view(*self.shape[:-2], 1)
    return _with_values(mask, self.reshape(count, *self.shape[-2:])[batch_indices, rows, columns])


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
    out, winners = reduce_rows(self, _widened(other), "sum" if reduce == "mean" else reduce)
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
    (rows, columns), values, grad = _rows_and_columns(self), self.values(), _widened(grad_out)
    grad = grad / _row_lengths(self).clamp(min=1) if reduce == "mean" else grad
    grad_values, grad_weight = grad.new_empty(values.shape), grad.new_zeros(weight.shape)
    entries = torch.arange(len(values), device=self.device)
    for at in chunks(len(values), weight.shape[1]):
        row_grads = grad.index_select(0, rows[at])
        terms = [row_grads * weight.index_select(0, columns[at]), row_grads.mul_(values[at, None])]
        if reduce in ("amax", "amin"):
            has_lost = arg_out.index_select(0, rows[at]) != entries[at, None]
            terms = [term.masked_fill_(has_lost, 0) for term in terms]
        grad_values[at] = terms[0].sum(1)
        grad_weight.index_add_(0, columns[at], terms[1])
    return (
        _with_values(self, grad_values.to(self.dtype)) if output_mask[0] else None,
        grad_weight.to(weight.dtype) if output_mask[1] else None,
    )
