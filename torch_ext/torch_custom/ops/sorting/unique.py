"""Distinct elements and slices. Each op reads one size from the device."""

import torch
from torch import Tensor

from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core import checks

_Triple = tuple[Tensor, Tensor, Tensor]


def _check_ordered(self: Tensor) -> None:
    if self.is_complex():
        raise checks.unsupported("unique", self.dtype)


def _starts(differs: Tensor) -> Tensor:
    """From whether each element differs from the one before, which the first lacks."""
    return torch.cat([differs.new_ones(*differs.shape[:-1], 1), differs], -1)


def _runs(rows: Tensor, order: Tensor | None, inverse: bool, counts: bool) -> _Triple:
    """Collapse runs of equal rows. `order` says where each row came from."""
    nothing = rows.new_empty(0, dtype=torch.int64)
    if not rows.size(0):
        return rows.clone(), nothing, nothing.clone()
    count = rows.size(0)
    starts = rows.new_empty(count + 1, dtype=torch.bool).fill_(True)  # the last ends the last run
    if rows.dim() > 1:
        torch.any((rows[1:] != rows[:-1]).flatten(1), 1, out=starts[1:count])
    else:
        torch.ne(rows[1:], rows[:-1], out=starts[1:count])
    firsts = starts.nonzero().squeeze(1)
    runs, lengths = nothing, nothing.clone()
    if inverse:
        runs = torch.cumsum(starts[:count], 0, out=firsts.new_empty(count)) - 1
        if order is not None:
            runs = torch.empty_like(runs).index_copy_(0, order, runs)
    if counts:
        lengths = firsts[1:] - firsts[:-1]
    return rows.index_select(0, firsts[:-1]), runs, lengths


def _of_elements(self: Tensor, sorts: bool, inverse: bool, counts: bool) -> _Triple:
    _check_ordered(self)
    elements, order = self.reshape(-1), None
    if sorts:
        out = (
            elements.new_empty(elements.shape),
            elements.new_empty(elements.shape, dtype=torch.int64),
        )
        elements, order = torch.sort(elements, stable=True, out=out)
    values, runs, lengths = _runs(elements, order, inverse, counts)
    return values, runs.view(self.shape) if inverse else runs, lengths


def _ranks(columns: Tensor) -> Tensor:
    """Each value's place among the distinct ones of its line."""
    values, order = columns.sort(stable=True)
    return torch.empty_like(order).scatter_(
        1, order, _starts(values[:, 1:] != values[:, :-1]).cumsum(1) - 1
    )


def _lexicographic_order(rows: Tensor) -> Tensor:
    """Combines the columns' ranks in pairs, so that wide rows take few sorts."""
    keys = rows.reshape(len(rows), -1).t()
    while len(keys) > 1:
        ranks = _ranks(keys)
        keys = ranks[::2] * len(rows)
        keys[: len(ranks) // 2] += ranks[1::2]
    return keys[0].argsort(stable=True)


def _of_slices(self: Tensor, dim: int, sorts: bool) -> _Triple:
    """Like the CPU, this gives the inverse and the counts whether or not they were asked for."""
    _check_ordered(self)
    if not self.dim():
        raise IndexError(f"Dimension specified as {dim} but tensor has no dimensions")
    rows = self.movedim(dim, 0)
    if 0 in rows.shape[1:]:
        raise RuntimeError(
            "There are 0 sized dimensions, and they aren't selected, so unique cannot be applied"
        )
    order = _lexicographic_order(rows) if sorts and len(rows) else None
    values, runs, lengths = _runs(rows if order is None else rows[order], order, True, True)
    return values.movedim(0, dim), runs, lengths


@kernel("_unique2")
def unique(
    self: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> _Triple:
    return _of_elements(self, True, return_inverse, return_counts)


@kernel("_unique")
def unique_without_counts(
    self: Tensor, sorted: bool = True, return_inverse: bool = False
) -> tuple[Tensor, Tensor]:
    return _of_elements(self, True, return_inverse, False)[:2]


@kernel("unique_dim")
def unique_dim(self: Tensor, dim: int, *_: bool) -> _Triple:
    return _of_slices(self, dim, True)


@kernel("unique_dim_consecutive")
def unique_dim_consecutive(self: Tensor, dim: int, *_: bool) -> _Triple:
    return _of_slices(self, dim, False)


@kernel("unique_consecutive")
def unique_consecutive(
    self: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> _Triple:
    if dim is None or (dim == 0 and self.dim() == 1):
        return _of_elements(self, False, return_inverse, return_counts)
    return _of_slices(self, dim, False)
