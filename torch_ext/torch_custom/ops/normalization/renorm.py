"""Ops that rescale slices by their norms."""

import torch
from torch import Tensor
from torch.linalg import vector_norm

from torch_custom._compat.installed_cpu import dtype_refusal
from torch_custom._dispatch.placement import no_overlap, same_device
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core import checks
from torch_custom.ops.core.dtypes import FLOATS, INEXACT, require_dtype

_MARGIN = 1e-7  # keeps a shrunken slice's norm below the limit


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _other_dims(tensor: Tensor, dim: int) -> list[int]:
    """For `tensor.unsqueeze(-1)`, so that the list is never empty, which would mean all."""
    dim = checks.wrap_dim(dim, tensor.dim())
    return [d for d in range(tensor.dim() + 1) if d != dim]


def _slice_norms(tensor: Tensor, order: float, dim: int) -> Tensor:
    dims, wide = _other_dims(tensor, dim), torch.promote_types(tensor.dtype, torch.float32)
    return vector_norm(tensor.unsqueeze(-1), order, dims, keepdim=True, dtype=wide).squeeze(-1)


def _scales(tensor: Tensor, order: float, dim: int, limit: float) -> Tensor:
    """What brings each slice's norm within the limit, in float32 or wider."""
    norms = _slice_norms(tensor, order, dim)
    return (limit / (norms + _MARGIN)).where(norms > limit, 1)


@kernel("renorm.out")
def renorm(self: Tensor, p: float, dim: int, maxnorm: float, *, out: Tensor) -> Tensor:
    if isinstance(p, complex) or not p > 0:
        raise RuntimeError("renorm: p must be real-valued and positive")
    if isinstance(maxnorm, complex) or not maxnorm >= 0:
        raise RuntimeError(f"renorm: expected maxnorm to be >= 0 but got {maxnorm}")
    if self.dim() < 2:
        raise RuntimeError(
            f"renorm: input needs at least 2 dimensions, got {self.dim()} dimensions"
        )
    if self.dtype not in INEXACT:
        text = f"renorm: Expected a floating point or complex input, got {self.dtype}"
        raise dtype_refusal(text, torch.linalg.vector_norm, self.dtype)
    no_overlap(out, self, in_step=True)
    return torch.mul(self, _scales(self, p, dim, maxnorm), out=out)


@kernel("embedding_renorm_")
def embedding_renorm_(self: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    same_device(self, indices)
    if self.dim() != 2 or indices.dtype not in checks.INDEX_DTYPES:
        raise RuntimeError("embedding_renorm_ needs a 2-D weight and Long or Int indices")
    rows = indices.reshape(-1)  # a repeated row is given the same values each time
    # index_select refuses negative ids, as the lookup that follows will, before a row has changed.
    picked = self.index_select(0, rows)
    return self.index_put_((rows,), picked.mul_(_scales(picked, norm_type, 0, max_norm)))


@kernel("_weight_norm_interface")
def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    require_dtype("weight_norm", v.dtype, FLOATS)
    wide = _widened(v)
    norms = _slice_norms(wide, 2, dim)
    return (wide * (g.reshape(norms.shape) / norms)).to(v.dtype), norms.reshape(g.shape)


@kernel("_weight_norm_interface_backward")
def weight_norm_backward(
    grad_w: Tensor, saved_v: Tensor, saved_g: Tensor, saved_norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    grad, dims = _widened(grad_w), _other_dims(saved_v, dim)
    shape = [1 if d in dims else size for d, size in enumerate(saved_v.shape)]
    g, norms = saved_g.reshape(shape), saved_norms.reshape(shape)
    direction = _widened(saved_v) / norms
    along = (grad * direction).unsqueeze(-1).sum(dims, keepdim=True).squeeze(-1)
    grad_v = g / norms * (grad - direction * along)
    return grad_v.to(saved_v.dtype), along.reshape(saved_g.shape).to(saved_g.dtype)
