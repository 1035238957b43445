"""Sorting, and the order statistics that follow from it. Ties keep their original order."""

import math
from functools import partial

import torch
from torch import Tensor

from custom_backend.kernels.copy.copy import apart_from
from custom_backend.kernels.sorting.sort import sort_first_k
from torch_custom._device.memory import view_of
from torch_custom._dispatch.outputs import result_for
from torch_custom._dispatch.placement import no_overlap
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core import checks
from torch_custom.ops.core.dtypes import ORDERED, REALS, require_dtype
from torch_custom.ops.reductions._reduction import axes_of, require_terms

_Pair = tuple[Tensor, Tensor]
_SORTABLE = (*ORDERED, torch.uint16, torch.uint32, torch.uint64)


def _first_k(
    self: Tensor,
    count: int,
    dim: int,
    descending: bool,
    values: Tensor | None,
    indices: Tensor | None,
) -> _Pair:
    source = view_of(self)
    shape = tuple([count if d == dim else size for d, size in enumerate(source.sizes)])
    values = result_for(self, shape, self.dtype, values)
    indices = result_for(self, shape, torch.int64, indices)
    no_overlap(values, self, in_step=True)
    targets = view_of(values), view_of(indices)
    sort_first_k(*targets, apart_from(targets[0], apart_from(targets[1], source)), dim, descending)
    return values, indices


def _line(self: Tensor, dim: int) -> tuple[int, int]:
    """The wrapped dimension, and its length."""
    dim = checks.wrap_dim(dim, self.dim())
    return dim, self.shape[dim] if self.dim() else 1


@kernel("sort.values_stable")
def sort(
    self: Tensor,
    *,
    stable: bool | None,
    dim: int = -1,
    descending: bool = False,
    values: Tensor,
    indices: Tensor,
) -> _Pair:
    dim, length = _line(self, dim)
    if self.is_complex():
        raise ValueError("Sort currently does not support complex dtypes.")
    require_dtype("sort", self.dtype, _SORTABLE)
    return _first_k(self, length, dim, descending, values, indices)


@kernel("topk.values")
def topk(
    self: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    *,
    values: Tensor,
    indices: Tensor,
) -> _Pair:
    dim, length = _line(self, dim)
    if not 0 <= k <= length:
        raise RuntimeError("selected index k out of range")
    if self.dtype not in REALS:
        raise RuntimeError(f"topk does not support {self.dtype}")
    return _first_k(self, k, dim, largest, values, indices)


def _sorted_lines(op: str, self: Tensor, dim: int, count: int | None = None) -> _Pair:
    """The first `count` of each line, with `dim` moved last."""
    require_terms(op, self, dim, axes_of(self, dim, False))
    lines = torch.atleast_1d(self.movedim(dim, -1))
    return _first_k(lines, count or lines.shape[-1], lines.dim() - 1, False, None, None)


def _select_rank(
    self: Tensor, dim: int, keepdim: bool, lines: _Pair, rank: Tensor | int, outs: dict[str, Tensor]
) -> _Pair:
    """The value and the index at each line's `rank`."""
    shape = axes_of(self, dim, keepdim).shape
    values = result_for(self, shape, self.dtype, outs.get("values"))
    indices = result_for(self, shape, torch.int64, outs.get("indices"))
    for out, line in zip((values, indices), lines, strict=True):
        picked = line[..., rank] if isinstance(rank, int) else line.gather(-1, rank)
        out.copy_(picked.reshape(shape))
    return values, indices


@kernel("kthvalue.values")
def kthvalue(self: Tensor, k: int, dim: int = -1, keepdim: bool = False, **outs: Tensor) -> _Pair:
    dim, length = _line(self, dim)
    if length and not 1 <= k <= length:
        raise RuntimeError(f"kthvalue(): selected number k out of range for dimension {dim}")
    require_dtype("kthvalue", self.dtype, REALS)
    no_overlap(outs["values"], self)
    return _select_rank(self, dim, keepdim, _sorted_lines("kthvalue", self, dim, k), k - 1, outs)


def _median(
    skips_nan: bool, self: Tensor, dim: int, keepdim: bool = False, **outs: Tensor
) -> _Pair:
    dim, length = _line(self, dim)
    require_dtype("median", self.dtype, REALS)
    lines, middle = _sorted_lines("median", self, dim), (length - 1) // 2
    if not self.is_floating_point():
        return _select_rank(self, dim, keepdim, lines, middle, outs)
    numbers = (lines[0] == lines[0]).sum(-1, keepdim=True)  # NaNs follow them
    rank, applies = ((numbers - 1) // 2, numbers > 0) if skips_nan else (numbers, numbers < length)
    return _select_rank(self, dim, keepdim, lines, rank.where(applies, middle), outs)


def _median_of_all(skips_nan: bool, self: Tensor) -> Tensor:
    if not self.numel():
        return torch.full((), math.nan, device="cpu").to(self.dtype).to(self.device)
    return _median(skips_nan, self.reshape(-1), 0)[0]


for _op, _skips_nan in (("median", False), ("nanmedian", True)):
    kernel(f"{_op}.dim_values")(partial(_median, _skips_nan))
    kernel(_op)(partial(_median_of_all, _skips_nan))


@kernel("mode", "mode.values")
def mode(self: Tensor, dim: int = -1, keepdim: bool = False, **outs: Tensor) -> _Pair:
    """The smallest of the commonest values, where it last occurs."""
    dim, length = _line(self, dim)
    require_dtype("mode", self.dtype, ORDERED)
    if outs:
        for name, dtype in (("values", self.dtype), ("indices", torch.int64)):
            if (found := outs[name].dtype) != dtype:
                raise RuntimeError(f"expected scalar type {dtype} but got {found} for {name}")
        no_overlap(outs["values"], self, in_step=True)
    lines = _sorted_lines("mode", self, dim)
    ranks = torch.arange(length, device=self.device)
    starts = torch.zeros_like(lines[1])
    starts[..., 1:] = (lines[0][..., 1:] != lines[0][..., :-1]) * ranks[1:]
    rank = (ranks - starts.cummax(-1).values).argmax(-1, keepdim=True)
    return _select_rank(self, dim, keepdim, lines, rank, outs)
