"""Factories and concatenation, whose decompositions in PyTorch lose a dtype or some precision."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch._refs import arange, flip
from torch.fx.experimental.symbolic_shapes import guard_or_false

from torch_custom._inductor.decompositions.registry import register_decomposition

aten = torch.ops.aten


@register_decomposition(aten.cat.default)
def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    """An empty operand adds no elements, but takes part in type promotion."""
    dtype = reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    parts = [part for part in tensors if not guard_or_false(part.numel() == 0)]
    if not parts or (len(parts) == len(tensors) and all(part.dtype == dtype for part in parts)):
        return NotImplemented
    return aten.cat.default([part.to(dtype) for part in parts], dim)


@register_decomposition(aten.arange.start_step)
def _arange(*limits: Any, **options: Any) -> Any:
    """The eager kernel takes fractional steps in the widest float."""
    is_whole = all(isinstance(limit, int | torch.SymInt) for limit in limits)
    return arange(*limits, **options) if is_whole else NotImplemented


@register_decomposition(aten.flip.default)
def _flip(x: Tensor, dims: Sequence[int]) -> Any:
    """The lowering of torch 2.11 fails on a 0-dim tensor."""
    return flip(x, list(dims)) if x.dim() else x.clone()
