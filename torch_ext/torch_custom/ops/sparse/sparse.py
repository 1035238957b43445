"""What training with sparse gradients and sparse matrices needs, made of checked indexing ops."""

from typing import Any

import torch
from torch import Tensor

from custom_backend.view import contiguous_strides
from torch_custom._compat import private
from torch_custom._dispatch.outputs import deliver
from torch_custom._dispatch.placement import same_device
from torch_custom._dispatch.registration import COMPRESSED, COO, kernel
from torch_custom._fallback.host import with_wrapped_number
from torch_custom._fallback.mirror import overwrite_sparse
from torch_custom.ops.core import checks
from torch_custom.ops.core.dtypes import FLOATS, INEXACT
from torch_custom.ops.core.scalars import Number, plain
from torch_custom.ops.core.segments import ids_of_positions
from torch_custom.ops.core.sparse_tensors import coo
from torch_custom.ops.indexing.index_select import index_add
from torch_custom.ops.pointwise._elementwise import Operand
from torch_custom.ops.sparse._routes import route_the_rest
from torch_custom.ops.sparse.csr_matmul import chunks, reduce_rows

aten = torch.ops.aten
_WIDE_FLOATS = (
    torch.float32,
    torch.float64,
)  # index_add rounds narrow ones less often than the CPU's add


def _is_dense(operand: Operand) -> bool:
    return isinstance(operand, Tensor) and operand.layout == torch.strided


def _is_coo(operand: Operand) -> bool:
    return isinstance(operand, Tensor) and operand.is_sparse and operand.sparse_dim() > 0


@kernel("_to_sparse.sparse_dim")
def from_dense(self: Tensor, sparse_dim: int) -> Tensor:
    if not 0 < sparse_dim <= self.dim():
        return NotImplemented
    is_kept = self != 0
    is_kept = is_kept.flatten(sparse_dim).any(-1) if sparse_dim < self.dim() else is_kept
    indices = is_kept.nonzero().T.contiguous()
    return coo(indices, self[tuple(indices)].contiguous(), self.shape, True)


@kernel("_to_sparse")
def to_sparse(self: Tensor, **options: Any) -> Tensor:
    layout, dense_dim = options.get("layout") or torch.sparse_coo, options.get("dense_dim") or 0
    if layout != torch.sparse_coo or options.get("blocksize") or not 0 <= dense_dim < self.dim():
        return NotImplemented
    return from_dense(self, self.dim() - dense_dim)


@kernel("_to_sparse_csr")
def to_sparse_csr(self: Tensor, dense_dim: int | None = None) -> Tensor:
    if self.dim() != 2 or dense_dim:
        return NotImplemented
    return from_dense(self, 2).to_sparse_csr()


@kernel("_convert_indices_from_coo_to_csr.out")
def row_starts(self: Tensor, size: int, *, out_int32: bool = False) -> Tensor:
    rows = torch.arange(size + 1, device=self.device)
    return torch.searchsorted(self.reshape(-1).contiguous(), rows, out_int32=out_int32)


@kernel("_convert_indices_from_csr_to_coo.out")
def rows_and_columns(
    starts: Tensor,
    columns: Tensor,
    *,
    out_int32: bool = False,
    transpose: bool = False,
    out: Tensor,
) -> Tensor:
    *batch, count = columns.shape
    rows = ids_of_positions(starts[..., 1:], count)
    pair = [index.reshape(-1).to(out.dtype) for index in (rows, columns)]
    batch_indices = torch.ones_like(columns).nonzero().T[:-1].to(out.dtype) if batch else ()
    return deliver(torch.stack([*batch_indices, *(pair[::-1] if transpose else pair)]), out)


@kernel("_coalesce", on=(COO,))
def coalesce(self: Tensor) -> Any:
    if not _is_coo(self) or self.dtype == torch.complex32:
        return NotImplemented
    indices, values = self._indices(), self._values()
    steps = contiguous_strides(tuple(self.shape[: self.sparse_dim()]))
    positions = sum((indices[dim] * step for dim, step in enumerate(steps[:-1])), indices[-1])
    distinct, slots = aten._unique.default(positions, True, True)
    count = distinct.shape[0]
    sums = values.new_zeros(count, *values.shape[1:]).index_add_(0, slots, values)
    if len(steps) == 1:
        return coo(distinct[None], sums, self.shape, True)
    return coo(
        indices.new_empty(len(steps), count).index_copy_(1, slots, indices), sums, self.shape, True
    )


def _rows_of(indices: Tensor) -> tuple[Tensor, ...]:
    return tuple(indices[dim] for dim in range(indices.shape[0]))


@kernel("add.out", on=(COO,), parameters=["alpha"])
def add(self: Operand, other: Operand, *, alpha: Number = 1, out: Tensor) -> Any:
    if not (isinstance(self, Tensor) and isinstance(other, Tensor) and _is_coo(other)):
        return NotImplemented
    if not (self.shape == other.shape and self.dtype == other.dtype == out.dtype):
        return NotImplemented
    same_device(self, other, out)
    indices, values = other._indices(), other._values()
    if out is self and _is_dense(self) and indices.size(0) == 1 and self.dtype in _WIDE_FLOATS:
        return index_add(
            self, 0, indices[0], values, alpha=alpha, out=self
        )  # an embedding's update
    if _is_dense(self) and _is_dense(out):
        values = _scaled(values, alpha)
        if out is self:
            return self.index_put_(_rows_of(indices), values, accumulate=True)
        return deliver(self.index_put(_rows_of(indices), values, accumulate=True), out)
    if not (out.is_sparse and _are_alike(self, other)):
        return NotImplemented
    return overwrite_sparse(out, _sum(self, other, alpha))


