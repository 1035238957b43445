"""Reductions that Inductor would lower more slowly, or otherwise than eager mode."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_custom._compat.private import OpOverload
from torch_custom._inductor.decompositions.own import OWN, own

aten = torch.ops.aten


@own(aten._softmax.default)
def _softmax(self: Tensor, dim: int, half_to_float: bool) -> Any:
    """One division for each row, as in the eager kernel."""
    if not self.is_floating_point() or not statically_known_true(self.numel() > 0):
        return NotImplemented
    wide = self.to(torch.promote_types(self.dtype, torch.float32)).contiguous()
    powers = (wide - wide.amax(dim, keepdim=True)).exp()
    result = powers * powers.sum(dim, keepdim=True).reciprocal()
    return result if half_to_float else result.to(self.dtype)


@own(aten.var_mean.correction)
def _var_mean(
    self: Tensor,
    dim: Sequence[int] | None = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> Any:
    """In two passes, which is accurate, and quicker than Welford's method while a row is in a cache."""
    if not self.is_floating_point() or not statically_known_true(self.numel() > 0):
        return NotImplemented
    dims = list(dim or range(self.dim()))
    wide = self.to(torch.promote_types(self.dtype, torch.float32))
    mean = wide.mean(dims, keepdim=True)
    deviation = wide - mean
    freedom = torch.sym_max(
        self.numel() // mean.numel() - (1 if correction is None else correction), 0
    )
    variance = (deviation * deviation).sum(dims, keepdim=keepdim) / freedom
    return variance.to(self.dtype), mean.view(variance.shape).to(self.dtype)


@own(aten.var.correction)
def _var(*args: Any, **kwargs: Any) -> Any:
    found = _var_mean(*args, **kwargs)
    return found if found is NotImplemented else found[0]


def _any(op: OpOverload, self: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Bytes give bytes, which Inductor forgets."""
    return op(self != 0, *args, **kwargs).byte() if self.dtype == torch.uint8 else NotImplemented


def _search(op: OpOverload, self: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """Inductor would count positions in the order of memory."""
    if dim is not None or self.dim() < 2:
        return NotImplemented
    return op(self.flatten(), 0).view([1] * self.dim() if keepdim else [])


OWN.update({op: partial(_search, op) for op in (aten.argmax.default, aten.argmin.default)})
OWN.update({op: partial(_any, op) for op in (aten.any.default, aten.any.dim, aten.any.dims)})
