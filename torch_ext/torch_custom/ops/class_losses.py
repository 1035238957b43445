"""Losses whose targets are class numbers, which are checked like any index."""

from functools import partial

import torch
from torch import Tensor

from custom_backend.bounds import Check, Complaint, Rule
from custom_backend.dtypes import BOOL, INT64
from custom_backend.kernels import likelihood
from custom_backend.kernels.copy import apart_from, copy, fill_zero
from custom_backend.kernels.indices import check_rule
from custom_backend.kernels.library import longs
from custom_backend.kernels.pointwise import Formula, apply
from custom_backend.kernels.reduce import Fold, run_fold
from custom_backend.kernels.rows import with_last
from custom_backend.view import Constant, View, scratch
from torch_custom._memory import view_of
from torch_custom.ops import _checks
from torch_custom.ops._dtypes import FLOATS, require_dtype
from torch_custom.ops._reductions import MEAN, NONE, axes_of, deliver_checked, fold_into, result_for
from torch_custom.ops._registry import kernel

_BAD_TARGET = Complaint(IndexError, "Target {value} is out of bounds.")
_BAD_MARGIN_TARGET = Complaint(RuntimeError, "target out of range: {value}, with {size} classes")


def _check_companions(op: str, self: Tensor, *others: Tensor | None) -> None:
    require_dtype(op, self.dtype, FLOATS)
    for one in others:
        if one is not None and one.dtype != self.dtype:
            raise RuntimeError(
                f"expected scalar type {_checks.type_name(self.dtype)} but found "
                f"{_checks.type_name(one.dtype)}"
            )


def _check_weight(weight: Tensor | None, classes: int) -> None:
    if weight is not None and (weight.dim() > 1 or weight.numel() != classes):
        raise RuntimeError(
            f"weight tensor should be defined either for all {classes} classes or no classes but "
            f"got weight tensor of shape: {list(weight.shape)}"
        )


def _check_likelihood(spatial: bool, self: Tensor, target: Tensor, weight: Tensor | None) -> None:
    if spatial and (self.dim(), target.dim()) != (4, 3):
        raise RuntimeError(
            "only batches of spatial inputs (4D tensors) and targets (3D tensors) are supported, "
            f"but got {self.dim()} and {target.dim()} dimensions"
        )
    if not spatial and self.dim() not in (1, 2):
        raise RuntimeError("input tensor should be 1D or 2D")
    if not spatial and target.dim() > 1:
        raise RuntimeError("0D or 1D target tensor expected, multi-target not supported")
    if target.dtype != torch.int64 and (spatial or target.dtype != torch.uint8):
        raise RuntimeError(
            f"expected target dtype to be Long, but got {_checks.type_name(target.dtype)}"
        )
    if self.dim() == 1:
        if target.numel() != 1:
            raise ValueError(f"For 1D input, 1D target must have size 1, but got {target.numel()}")
    elif target.shape != (self.shape[0], *self.shape[2:]):
        raise RuntimeError(
            f"size mismatch (got input: {list(self.shape)}, target: {list(target.shape)})"
        )
    _check_weight(weight, self.shape[self.dim() > 1])


def _classes_last(tensor: Tensor) -> View:
    return with_last(view_of(tensor), int(tensor.dim() > 1))


def _targets(
    check: Check, scores: View, target: Tensor, weight: Tensor | None, ignored: int
) -> tuple[likelihood.Targets, Rule]:
    """The rule is for a copy, yet to be filled, in which ignored targets are 0."""
    given = view_of(target)
    given = given if len(scores.sizes) > 1 else given.shaped((), ())
    factors = None if weight is None else with_last(view_of(weight), 0)
    rule = Rule(scratch(check.device, given.sizes, INT64), 0, scores.sizes[-1], _BAD_TARGET)
    return likelihood.Targets(given, ignored, factors, check.flag), rule