@kernel("add.Tensor", on=(COO,))
def add_without_out(self: Operand, other: Operand, *, alpha: Number = 1) -> Any:
    """As autograd adds two sparse gradients. No plan can write to a sparse `out`, but one can make a result."""
    if isinstance(self, Tensor) and isinstance(other, Tensor) and _are_alike(self, other):
        return _sum(self, other, alpha)
    operands = (with_wrapped_number(operand, "Tensor") for operand in (self, other))
    return aten.add.Tensor.redispatch(private.key_set("SparseCPU"), *operands, alpha=alpha)


def _are_alike(self: Tensor, other: Tensor) -> bool:
    def form(tensor: Tensor) -> tuple[Any, ...]:
        return tuple(tensor.shape), tensor.sparse_dim(), tensor.dtype, tensor.device

    return _is_coo(self) and _is_coo(other) and form(self) == form(other)


def _scaled(values: Tensor, alpha: Number) -> Tensor:
    return values if alpha == 1 else torch.zeros_like(values).add_(values, alpha=plain(alpha))


def _sum(self: Tensor, other: Tensor, alpha: Number) -> Tensor:
    indices = torch.cat([self._indices(), other._indices()], 1)
    values = torch.cat([self._values(), _scaled(other._values(), alpha)])
    total = coo(indices, values, self.shape, False)
    # The second condition keeps a long run of sums from growing without limit.
    if (self.is_coalesced() and other.is_coalesced()) or values.numel() > self.numel():
        return aten._coalesce.default(total)
    return total


@kernel("mul.out", on=(COO,))
def multiply(self: Operand, other: Operand, *, out: Tensor) -> Any:
    sparse, factor = (self, other) if _is_coo(self) else (other, self)
    if not (isinstance(sparse, Tensor) and _is_coo(sparse) and out.is_sparse):
        return NotImplemented
    if isinstance(factor, Tensor) and (factor.dim() or factor.is_sparse):
        if not (_is_dense(factor) and checks.expands_to(factor.shape, sparse.shape)):
            return NotImplemented
        sparse = sparse.coalesce()
        factor = factor.expand(sparse.shape)[tuple(sparse._indices())]
    values = torch.mul(sparse._values(), factor, out=sparse._values().new_empty(0, dtype=out.dtype))
    product = coo(sparse._indices().clone(), values, sparse.shape, sparse.is_coalesced())
    return overwrite_sparse(out, product)


@kernel("sparse_mask", on=(COO,))
def sparse_mask(self: Tensor, mask: Tensor) -> Any:
    if not (_is_dense(self) and _is_coo(mask) and self.shape == mask.shape):
        return NotImplemented
    same_device(self, mask)
    indices = mask._indices().clone()
    return coo(indices, aten.index.Tensor(self, _rows_of(indices)), self.shape, mask.is_coalesced())


def _spmm(sparse: Tensor, dense: Tensor) -> Tensor:
    if sparse.layout == torch.sparse_csr and dense.dtype in FLOATS and dense.numel():
        return reduce_rows(sparse, dense, "sum")[0]
    sparse = sparse if sparse.is_sparse else sparse.to_sparse_coo()
    (rows, columns), values = _rows_of(sparse._indices()), sparse._values()
    total = dense.new_zeros(sparse.shape[0], dense.shape[1])
    for at in chunks(values.shape[0], dense.shape[1]):
        total.index_add_(0, rows[at], dense.index_select(0, columns[at]).mul_(values[at, None]))
    return total


@kernel("addmm", "addmm.out", on=(COO, COMPRESSED))
def addmm(
    self: Tensor,
    mat1: Tensor,
    mat2: Tensor,
    *,
    beta: Number = 1,
    alpha: Number = 1,
    out: Tensor | None = None,
) -> Any:
    sparse, dense = (mat1, mat2) if _is_dense(mat2) else (mat2, mat1)
    if not (
        all(_is_dense(tensor) for tensor in (self, dense, out) if tensor is not None)
        and sparse.layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
        and mat1.dim() == mat2.dim() == sparse.sparse_dim() == 2
        and mat1.shape[1] == mat2.shape[0]
        and self.dtype == mat1.dtype == mat2.dtype != torch.bool
        and (sparse.is_sparse or self.dtype in INEXACT)
        and checks.expands_to(self.shape, (mat1.shape[0], mat2.shape[1]))
    ):
        return NotImplemented
    same_device(self, mat1, mat2, out)
    result = _spmm(mat1, mat2) if sparse is mat1 else _spmm(mat2.t(), mat1.T).T.contiguous()
    result = result if alpha == 1 else result.mul_(alpha)
    return deliver(result.add_(self, alpha=beta) if beta else result, out)


@kernel("mm", on=(COMPRESSED,))
def mm(self: Tensor, mat2: Tensor) -> Any:
    return addmm(torch.zeros((), dtype=self.dtype, device=self.device), self, mat2, beta=0)


route_the_rest()
