"""Conversions among the strided and the sparse layouts."""

from collections.abc import Sequence
from functools import partial
from math import prod

import torch
from torch import Tensor

from custom_backend.kernels.core.first_error import UNLIMITED
from torch_custom._device.compressed import BLOCKED, BY_ROWS, COMPRESSED_LAYOUTS, Form, form_of
from torch_custom._dispatch.outputs import deliver
from torch_custom._dispatch.registration import COMPRESSED, COO, DENSE, kernel
from torch_custom.ops.core.sparse_tensors import coo
from torch_custom.ops.sparse import _entries
from torch_custom.ops.sparse._entries import Stored
from torch_custom.ops.sparse._indices import (
    by_rows,
    compress,
    distinct_keys,
    sort_keys,
    survey,
)

_SPARSE = (COO, COMPRESSED)


def _nonzero_entries(dense: Tensor, sparse_dim: int) -> tuple[Tensor, Tensor]:
    is_kept = dense != 0
    is_kept = is_kept.flatten(sparse_dim).any(-1) if sparse_dim < dense.dim() else is_kept
    indices = is_kept.nonzero().T.contiguous()
    return indices, _entries.read_at(
        dense, _entries.rows_of(indices), indices.shape[1]
    ).contiguous()


def dense_to_coo(self: Tensor, sparse_dim: int) -> Tensor:
    if not min(self.dim(), 1) <= sparse_dim <= self.dim():
        raise RuntimeError(
            f"dense_to_sparse: sparse_dim argument must be in [{min(self.dim(), 1)},{self.dim()}] range, "
            f"but {sparse_dim} is given"
        )
    return coo(*_nonzero_entries(self, sparse_dim), self.shape, True)


def sparse_to_coo(self: Tensor, sparse_dim: int) -> Tensor:
    if sparse_dim != self.sparse_dim():
        raise RuntimeError(
            f"to_sparse: conversion from {self.sparse_dim()} sparse dimensions to {sparse_dim} is not supported"
        )
    if self.is_sparse:
        return self.clone()
    return coo(*_entries.pairs_of(self), self.shape, self.layout == torch.sparse_csr)


@kernel("_to_sparse.sparse_dim", on=(DENSE, *_SPARSE))
def to_coo(self: Tensor, sparse_dim: int) -> Tensor:
    return (dense_to_coo if self.layout == torch.strided else sparse_to_coo)(self, sparse_dim)


def _from_dense(dense: Tensor, form: Form) -> Tensor:
    if not prod(form.batch):
        raise RuntimeError("to_sparse: Expected product of batch dimensions to be non-zero.")
    (rows, columns), (down, across) = form.sizes[form.order], form.block or (1, 1)
    tiles = dense.reshape(prod(form.batch), rows, down, columns, across, *form.dense)
    tiles = tiles.transpose(2, 3)
    by_lines = tiles if form.layout in BY_ROWS else tiles.transpose(1, 2)
    (matrices, lines, plain), values = _nonzero_entries(by_lines, 3)
    values = values.view(len(values), *form.block, *form.dense)
    lines = torch.add(lines, matrices, alpha=form.sizes[0]) if form.batch else lines
    return _entries.compressed(Stored(lines, plain.clone(), values), form)


def _transposed(stored: Stored, form: Form) -> Tensor:
    """From entries whose lines go the other way."""
    (lines, plain, values), (count, size) = stored, form.sizes
    if form.batch:
        matrices, lines = _entries.unravelled(lines, (prod(form.batch), size))
        plain = torch.add(plain, matrices, alpha=count)
    ordered, order = sort_keys(plain, prod(form.batch) * count)
    moved = (part.index_select(0, order) for part in (lines, values))
    return _entries.compressed(Stored(ordered, *moved), form)


def from_coordinates(indices: list[Tensor], values: Tensor, form: Form) -> Tensor:
    """They may be in any order, and repeats are added up."""
    *batch, rows, columns = indices
    within = []
    if form.block:
        (rows, row), (columns, column) = (
            _entries.unravelled(index, (0, side))
            for index, side in zip((rows, columns), form.block, strict=True)
        )
        within = [row, column]
    sizes = (*form.batch, *form.sizes)
    keys = survey(torch.stack([*batch, *(rows, columns)[form.order]]), sizes).keys
    distinct, slots = distinct_keys(keys, prod(sizes))
    sums = values.new_zeros(len(distinct), *form.block, *form.dense)
    lines, plain = _entries.unravelled(distinct, (0, sizes[-1]))
    return _entries.compressed(
        Stored(lines, plain, _entries.add_at(sums, [slots, *within], values)), form
    )


