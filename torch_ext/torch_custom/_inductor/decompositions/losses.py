"""nll_loss, whose gradient needs no scatter, and losses that PyTorch decomposes inexactly."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_custom._inductor.decompositions.indexing import along, gathered
from torch_custom._inductor.decompositions.registry import register_decomposition

aten = torch.ops.aten

_NONE, _MEAN = 0, 1


def _class_weights(
    self: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int
) -> tuple[Tensor, Tensor]:
    """Each target's weight, and its class, which is 0 if it is ignored."""
    counts = target != ignore_index
    classes = torch.where(counts, target, 0).long()
    weights = (
        counts.to(self.dtype)
        if weight is None
        else torch.where(counts, aten._unsafe_index(weight, [classes]), 0)
    )
    return weights, classes


def _is_plain_loss(self: Tensor, target: Tensor, weight: Tensor | None) -> bool:
    return (
        self.dim() == target.dim() + 1 > 1
        and target.dtype == torch.int64
        and self.shape[:1] + self.shape[2:] == target.shape
        and (weight is None or (weight.shape, weight.dtype) == (self.shape[1:2], self.dtype))
        and statically_known_true(self.numel() > 0)
    )


@register_decomposition(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def _nll_loss(
    self: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> Any:
    if not _is_plain_loss(self, target, weight):
        return NotImplemented
    weights, classes = _class_weights(self, target, weight, ignore_index)
    picked = gathered("aten::nll_loss_forward", self, 1, classes.unsqueeze(1)).squeeze(1)
    wide = torch.promote_types(self.dtype, torch.float32)
    losses = torch.where(target != ignore_index, -picked.to(wide) * weights, 0)
    if reduction == _NONE:
        return losses.to(self.dtype), self.new_zeros(())
    total_weight = weights.sum(dtype=wide)
    return (losses.sum() / total_weight if reduction == _MEAN else losses.sum()).to(
        self.dtype
    ), total_weight.to(self.dtype)


@register_decomposition(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def _nll_loss_backward(
    grad: Tensor,
    self: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Any:
    if not _is_plain_loss(self, target, weight):
        return NotImplemented
    weights, _ = _class_weights(self, target, weight, ignore_index)
    sample_grads = -(grad / total_weight if reduction == _MEAN else grad) * weights
    classes = along(torch.arange(self.shape[1], device=self.device), 1, self.dim())
    is_target = (classes == target.unsqueeze(1)) & (target != ignore_index).unsqueeze(1)
    return torch.where(is_target, sample_grads.unsqueeze(1), 0).contiguous()


@register_decomposition(aten.soft_margin_loss_backward.default)
def _soft_margin_loss_backward(
    grad: Tensor, self: Tensor, target: Tensor, reduction: int
) -> Tensor:
    """PyTorch's subtracts 1 from a sigmoid, which cancels where the margin is wide."""
    grad_input = -target * torch.sigmoid(-target * self) * grad
    return grad_input / self.numel() if reduction == _MEAN else grad_input
