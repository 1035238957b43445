"""Distances between all pairs of rows, without a tensor of their differences."""

import math

import torch
from torch import Tensor

from custom_backend.kernels.reductions.reduce import ReductionSpec
from torch_custom._device.memory import view_of
from torch_custom._dispatch.placement import same_device
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core.dtypes import FLOATS, require_dtype
from torch_custom.ops.reductions._reduction import axes_of, reduce_into
from torch_custom.ops.reductions.var_norm import norm_into

_FEW_ROWS = 2  # of x1, which do not pay for a copy of x2
# The derivative of a distance d with respect to one coordinate a, times its gradient c.
_SIGN = "((a > b) - (a < b))"
_GRADIENTS = {
    0: "0",
    1: f"c * {_SIGN}",
    2: "d == 0 ? 0 : c * ((a - b) / d)",
    math.inf: f"fabs(a - b) == d ? c * {_SIGN} : 0",
}
_GENERAL_GRADIENT = f"d == 0 || a == b ? 0 : c * {_SIGN} * pow(fabs(a - b) / d, p - 1)"


def _pairs(x1: Tensor, x2: Tensor, p: float) -> list[Tensor]:
    """Both as batch x rows of x1 x rows of x2 x columns."""
    same_device(x1, x2)
    if min(x1.dim(), x2.dim()) < 2 or x1.shape[-1] != x2.shape[-1]:
        raise RuntimeError(
            "cdist needs at least 2D tensors with the same number of columns, but got "
            f"{list(x1.shape)} and {list(x2.shape)}"
        )
    if not x1.is_floating_point() or x1.dtype != x2.dtype:
        raise RuntimeError(
            f"cdist needs one floating-point dtype, but got {x1.dtype} and {x2.dtype}"
        )
    require_dtype("cdist", x1.dtype, FLOATS)
    if not p >= 0:
        raise RuntimeError("cdist only supports non-negative p values")
    return list(torch.broadcast_tensors(x1.unsqueeze(-2), x2.unsqueeze(-3)))


@kernel("_cdist_forward")
def cdist(x1: Tensor, x2: Tensor, p: float, compute_mode: int | None) -> Tensor:
    if compute_mode not in (None, 0, 1, 2):
        raise RuntimeError(f"possible modes: 0, 1, 2, but was: {compute_mode}")
    if x2.dim() > 1 and x1.shape[-2:-1] > (_FEW_ROWS,):
        x2 = x2.mT.contiguous().mT  # neighbouring distances then read neighbouring elements
    pairs = _pairs(x1, x2, p)
    axes = axes_of(pairs[0], -1, False)
    if not axes.terms:
        return x1.new_zeros(axes.shape)
    sources = [view_of(tensor) for tensor in pairs]
    return norm_into(x1.new_empty(axes.shape), p, x1.dtype, sources, axes, "(a - b)")


@kernel("_cdist_backward")
def cdist_backward(grad: Tensor, x1: Tensor, x2: Tensor, p: float, cdist: Tensor) -> Tensor:
    same_device(grad, x1, cdist)
    pairs = _pairs(x1, x2, p)
    if not pairs[0].numel():  # the CPU's is then not broadcast
        return torch.zeros_like(x1)
    pairs += [tensor.reshape(*pairs[0].shape[:-1], 1) for tensor in (grad, cdist)]
    axes, sources = axes_of(pairs[0], -2, False), [view_of(tensor) for tensor in pairs]
    wide = sources[0].dtype.widened
    spec = ReductionSpec("sum", wide, (wide,) * 4, _GRADIENTS.get(p, _GENERAL_GRADIENT))
    return reduce_into(x1.new_empty(axes.shape), spec, sources, axes, p)


def _above_diagonal(self: Tensor) -> Tensor:
    if self.dim() != 2:
        raise RuntimeError(f"pdist only supports 2D tensors, got: {self.dim()}D")
    rows = torch.arange(len(self), device=self.device)
    return rows.unsqueeze(1) < rows


@kernel("_pdist_forward")
def pdist(self: Tensor, p: float = 2) -> Tensor:
    return cdist(self, self, p, None).masked_select(_above_diagonal(self))


@kernel("_pdist_backward")
def pdist_backward(grad: Tensor, self: Tensor, p: float, pdist: Tensor) -> Tensor:
    above = _above_diagonal(self)
    halves = [
        tensor.new_zeros(above.shape).masked_scatter_(above, tensor) for tensor in (grad, pdist)
    ]
    grad, distances = (half + half.t() for half in halves)
    return cdist_backward(grad, self, self, p, distances)
