"""Sums, products and softmax over a sparse tensor's entries."""

from functools import partial
from math import prod

import torch
from torch import Tensor

from torch_custom._device.compressed import form_of, indices_of
from torch_custom._dispatch.registration import COMPRESSED, COO, internal_op, kernel
from torch_custom.ops.core import checks
from torch_custom.ops.core.dtypes import FLOATS, HALVES, INEXACT, require_dtype
from torch_custom.ops.core.sparse_tensors import coo
from torch_custom.ops.sparse import _entries
from torch_custom.ops.sparse._entries import Stored, checked_indices
from torch_custom.ops.sparse._indices import compress, slots_for, survey
from torch_custom.ops.sparse._spmm import spmv


@internal_op(
    "row_sums(Tensor starts, Tensor columns, Tensor values, int width) -> (Tensor, Tensor, Tensor)",
    sizes=["width"],
)
def _row_sums(
    starts: Tensor, columns: Tensor, values: Tensor, width: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The parts of a CSR matrix of one column. A row without entries has no sum."""
    has_entries = starts.new_empty(starts.numel() - 1, dtype=torch.bool)
    rows = torch.ne(starts[1:], starts[:-1], out=has_entries).nonzero().squeeze(1)
    sums = spmv(starts, columns, values, None, width).index_select(0, rows)
    is_narrow = starts.dtype == torch.int32
    return compress(rows, starts.numel() - 1, True, is_narrow), columns.new_zeros(rows.shape), sums


def _reduce_csr(
    name: str,
    self: Tensor,
    dim: list[int],
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if not keepdim:
        raise RuntimeError("reduction operations on CSR tensors with keepdim=False is unsupported")
    if self.layout != torch.sparse_csr or self.dim() != 2:
        raise RuntimeError(
            f"{name}: expected a CSR matrix, but got a {self.dim()}-D {self.layout} tensor"
        )
    dims, form = {checks.wrap_dim(each, 2) for each in dim} or {0, 1}, form_of(self)
    dtype = dtype or (torch.int64 if self.dtype not in INEXACT else self.dtype)
    (height, width), values = form.shape, self.values().to(dtype)
    reduced = form._replace(shape=(1 if 0 in dims else height, 1 if 1 in dims else width))
    if dims == {1} and name == "sum" and height:
        return _entries.over_parts(*_row_sums(*indices_of(self), values, width), reduced)
    rows, columns, _ = _entries.stored_in(self, form)
    if len(dims) == 2:
        kept = rows.new_zeros(min(len(values), 1))
        totals = getattr(values, name)(0, True, dtype=dtype)[: len(kept)]
    else:
        keys = columns if 0 in dims else rows
        slots, count = slots_for(keys, width if 0 in dims else height)
        wide = values.float() if dtype in HALVES else values
        totals = wide.new_full((count,), int(name == "prod")).scatter_reduce_(0, slots, wide, name)
        owners = keys.new_full((count,), -1).scatter_(0, slots, keys)
        used = (owners >= 0).nonzero().squeeze(1)
        kept, totals = owners.index_select(0, used), totals.index_select(0, used).to(dtype)
    zeros = torch.zeros_like(kept)
    return _entries.compressed(
        Stored(zeros, kept, totals) if 0 in dims else Stored(kept, zeros, totals), reduced
    )


for _name in ("sum", "prod"):
    kernel(f"_sparse_csr_{_name}.dim_dtype", on=(COMPRESSED,))(partial(_reduce_csr, _name))


@kernel("_sparse_sum_backward", on=(COO,), planned=False)
def sum_backward(grad: Tensor, self: Tensor, dim: list[int]) -> Tensor:
    self, dims = self.coalesce(), sorted({checks.wrap_dim(each, self.dim()) for each in dim})
    indices, rank = checked_indices(self), self.sparse_dim()
    kept = [each for each in range(rank) if each not in dims]
    terms = _entries.values_at(grad, indices[kept]) if kept else grad.to_dense()[None]
    for each in dims[rank - len(kept) :]:
        terms = terms.unsqueeze(each - rank + 1)
    values = terms.expand(self._values().shape).clone(memory_format=torch.contiguous_format)
    return coo(indices.clone(), values, self.shape, True)


class _Lines:
    """The entries of a coalesced tensor, grouped by every sparse index but that of `dim`."""

    def __init__(self, tensor: Tensor, dim: int) -> None:
        indices, others = (
            checked_indices(tensor),
            [n for n in range(tensor.sparse_dim()) if n != dim],
        )
        sizes = [tensor.shape[n] for n in others]
        keys = indices[others[0]] if len(others) == 1 else survey(indices[others], sizes).keys
        self._slots, self._count = slots_for(keys, prod(sizes))

    def reduced(self, values: Tensor, reduction: str) -> Tensor:
        """For each entry, its line's result."""
        totals = values.new_zeros(self._count, *values.shape[1:])
        slots = self._slots.view(-1, *[1] * (values.dim() - 1)).expand_as(values)
        totals.scatter_reduce_(0, slots, values, reduction, include_self=reduction == "sum")
        return totals.index_select(0, self._slots)


def _softmax(is_log: bool, self: Tensor, dim: int, half_to_float: bool) -> Tensor:
    """An entry that is not stored counts as -inf."""
    require_dtype("softmax", self.dtype, FLOATS)
    self, dim = self.coalesce(), checks.wrap_dim(dim, self.dim())
    values = self._values().float() if self.dtype in HALVES else self._values()
    if dim >= self.sparse_dim():
        values = (torch.log_softmax if is_log else torch.softmax)(
            values, dim - self.sparse_dim() + 1
        )
    else:
        lines = _Lines(self, dim)
        shifted = values - lines.reduced(values, "amax")
        sums = lines.reduced(weights := shifted.exp(), "sum")
        values = shifted - sums.log() if is_log else weights / sums
    values = values if half_to_float else values.to(self.dtype)
    return coo(self._indices().clone(), values, self.shape, True)


def _softmax_backward(
    is_log: bool, grad_output: Tensor, output: Tensor, dim: int, self: Tensor
) -> Tensor:
    output, dim = output.coalesce(), checks.wrap_dim(dim, output.dim())
    out, grad = output._values(), _entries.values_at(grad_output, output._indices())
    terms = grad if is_log else grad * out
    if dim >= output.sparse_dim():
        sums = terms.sum(dim - output.sparse_dim() + 1, keepdim=True)
    else:
        sums = _Lines(output, dim).reduced(terms, "sum")
    values = terms - (out.exp() if is_log else out) * sums
    return coo(output._indices().clone(), values.to(self.dtype), output.shape, True)


for _name, _is_log in (("_sparse_softmax", False), ("_sparse_log_softmax", True)):
    kernel(_name, on=(COO,), planned=False)(partial(_softmax, _is_log))
    kernel(f"{_name}_backward_data", on=(COO,), planned=False)(partial(_softmax_backward, _is_log))