def _likelihood(
    spatial: bool,
    self: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    *,
    output: Tensor | None = None,
    total_weight: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    _checks.same_device(self, target, weight, output, total_weight)
    _check_likelihood(spatial, self, target, weight)
    _check_companions("nll_loss", self, weight, output, total_weight)
    scores, each = _classes_last(self), reduction == NONE and self.dim() > 1
    with Check(scores.device, "aten::nll_loss") as check:
        targets, rule = _targets(check, scores, target, weight, ignore_index)
        if target.numel():
            check.require(rule)
        terms = likelihood.pick(targets, scores, rule.values)
        check.conclude()
        guard = None if output is None else check.flag
        output = result_for(self, targets.classes.sizes if each else (), self.dtype, output)
        total_weight = result_for(self, (), self.dtype, total_weight)
        if each:
            copy(view_of(output), terms.shaped(terms.sizes[1:], terms.strides[1:]), guard)
            return output, total_weight.zero_()
        wide, sums = terms.dtype, scratch(scores.device, (2,), terms.dtype)
        run_fold(Fold("sum", wide, (wide,)), sums, [terms], tuple(range(1, len(terms.sizes))))
        loss, total = (sums.shaped((), (), shift) for shift in (0, 1))
        copy(view_of(total_weight), total, guard)
        formula = Formula("a / b" if reduction == MEAN else "a", (wide, wide), wide, wide)
        apply(formula, view_of(output), [loss, total], guard)
    return output, total_weight


def _likelihood_backward(
    spatial: bool,
    grad_output: Tensor,
    self: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
    *,
    grad_input: Tensor | None = None,
) -> Tensor:
    _checks.same_device(grad_output, self, target, weight, total_weight)
    _check_likelihood(spatial, self, target, weight)
    _check_companions("nll_loss_backward", self, grad_output, weight, total_weight)
    each = reduction == NONE and self.dim() > 1
    if total_weight.numel() != 1:
        raise RuntimeError("expected total_weight to be a single element tensor")
    if grad_output.shape != target.shape if each else grad_output.numel() != 1:
        raise RuntimeError(
            f"nll_loss: a grad_output of shape {list(grad_output.shape)} does not fit the loss"
        )
    grad, scores = view_of(grad_output), _classes_last(self)
    with Check(grad.device, "aten::nll_loss_backward") as check:
        targets, rule = _targets(check, scores, target, weight, ignore_index)
        if self.numel():
            counted = Formula("a == b ? 0 : a", (INT64, INT64), INT64, INT64)
            apply(counted, rule.values, [targets.classes, Constant(longs(ignore_index)[0], INT64)])
            check_rule(check, rule)
        elif target.numel():  # with no classes, the 0 that stands for an ignored target is bad too
            check.require(rule)
            likelihood.pick(targets, scores, rule.values)
        check.conclude()
        guard = None if grad_input is None else check.flag
        grad_input = result_for(self, tuple(self.shape), self.dtype, grad_input)
        _checks.no_overlap(grad_input, grad_output, weight, total_weight)
        out = _classes_last(grad_input)
        targets = targets._replace(classes=apart_from(out, targets.classes))
        fill_zero(out, guard)
        divisor = view_of(total_weight) if reduction == MEAN else None
        likelihood.spread(out, targets, grad if each else grad.shaped((), ()), divisor)
    return grad_input


for _op, _spatial in (("nll_loss", False), ("nll_loss2d", True)):
    kernel(f"{_op}_forward", f"{_op}_forward.output")(partial(_likelihood, _spatial))
    kernel(f"{_op}_backward", f"{_op}_backward.grad_input")(partial(_likelihood_backward, _spatial))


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
        raise RuntimeError(f"expected scalar type Long but found {_checks.type_name(target.dtype)}")
    values = view_of(target)
    with Check(values.device, f"aten::{op}") as check:
        check_rule(check, Rule(values, low, classes, _BAD_MARGIN_TARGET))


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
    _checks.same_device(self, target, weight)
    if int(p) not in (1, 2):
        raise RuntimeError("only p == 1 and p == 2 supported")
    scores = _margin_scores("multi_margin_loss", self)
    if target.dim() > 1 or target.numel() != len(scores):
        raise RuntimeError(
            f"inconsistent target size, expected {len(scores)} but got {list(target.shape)}"
        )
    _check_weight(weight, scores.shape[1])
    _check_companions("multi_margin_loss", self, weight)
    _check_margin_targets("multi_margin_loss", target, 0, scores.shape[1])
    column = target.reshape(-1, 1)
    hinges = margin - scores.gather(1, column) + scores
    hinges = hinges.where(hinges > 0, 0).scatter_(1, column, 0)
    return hinges, column, 1 if weight is None else weight.reshape(-1)[column]


@kernel("multi_margin_loss", "multi_margin_loss.out")
def multi_margin_loss(
    self: Tensor,
    target: Tensor,
    p: float = 1,
    margin: float = 1,
    weight: Tensor | None = None,
    reduction: int = MEAN,
    *,
    out: Tensor | None = None,
) -> Tensor:
    hinges, _, factors = _hinges(self, target, p, margin, weight)
    losses = ((hinges if int(p) == 1 else hinges * hinges) * factors).mean(1)
    return deliver_checked(_over_samples(losses, reduction, target.dim() > 0).to(self.dtype), out)


@kernel("multi_margin_loss_backward", "multi_margin_loss_backward.grad_input")
def multi_margin_loss_backward(
    grad_output: Tensor,
    self: Tensor,
    target: Tensor,
    p: float,
    margin: float,
    weight: Tensor | None = None,
    reduction: int = MEAN,
    *,
    grad_input: Tensor | None = None,
) -> Tensor:
    hinges, column, factors = _hinges(self, target, p, margin, weight)
    slopes = ((hinges > 0).to(hinges.dtype) if int(p) == 1 else 2 * hinges) * factors
    slopes.scatter_(1, column, -slopes.sum(1, keepdim=True))
    grad = slopes * _per_sample(grad_output, hinges, reduction)
    return deliver_checked(grad.reshape(self.shape).to(self.dtype), grad_input)


def _label_pairs(self: Tensor, target: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The scores, how often each class is a label, and both again for each label and each class."""
    _checks.same_device(self, target)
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
    sources, axes = [view_of(one) for one in pairs], axes_of(pairs[0], dims, False)
    wide = sources[0].dtype
    fold = Fold(
        "sum", wide, (wide, wide, wide, BOOL), f"(b > 0) & !d & (1 - a + c > 0) ? {term} : 0"
    )
    return fold_into(pairs[0].new_empty(axes.shape), fold, sources, axes)


@kernel("multilabel_margin_loss_forward", "multilabel_margin_loss_forward.output")
def multilabel_margin_loss(
    self: Tensor,
    target: Tensor,
    reduction: int,
    *,
    output: Tensor | None = None,
    is_target: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    scores, uses, pairs = _label_pairs(self, target)
    losses = _sum_over_pairs(pairs, "b * (1 - a + c)", (1, 2)) / scores.shape[1]
    loss = _over_samples(losses, reduction, self.dim() > 1).to(self.dtype)
    is_label = (uses > 0).reshape(target.shape).to(self.dtype)
    return deliver_checked(loss, output), deliver_checked(is_label, is_target)


@kernel("multilabel_margin_loss_backward", "multilabel_margin_loss_backward.grad_input")
def multilabel_margin_loss_backward(
    grad_output: Tensor,
    self: Tensor,
    target: Tensor,
    reduction: int,
    is_target: Tensor,
    *,
    grad_input: Tensor | None = None,
) -> Tensor:
    scores, _, pairs = _label_pairs(self, target)
    slopes = _sum_over_pairs(pairs, "b", (1,)) - _sum_over_pairs(pairs, "b", (2,))
    grad = slopes * _per_sample(grad_output, scores, reduction)
    return deliver_checked(grad.reshape(self.shape).to(self.dtype), grad_input)
