"""Reductions that Inductor would lower more slowly, or otherwise than eager mode."""

from collections.abc import Sequence
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch._refs.linalg import vector_norm
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_custom._compat.private import OpOverload
from torch_custom._inductor.decompositions.registry import DECOMPOSITIONS, register_decomposition
from torch_custom.ops.core.dtypes import FLOATS
from torch_custom.ops.fusion.moments import moments

aten = torch.ops.aten
_NONE, _MEAN = 0, 1


def has_floats(tensor: Tensor) -> bool:
    return tensor.dtype in FLOATS and statically_known_true(tensor.numel() > 0)


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _bounded_sum(terms: Tensor, dim: int) -> Tensor:
    """For a sum that cannot overflow, such as a weighted mean, and so needs no wider dtype."""
    return torch.ops.prims.sum(terms, [dim % terms.dim()]).unsqueeze(dim)


def _exps(self: Tensor, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """The exponents, their powers and the sum of those."""
    wide = widened(self).contiguous()
    shifted = wide - wide.amax(dim, keepdim=True)
    exps = shifted.exp()
    return shifted, exps, _bounded_sum(exps, dim)


@register_decomposition(aten._softmax.default)
def _softmax(self: Tensor, dim: int, half_to_float: bool) -> Any:
    """One division for each row, as in the eager kernel."""
    if not (has_floats(self) and self.dim()):
        return NotImplemented
    _, exps, total = _exps(self, dim)
    result = exps * total.reciprocal()
    return result if half_to_float else result.to(self.dtype)


@register_decomposition(aten._log_softmax.default)
def _log_softmax(self: Tensor, dim: int, half_to_float: bool) -> Any:
    if not (has_floats(self) and self.dim()):
        return NotImplemented
    shifted, _, total = _exps(self, dim)
    result = shifted - total.log()
    return result if half_to_float else result.to(self.dtype)


@register_decomposition(aten._softmax_backward_data.default)
def _softmax_backward(grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> Any:
    """The eager kernel's formula. PyTorch's rounds two products before they cancel."""
    if not (has_floats(output) and output.dim()):
        return NotImplemented
    grad, output = widened(grad).contiguous(), widened(output).contiguous()
    return (output * (grad - _bounded_sum(grad * output, dim))).to(input_dtype)


def _axes(self: Tensor, dim: Sequence[int] | None) -> list[int]:
    return sorted({axis % self.dim() for axis in dim or range(self.dim())}) if self.dim() else []


def _shaped(statistic: Tensor, dims: list[int], keepdim: bool, dtype: torch.dtype) -> Tensor:
    return (statistic if keepdim or not dims else statistic.squeeze(dims)).to(dtype)


def _std_var(
    name: str,
    self: Tensor,
    dim: Sequence[int] | None = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> Any:
    """In two passes, which is accurate, and quicker than Welford's method while a row is in a cache."""
    if not has_floats(self) or isinstance(correction, torch.SymInt | torch.SymFloat):
        return NotImplemented
    dims = _axes(self, dim)
    found = moments(widened(self), dims, True, 1 if correction is None else correction, 0)
    mean, variance, deviation = (_shaped(part, dims, keepdim, self.dtype) for part in found[:3])
    std_or_var = deviation if name.startswith("std") else variance
    return (std_or_var, mean) if name.endswith("mean") else std_or_var


for _name in ("var", "std", "var_mean", "std_mean"):
    DECOMPOSITIONS[getattr(aten, _name).correction] = partial(_std_var, _name)


@register_decomposition(aten.linalg_vector_norm.default)
def _vector_norm(
    self: Tensor,
    ord: float = 2,
    dim: list[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Any:
    """The eager kernel keeps the powers of other orders in range."""
    if not has_floats(self) or ord not in (0, 1, 2, inf, -inf):
        return NotImplemented
    if ord != 2:
        return vector_norm(self, ord, dim, keepdim, dtype=dtype)
    dims, dtype = _axes(self, dim), dtype or self.dtype
    return _shaped(moments(widened(self.to(dtype)), dims, False, None, 0)[2], dims, keepdim, dtype)


@register_decomposition(aten.mse_loss.default)
def _mse_loss(self: Tensor, target: Tensor, reduction: int = _MEAN) -> Any:
    if not (has_floats(self) and has_floats(target)):
        return NotImplemented
    errors, dtype = widened(self) - widened(target), torch.result_type(self, target)
    if reduction == _NONE:
        return (errors * errors).to(dtype)
    dims = _axes(errors, None)
    total = moments(errors, dims, False, 0 if reduction == _MEAN else None, 0)[1]
    return _shaped(total, dims, False, dtype)


def _any(op: OpOverload, self: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Bytes give bytes, which Inductor forgets."""
    return op(self != 0, *args, **kwargs).byte() if self.dtype == torch.uint8 else NotImplemented


def _arg_reduce(op: OpOverload, self: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """Inductor would count positions in the order of memory."""
    if dim is not None or self.dim() < 2:
        return NotImplemented
    return op(self.flatten(), 0).view([1] * self.dim() if keepdim else [])


DECOMPOSITIONS.update(
    {op: partial(_arg_reduce, op) for op in (aten.argmax.default, aten.argmin.default)}
)
DECOMPOSITIONS.update(
    {op: partial(_any, op) for op in (aten.any.default, aten.any.dim, aten.any.dims)}
)
