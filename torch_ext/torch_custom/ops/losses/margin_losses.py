"""The multi-class margin losses. Their targets are checked like any index."""

import torch
from torch import Tensor

from custom_backend.dtypes import BOOL
from custom_backend.kernels.core.bounds import BoundsCheck, CheckedOp, ErrorSpec
from custom_backend.kernels.indexing.indices import run_bounds_check
from custom_backend.kernels.reductions.reduce import ReductionSpec
from torch_custom._device.memory import view_of
from torch_custom._dispatch.placement import same_device
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core import checks
from torch_custom.ops.core.dtypes import FLOATS, require_dtype
from torch_custom.ops.losses._class_losses import check_companions, check_weight
from torch_custom.ops.reductions._reduction import MEAN, NONE, axes_of, reduce_into

_BAD_MARGIN_TARGET = ErrorSpec(
    RuntimeError, "target out of range: {value}, with {size} classes", "target"
)


def _margin_scores(op: str, self: Tensor) -> Tensor:
    """A row for each sample, in the dtype of the arithmetic."""
    if self.dim() > 2 or (self.dim() and not self.shape[-1]):
        raise RuntimeError(
            "Expected non-empty vector or matrix with optional 0-dim batch size, but got: "
            f"{list(self.shape)}"
        )
    require_dtype(op, self.dtype, FLOATS)
    return torch.atleast_2d(self).to(torch.promote_types(self.dtype, torch.float32))


def _check_margin_targets(op: str, target: Tensor, low: int, classes: int) -> None:
    if target.dtype != torch.int64:
        raise RuntimeError(f"expected scalar type Long but found {checks.type_name(target.dtype)}")
    values = view_of(target)
    with values.device.lock, CheckedOp(values.device, f"aten::{op}") as check:
        run_bounds_check(check, BoundsCheck(values, low, classes, _BAD_MARGIN_TARGET))


def _over_samples(losses: Tensor, reduction: int, batched: bool) -> Tensor:
    if reduction == NONE and batched:
        return losses
    return losses.mean() if reduction == MEAN else losses.sum()


def _per_sample(grad: Tensor, scores: Tensor, reduction: int) -> Tensor:
    """A column of the gradients of each sample's sum over classes."""
    samples, classes = scores.shape
    if grad.numel() != (samples if reduction == NONE else 1):
        raise RuntimeError(f"A grad_output of shape {list(grad.shape)} does not fit the loss")
    return grad.reshape(-1, 1).to(scores.dtype) / (classes * (samples if reduction == MEAN else 1))


def _hinges(
    self: Tensor, target: Tensor, p: float, margin: float, weight: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | int]:
    """How far each other class intrudes on the target's margin, the targets, and their weights."""
    same_device(self, target, weight)
    if isinstance(p, complex) or not 1 <= p < 3:
        raise RuntimeError("only p == 1 and p == 2 supported")
    scores = _margin_scores("multi_margin_loss", self)
    if target.dim() > 1 or target.numel() != len(scores):
        raise RuntimeError(
            f"inconsistent target size, expected {len(scores)} but got {list(target.shape)}"
        )
    check_weight(weight, scores.shape[1])
    check_companions("multi_margin_loss", self, weight)
    _check_margin_targets("multi_margin_loss", target, 0, scores.shape[1])
    column = target.reshape(-1, 1)
    hinges = margin - scores.gather(1, column) + scores
    hinges = hinges.where(hinges > 0, 0).scatter_(1, column, 0)
    return hinges, column, 1 if weight is None else weight.reshape(-1)[column]


@kernel("multi_margin_loss", "multi_margin_loss.out", checked=True)
def multi_margin_loss(
    self: Tensor,
    target: Tensor,
    p: float = 1,
    margin: float = 1,
    weight: Tensor | None = None,
    reduction: int = MEAN,
) -> Tensor:
    hinges, _, factors = _hinges(self, target, p, margin, weight)
    losses = ((hinges if int(p) == 1 else hinges * hinges) * factors).mean(1)
    return _over_samples(losses, reduction, target.dim() > 0).to(self.dtype)


@kernel("multi_margin_loss_backward", "multi_margin_loss_backward.grad_input", checked=True)
def multi_margin_loss_backward(
    grad_output: Tensor,
    self: Tensor,
    target: Tensor,
    p: float,
    margin: float,
    weight: Tensor | None = None,
    reduction: int = MEAN,
) -> Tensor:
    hinges, column, factors = _hinges(self, target, p, margin, weight)
    grad_scores = ((hinges > 0).to(hinges.dtype) if int(p) == 1 else 2 * hinges) * factors
    grad_scores.scatter_(1, column, -grad_scores.sum(1, keepdim=True))
    grad = grad_scores * _per_sample(grad_output, hinges, reduction)
    return grad.reshape(self.shape).to(self.dtype)


def _label_pairs(self: Tensor, target: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The scores, how often each class is a label, and both again for each label and each class."""
    same_device(self, target)
    scores = _margin_scores("multilabel_margin_loss", self)
    if torch.atleast_1d(target).shape != torch.atleast_1d(self).shape:
        raise RuntimeError(
            f"inconsistent target size: {list(target.shape)} for input of size: {list(self.shape)}"
        )
    _check_margin_targets("multilabel_margin_loss", target, -1, scores.shape[1])
    labels = target.reshape(scores.shape)
    listed = (labels < 0).cumsum(1) == 0  # the first -1 ends a sample's labels
    uses = torch.zeros_like(scores).scatter_add_(1, labels * listed, listed.to(scores.dtype))
    square = scores.unsqueeze(2).expand(-1, -1, scores.shape[1])
    return scores, uses, [square, uses.unsqueeze(2), scores.unsqueeze(1), uses.unsqueeze(1)]


def _sum_over_pairs(pairs: list[Tensor], term: str, dims: tuple[int, ...]) -> Tensor:
    """Sums `term` where the label with score a and b uses is intruded on by a class with score c."""
    sources, axes = [view_of(tensor) for tensor in pairs], axes_of(pairs[0], dims, False)
    wide = sources[0].dtype
    spec = ReductionSpec(
        "sum", wide, (wide, wide, wide, BOOL), f"(b > 0) & !d & (1 - a + c > 0) ? {term} : 0"
    )
    return reduce_into(pairs[0].new_empty(axes.shape), spec, sources, axes)


@kernel("multilabel_margin_loss_forward", "multilabel_margin_loss_forward.output", checked=True)
def multilabel_margin_loss(
    self: Tensor,
    target: Tensor,
    reduction: int,
) -> tuple[Tensor, Tensor]:
    scores, uses, pairs = _label_pairs(self, target)
    losses = _sum_over_pairs(pairs, "b * (1 - a + c)", (1, 2)) / scores.shape[1]
    loss = _over_samples(losses, reduction, self.dim() > 1).to(self.dtype)
    is_label = (uses > 0).reshape(target.shape).to(self.dtype)
    return loss, is_label


@kernel(
    "multilabel_margin_loss_backward", "multilabel_margin_loss_backward.grad_input", checked=True
)
def multilabel_margin_loss_backward(
    grad_output: Tensor,
    self: Tensor,
    target: Tensor,
    reduction: int,
    is_target: Tensor,
) -> Tensor:
    scores, _, pairs = _label_pairs(self, target)
    grad_scores = _sum_over_pairs(pairs, "b", (1,)) - _sum_over_pairs(pairs, "b", (2,))
    grad = grad_scores * _per_sample(grad_output, scores, reduction)
    return grad.reshape(self.shape).to(self.dtype)
