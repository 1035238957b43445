"""Sums, products and masks, element by element."""

from typing import Any

import torch
from torch import Tensor

from torch_custom._compat import private
from torch_custom._device.compressed import form_of
from torch_custom._dispatch.outputs import deliver
from torch_custom._dispatch.placement import same_device
from torch_custom._dispatch.registration import COMPRESSED, COO, kernel
from torch_custom._fallback.host import with_wrapped_number
from torch_custom._fallback.mirror import overwrite_sparse
from torch_custom.ops.core import checks
from torch_custom.ops.core.scalars import Number, plain
from torch_custom.ops.core.sparse_tensors import coo
from torch_custom.ops.indexing.index_select import index_add
from torch_custom.ops.pointwise._elementwise import Operand
from torch_custom.ops.sparse import _entries, _spgemm
from torch_custom.ops.sparse._entries import checked_indices, rows_of
from torch_custom.ops.sparse._indices import match_keys
from torch_custom.ops.sparse.conversions import from_coordinates, to_compressed

aten = torch.ops.aten
# index_add rounds narrow floats less often than the CPU's add.
_WIDE_FLOATS = (torch.float32, torch.float64)


def is_dense(operand: Operand) -> bool:
    return not isinstance(operand, Tensor) or operand.layout == torch.strided


def _require_one_shape(op: str, self: Tensor, other: Tensor) -> None:
    same_device(self, other)
    if tuple(self.shape) != tuple(other.shape):
        raise RuntimeError(
            f"{op}: expected operands of one size, but got {list(self.shape)} and {list(other.shape)}"
        )
    if not (is_dense(self) or is_dense(other)) and self.dense_dim() != other.dense_dim():
        raise RuntimeError(f"{op}: expected operands with the same number of dense dimensions")


def _common_dtype(op: str, self: Any, other: Any, out: Tensor) -> torch.dtype:
    dtype = torch.result_type(self, other)
    if not torch.can_cast(dtype, out.dtype):
        raise RuntimeError(
            f"Can't convert result type {dtype} to output {out.dtype} in {op} operation"
        )
    return dtype


def _scaled(values: Tensor, alpha: Number) -> Tensor:
    return values if alpha == 1 else torch.zeros_like(values).add_(values, alpha=plain(alpha))


@kernel("add.out", on=(COO, COMPRESSED), parameters=["alpha"])
def add(self: Operand, other: Operand, *, alpha: Number = 1, out: Tensor) -> Any:
    if not (isinstance(self, Tensor) and isinstance(other, Tensor)) or (
        self.is_sparse and is_dense(other)
    ):
        raise RuntimeError("add(sparse, dense) is not supported. Use add(dense, sparse) instead.")
    _require_one_shape("add", self, other)
    same_device(self, out)
    dtype = _common_dtype("add", self, other, out)
    if is_dense(self) or is_dense(other):
        return _add_with_dense(self, other, alpha, dtype, out)
    if not self.layout == other.layout == out.layout:
        raise RuntimeError(
            f"add: expected one layout, but got {self.layout}, {other.layout} and {out.layout}"
        )
    return overwrite_sparse(out, sparse_sum(self.to(dtype), other.to(dtype), alpha).to(out.dtype))


def _add_with_dense(
    self: Tensor, other: Tensor, alpha: Number, dtype: torch.dtype, out: Tensor
) -> Tensor:
    if not is_dense(out) or (is_dense(self) and is_dense(other)):
        raise RuntimeError("add: expected 'out' to be strided, as an operand is")
    if is_dense(other):
        self, other, alpha = _scaled(other.to(dtype), alpha), self, 1
    is_in_place = out is self and dtype == out.dtype
    if (
        is_in_place
        and other.is_sparse
        and other.sparse_dim() == 1
        and other.dtype == dtype in _WIDE_FLOATS
    ):
        # An embedding's update.
        return index_add(self, 0, other._indices()[0], other._values(), alpha=alpha, out=self)
    indices, values = _entries.coordinates(other)
    total = self if is_in_place else self.to(dtype, copy=True)
    _entries.add_at(total, indices, _scaled(values.to(dtype), alpha))
    return out if is_in_place else deliver(total.to(out.dtype), out)


@kernel("add.Tensor", on=(COO, COMPRESSED))
def add_without_out(self: Operand, other: Operand, *, alpha: Number = 1) -> Any:
    """As autograd adds two sparse gradients. No plan can write to a sparse `out`, but one can make a result."""
    if isinstance(self, Tensor) and isinstance(other, Tensor) and _are_alike(self, other):
        return sparse_sum(self, other, alpha)
    operands = [with_wrapped_number(operand, "Tensor") for operand in (self, other)]
    key = "SparseCPU" if any(operand.is_sparse for operand in operands) else "SparseCsrCPU"
    return aten.add.Tensor.redispatch(private.key_set(key), *operands, alpha=alpha)


def _are_alike(self: Tensor, other: Tensor) -> bool:
    def form(tensor: Tensor) -> tuple[Any, ...]:
        return tuple(tensor.shape), tensor.dense_dim(), tensor.dtype, tensor.device

    return self.layout == other.layout and form(self) == form(other)


