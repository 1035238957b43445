"""What every reduction shares: its dimensions and the launch."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from custom_backend.kernels.copy.copy import apart_from
from custom_backend.kernels.core import transfers
from custom_backend.kernels.reductions.reduce import ReductionSpec, run_reduction
from custom_backend.runtime.sizes import cache_by_sizes
from custom_backend.view import Ints, View
from torch_custom._device.memory import host_bytes, view_of
from torch_custom.ops.core import checks

Dims = int | list[int] | Ints | None
NONE, MEAN, SUM = range(3)  # how a loss is reduced
_MAX_DIMS = 64


class Axes(NamedTuple):
    dims: Ints  # wrapped and sorted
    shape: Ints  # of the result
    terms: int  # elements behind each of the result's


def axes_of(self: Tensor, dim: Dims, keepdim: bool, empty_means_all: bool = True) -> Axes:
    if isinstance(dim, int):
        return _axes(self.shape, (dim,), keepdim)
    every = dim is None or (empty_means_all and not dim)
    return _axes(self.shape, None if every else tuple(dim or ()), keepdim)


@cache_by_sizes(4096)
def _axes(shape: Ints, dims: Ints | None, keepdim: bool) -> Axes:
    rank = len(shape)
    if rank > _MAX_DIMS and dims is not None:
        raise RuntimeError(f"only tensors with up to {_MAX_DIMS} dims are supported")
    wrapped = list(range(rank)) if dims is None else [checks.wrap_dim(dim, rank) for dim in dims]
    for dim in wrapped:
        if wrapped.count(dim) > 1:
            raise RuntimeError(f"dim {dim} appears multiple times in the list of dims")
    reduced = tuple(sorted(wrapped)) if rank else ()
    kept = (
        1 if d in reduced else size for d, size in enumerate(shape) if keepdim or d not in reduced
    )
    return Axes(reduced, tuple(kept), prod(shape[dim] for dim in reduced))


def require_terms(op: str, self: Tensor, dim: Dims, axes: Axes) -> None:
    """For reductions that have no identity."""
    if axes.terms:
        return
    if not isinstance(dim, int) and not dim:
        raise RuntimeError(
            f"{op}(): Expected reduction dim to be specified for input.numel() == 0."
        )
    empty = next(d for d in axes.dims if not self.shape[d])
    raise IndexError(f"{op}(): Expected reduction dim {empty} to have non-zero size.")


def reduce_into(
    out: Tensor,
    spec: ReductionSpec,
    sources: Sequence[View],
    axes: Axes,
    p: float = 0,
    q: float = 0,
) -> Tensor:
    target = view_of(out)
    run_reduction(spec, target, [apart_from(target, source) for source in sources], axes.dims, p, q)
    return out


def read_numbers(numbers: Tensor) -> list[float]:
    """Values that decide a result's size or range, in one download."""
    if numbers.dtype == torch.int64 and numbers.numel():
        return [*transfers.read_sizes(view_of(numbers.contiguous()))]
    host = torch.empty(numbers.numel(), dtype=numbers.dtype, device="cpu")
    if len(host):
        transfers.download(host_bytes(host), view_of(numbers.contiguous()), "size")
    return host.tolist()