def _form_for(
    self: Tensor, layout: torch.layout, block: Sequence[int] | None, dense_dim: int
) -> Form:
    batch_dims = self.dim() - 2 - dense_dim
    if self.dim() < 2 and self.layout == torch.strided:
        raise IndexError(f"to_sparse: {layout} needs at least 2 dimensions, but got {self.dim()}")
    if batch_dims < 0 or dense_dim < 0 or (self.is_sparse and batch_dims):
        raise RuntimeError(
            f"to_sparse: conversion to {layout} needs two sparse dimensions, but a {self.layout} tensor "
            f"has {self.dim()} dimensions, of which {dense_dim} are dense"
        )
    form = Form(layout, tuple(self.shape), batch_dims, tuple(block or ()))
    if len(form.block) != 2 * (layout in BLOCKED):
        raise RuntimeError(f"to_sparse: conversion to {layout} cannot take a blocksize of {block}")
    matrix = form.shape[batch_dims : batch_dims + 2]
    if any(side <= 0 or size % side for size, side in zip(matrix, form.block, strict=False)):
        raise RuntimeError(
            f"to_sparse: tensor sparse size {matrix} must be divisible by a positive blocksize, not {form.block}"
        )
    return form


def to_compressed(
    layout: torch.layout,
    self: Tensor,
    blocksize: Sequence[int] | None = None,
    dense_dim: int | None = None,
) -> Tensor:
    if self.layout == torch.strided:
        return _from_dense(self, _form_for(self, layout, blocksize, dense_dim or 0))
    if dense_dim not in (None, self.dense_dim()):
        raise RuntimeError("to_sparse: a sparse tensor's dense_dim cannot be changed")
    old = None if self.is_sparse else form_of(self)
    blocksize = old.block if old and blocksize is None and layout in BLOCKED else blocksize
    form = _form_for(self, layout, blocksize, self.dense_dim())
    form = form._replace(index_dtype=old.index_dtype) if old else form
    if old and old.block == form.block:
        return self.clone() if old == form else _transposed(_entries.stored_in(self, old), form)
    if form.block or old or not self.is_coalesced():
        return from_coordinates(*_entries.coordinates(self), form)
    parts = by_rows(self._indices(), self._values(), form.shape[:2], layout == torch.sparse_csc)
    return _entries.over_parts(*parts, form)


def to_sparse(
    self: Tensor,
    *,
    layout: torch.layout | None = None,
    blocksize: Sequence[int] | None = None,
    dense_dim: int | None = None,
) -> Tensor:
    if layout in COMPRESSED_LAYOUTS:
        return to_compressed(layout, self, blocksize, dense_dim)
    if layout not in (None, torch.sparse_coo) or blocksize is not None:
        raise RuntimeError(
            f"to_sparse: conversion to {layout} with blocksize {blocksize} is not supported"
        )
    if self.layout == torch.strided:
        return dense_to_coo(self, self.dim() - (dense_dim or 0))
    if dense_dim not in (None, self.dense_dim()):
        raise RuntimeError("to_sparse: a sparse tensor's dense_dim cannot be changed")
    return sparse_to_coo(self, self.sparse_dim())


def _to_elements(layout: torch.layout, self: Tensor, dense_dim: int | None = None) -> Tensor:
    return to_compressed(layout, self, None, dense_dim)


kernel("_to_sparse", on=(DENSE, *_SPARSE))(to_sparse)
for _layout in COMPRESSED_LAYOUTS:
    _function = partial(to_compressed if _layout in BLOCKED else _to_elements, _layout)
    _name = f"_to_{str(_layout).removeprefix('torch.')}"
    kernel(_name, on=(DENSE, *_SPARSE))(_function)


@kernel("_to_dense", on=_SPARSE, planned=False)
def to_dense(
    self: Tensor, dtype: torch.dtype | None = None, masked_grad: bool | None = None
) -> Tensor:
    if dtype is not None:
        raise RuntimeError("dtype argument is not supported by sparse_to_dense")
    indices, values = _entries.coordinates(self)
    return _entries.add_at(values.new_zeros(self.shape), indices, values)


@kernel("_coalesce", on=(COO,))
def coalesce(self: Tensor) -> Tensor:
    indices, values, sizes = self._indices(), self._values(), self.shape[: self.sparse_dim()]
    keys, is_coalesced, _ = survey(indices, sizes)
    if is_coalesced:
        return coo(indices.clone(), values.clone(), self.shape, True)
    distinct, slots = distinct_keys(keys, prod(sizes))
    count = distinct.shape[0]
    sums = values.new_zeros(count, *values.shape[1:]).index_add_(0, slots, values)
    if len(sizes) == 1:
        return coo(distinct[None], sums, self.shape, True)
    merged = indices.new_empty(len(sizes), count).index_copy_(1, slots, indices)
    return coo(merged, sums, self.shape, True)


@kernel("_convert_indices_from_coo_to_csr.out")
def row_starts(self: Tensor, size: int, *, out_int32: bool = False) -> Tensor:
    return compress(self.reshape(-1), size, False, out_int32)


@kernel("_convert_indices_from_csr_to_coo.out")
def rows_and_columns(
    starts: Tensor,
    columns: Tensor,
    *,
    out_int32: bool = False,
    transpose: bool = False,
    out: Tensor,
) -> Tensor:
    *batch, count = starts.shape
    form = Form(torch.sparse_csr, (*batch, count - 1, UNLIMITED), len(batch))
    stored = _entries.decompressed(starts, columns, columns, form)
    *indices, rows = _entries.unravelled(stored.lines, (*batch, count - 1))
    pair = (stored.plain, rows) if transpose else (rows, stored.plain)
    return deliver(torch.stack([*indices, *pair]).to(out.dtype), out)