def sparse_sum(self: Tensor, other: Tensor, alpha: Number) -> Tensor:
    """In the layout of `self`. Both are COO, or both compressed."""
    if _spgemm.can_add(self, other):
        return _spgemm.add(self, other, _scaled(other.values(), alpha))
    if not self.is_sparse:
        (mine, values), (theirs, terms) = map(_entries.coordinates, (self, other))
        indices = [torch.cat(pair) for pair in zip(mine, theirs, strict=True)]
        return from_coordinates(indices, torch.cat([values, _scaled(terms, alpha)]), form_of(self))
    joined = torch.cat([self._indices(), other._indices()], 1)
    total = coo(
        joined, torch.cat([self._values(), _scaled(other._values(), alpha)]), self.shape, False
    )
    # The second condition keeps a long run of sums from growing without limit.
    if (self.is_coalesced() and other.is_coalesced()) or total._values().numel() > self.numel():
        return aten._coalesce.default(total)
    return total


def _times_dense(sparse: Tensor, factor: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(factor, Tensor) and factor.dim():
        same_device(sparse, factor)
        shape = checks.broadcast_shapes(tuple(sparse.shape), tuple(factor.shape))
        sparse = sparse if shape == sparse.shape else aten._sparse_broadcast_to(sparse, shape)
        indices = rows_of(checked_indices(sparse))
        factor = _entries.read_at(factor.expand(shape), indices, sparse._nnz())
    values = torch.mul(sparse._values().to(dtype), factor).to(dtype)
    return coo(sparse._indices().clone(), values, sparse.shape, sparse.is_coalesced())


def _times_sparse(self: Tensor, other: Tensor) -> Tensor:
    """In COO layout, with the entries that both have."""
    shape = checks.broadcast_shapes(tuple(self.shape), tuple(other.shape))
    self, other = (
        tensor if tensor.shape == shape else aten._sparse_broadcast_to(tensor.to_sparse(), shape)
        for tensor in (self, other)
    )
    _require_one_shape("mul", self, other)
    (indices, values, wanted), (_, factors, keys) = map(_entries.with_keys, (self, other))
    places = match_keys(keys, wanted)
    kept = (places >= 0).nonzero().squeeze(1)
    products = values.index_select(0, kept) * factors.index_select(0, places.index_select(0, kept))
    return coo(indices.index_select(1, kept), products, shape, True)


def _like(pattern: Tensor, result: Tensor) -> Tensor:
    """A COO result in the layout of a sparse tensor."""
    if pattern.is_sparse:
        return result
    form = form_of(pattern)
    if form.batch or form.block:
        return from_coordinates(*_entries.coordinates(result), form)
    return to_compressed(form.layout, result)


@kernel("mul.out", on=(COO, COMPRESSED), planned=False)
def multiply(self: Any, other: Any, *, out: Tensor) -> Tensor:
    dtype = _common_dtype("mul", self, other, out)
    if is_dense(self) or (not is_dense(other) and self.dim() < other.dim()):
        self, other = other, self
    if self.layout != out.layout:
        raise RuntimeError(
            f"mul: expected a result in the layout {self.layout}, but got {out.layout}"
        )
    same_device(self, out)
    if is_dense(other) or not other.dim():
        product = _times_dense(
            self.to_sparse(), other if is_dense(other) else other.to_dense(), dtype
        )
    else:
        product = _times_sparse(self, other)
    return overwrite_sparse(out, _like(self, product).to(out.dtype))


@kernel("sparse_mask", on=(COO, COMPRESSED))
def sparse_mask(self: Tensor, mask: Tensor) -> Tensor:
    if is_dense(mask) or (mask.is_sparse and not (self.is_sparse or is_dense(self))):
        raise RuntimeError(f"sparse_mask: a {self.layout} tensor cannot take a {mask.layout} mask")
    _require_one_shape("sparse_mask", self, mask)
    if mask.is_sparse:
        indices = checked_indices(mask)
        if self.is_sparse:
            values = _entries.values_at(self, indices)
        else:
            values = _entries.read_at(self, rows_of(indices), indices.shape[1])
        return coo(indices.clone(), values, self.shape, mask.is_coalesced())
    if is_dense(self) or self.is_sparse:
        values = sparse_mask(self, mask.to_sparse())._values()
        return _entries.with_values(mask, values.reshape(mask.values().shape))
    ones = _entries.with_values(mask, torch.ones_like(mask.values(), dtype=self.dtype))
    return _like(mask, _times_sparse(self, ones))


@kernel("_sparse_mask_projection", on=(COO,), planned=False)
def project(self: Tensor, mask: Tensor, accumulate_matches: bool = False) -> Tensor:
    """The entries of `self`, each times the number of the mask's there, or times 1 for any."""
    _require_one_shape("sparse_mask", self, mask)
    ones = self._values().new_ones(mask._values().shape)
    matches = _entries.values_at(coo(mask._indices(), ones, mask.shape, False), self._indices())
    values = self._values() * matches if accumulate_matches else self._values()
    values = values.masked_fill(matches == 0, 0)
    return coo(self._indices().clone(), values, self.shape, self.is_coalesced())
