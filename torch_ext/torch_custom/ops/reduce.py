"""Sums, extremes and truth tests over any dimensions."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from custom_backend.kernels.copy import apart_from, fill
from custom_backend.kernels.reduce import reduce
from torch_custom._memory import DTYPES, TORCH_DTYPES, view_of
from torch_custom.ops import _checks
from torch_custom.ops._outputs import output
from torch_custom.ops._registry import kernel
from torch_custom.ops._scalars import element_bytes, identity_of


def _reduce(
    name: str, self: Tensor, dims: Sequence[int], keepdim: bool, via: torch.dtype, out: Tensor
) -> Tensor:
    """Join along `dims`, converting each element to `via` first."""
    device = _checks.same_device(self, out)
    wrapped = [_checks.wrap_dim(dim, self.dim()) for dim in dims]
    for dim in wrapped:
        if wrapped.count(dim) > 1:
            raise RuntimeError(f"dim {dim} appears multiple times in the list of dims")
    kept = [dim for dim in range(self.dim()) if dim not in wrapped]
    sizes = [size if dim in kept else 1 for dim, size in enumerate(self.shape)]
    out = output(out, tuple(sizes if keepdim else (sizes[dim] for dim in kept)), out.dtype, device)
    _checks.writable(out)
    target = view_of(out)
    if not keepdim:
        strides = dict(zip(kept, target.strides, strict=True))
        target = target.shaped(sizes, [strides.get(dim, 0) for dim in range(self.dim())])
    identity = identity_of(name, via)
    if self.numel():
        start = element_bytes(identity, TORCH_DTYPES[DTYPES[via].widened])
        reduce(target, apart_from(target, view_of(self)), name, start, DTYPES[via])
    else:
        fill(target, element_bytes(identity, out.dtype))
    return out


def _every_dim(self: Tensor) -> range:
    return range(self.dim())


@kernel("sum.IntList_out")
def sum_(
    self: Tensor,
    dim: list[int] | None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor,
) -> Tensor:
    if dtype not in (None, out.dtype):
        raise RuntimeError(
            f"Expected out tensor to have dtype {dtype}, but got {out.dtype} instead"
        )
    return _reduce("sum", self, dim or _every_dim(self), keepdim, out.dtype, out)


def _extreme(
    name: str,
    self: Tensor,
    dim: Sequence[int] = (),
    keepdim: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    if out is None:
        out = self.new_empty(())
    if out.dtype != self.dtype:
        raise RuntimeError(
            f"Expected the dtype for input and out to match, but got {self.dtype} and {out.dtype}"
        )
    if self.numel() == 0 and not dim:
        raise RuntimeError(
            f"{name}(): Expected reduction dim to be specified for input.numel() == 0."
        )
    for each in dim:
        if self.dim() and self.shape[_checks.wrap_dim(each, self.dim())] == 0:
            raise IndexError(f"{name}(): Expected reduction dim {each} to have non-zero size.")
    if self.is_complex():
        raise _checks.unsupported(name, self.dtype)
    return _reduce(name, self, dim or _every_dim(self), keepdim, self.dtype, out)


def _truth(
    name: str,
    self: Tensor,
    dim: int | list[int] | None = None,
    keepdim: bool = False,
    *,
    out: Tensor,
) -> Tensor:
    if out.dtype not in (torch.bool, torch.uint8):
        raise RuntimeError(
            f"any and all only support a bool tensor for the result, got: {out.dtype}"
        )
    dims = _every_dim(self) if dim is None else [dim] if isinstance(dim, int) else dim
    return _reduce(name, self, dims, keepdim, torch.bool, out)


kernel("amax.out", "max", "max.unary_out")(partial(_extreme, "amax"))
kernel("amin.out", "min", "min.unary_out")(partial(_extreme, "amin"))
kernel("any.out", "any.dims_out", "any.all_out")(partial(_truth, "amax"))
kernel("all.out", "all.dims_out", "all.all_out")(partial(_truth, "amin"))


@kernel("equal")
def equal(self: Tensor, other: Tensor) -> bool:
    _checks.same_device(self, other)
    return self.shape == other.shape and (self.numel() == 0 or bool((self == other).all()))
