"""The negative log likelihood loss. Its targets are checked like any index."""

from functools import partial

import torch
from torch import Tensor

from custom_backend.dtypes import INT64
from custom_backend.kernels.copy.copy import apart_from, copy, fill_zero
from custom_backend.kernels.core.bounds import BoundsCheck, CheckedOp, ErrorSpec
from custom_backend.kernels.core.library import longs
from custom_backend.kernels.core.lines import with_last
from custom_backend.kernels.core.numbers import wider_dtype
from custom_backend.kernels.indexing.indices import run_bounds_check
from custom_backend.kernels.losses import nll_loss
from custom_backend.kernels.pointwise.pointwise import Formula, apply
from custom_backend.kernels.reductions.reduce import ReductionSpec, run_reduction
from custom_backend.view import Constant, View, scratch
from torch_custom._device.memory import view_of
from torch_custom._dispatch.outputs import result_for
from torch_custom._dispatch.placement import no_overlap, same_device
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core import checks
from torch_custom.ops.losses._class_losses import check_companions, check_weight
from torch_custom.ops.reductions._reduction import MEAN, NONE

BAD_TARGET = ErrorSpec(IndexError, "Target {value} is out of bounds.", "target")


def _check_nll_loss(spatial: bool, self: Tensor, target: Tensor, weight: Tensor | None) -> None:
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
            f"expected target dtype to be Long, but got {checks.type_name(target.dtype)}"
        )
    if self.dim() == 1:
        if target.numel() != 1:
            raise ValueError(f"For 1D input, 1D target must have size 1, but got {target.numel()}")
    elif target.shape != (self.shape[0], *self.shape[2:]):
        raise RuntimeError(
            f"size mismatch (got input: {list(self.shape)}, target: {list(target.shape)})"
        )
    check_weight(weight, self.shape[self.dim() > 1])


def _classes_last(tensor: Tensor) -> View:
    return with_last(view_of(tensor), int(tensor.dim() > 1))


def _targets(
    check: CheckedOp, scores: View, target: Tensor, weight: Tensor | None, ignore_index: int
) -> tuple[nll_loss.Targets, BoundsCheck]:
    """The bounds check is for a copy, yet to be filled, in which ignored targets are 0."""
    given = view_of(target)
    given = given if len(scores.sizes) > 1 else given.shaped((), ())
    factors = None if weight is None else with_last(view_of(weight), 0)
    bounds_check = BoundsCheck(
        scratch(check.device, given.sizes, INT64), 0, scores.sizes[-1], BAD_TARGET
    )
    return nll_loss.Targets(given, ignore_index, factors, check.flag), bounds_check


def _nll_loss(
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
    same_device(self, target, weight, output, total_weight)
    _check_nll_loss(spatial, self, target, weight)
    check_companions("nll_loss", self, weight, output, total_weight)
    scores, is_unreduced = _classes_last(self), reduction == NONE and self.dim() > 1
    with scores.device.lock, CheckedOp(scores.device, "aten::nll_loss") as check:
        targets, bounds_check = _targets(check, scores, target, weight, ignore_index)
        if target.numel():
            check.require(bounds_check)
        items = 0 if is_unreduced else nll_loss.summing_items(targets, scores)
        if items == 1 and output is None:
            output, total_weight = self.new_empty(()), self.new_empty(())
            results = view_of(output), view_of(total_weight)
            nll_loss.forward_in_one_item(
                targets, scores, bounds_check.values, *results, reduction == MEAN
            )
            return output, total_weight
        terms = (nll_loss.partial_sums if items else nll_loss.nll_forward)(
            targets, scores, bounds_check.values
        )
        check.conclude()
        status = None if output is None else check.flag
        output = result_for(self, targets.classes.sizes if is_unreduced else (), self.dtype, output)
        total_weight = result_for(self, (), self.dtype, total_weight)
        if is_unreduced:
            copy(view_of(output), terms.shaped(terms.sizes[1:], terms.strides[1:]), status)
            fill_zero(view_of(total_weight), status)
            return output, total_weight
        wide = wider_dtype(
            scores.device, terms.dtype
        )  # the sum may overflow where the mean does not
        sums = scratch(scores.device, (2,), wide)
        run_reduction(
            ReductionSpec("sum", terms.dtype, (terms.dtype,)),
            sums,
            [terms],
            tuple(range(1, len(terms.sizes))),
        )
        loss, total = (sums.shaped((), (), shift) for shift in (0, 1))
        copy(view_of(total_weight), total, status)
        formula = Formula("a / b" if reduction == MEAN else "a", (wide, wide), wide, wide)
        apply(formula, view_of(output), [loss, total], status)
    return output, total_weight


def _nll_loss_backward(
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
    same_device(grad_output, self, target, weight, total_weight)
    _check_nll_loss(spatial, self, target, weight)
    check_companions("nll_loss_backward", self, grad_output, weight, total_weight)
    is_unreduced = reduction == NONE and self.dim() > 1
    if total_weight.numel() != 1:
        raise RuntimeError("expected total_weight to be a single element tensor")
    if grad_output.shape != target.shape if is_unreduced else grad_output.numel() != 1:
        raise RuntimeError(
            f"nll_loss: a grad_output of shape {list(grad_output.shape)} does not fit the loss"
        )
    grad, scores = view_of(grad_output), _classes_last(self)
    with grad.device.lock, CheckedOp(grad.device, "aten::nll_loss_backward") as check:
        targets, bounds_check = _targets(check, scores, target, weight, ignore_index)
        if self.numel():
            zero_ignored = Formula("a == b ? 0 : a", (INT64, INT64), INT64, INT64)
            apply(
                zero_ignored,
                bounds_check.values,
                [targets.classes, Constant(longs(ignore_index)[0], INT64)],
            )
            run_bounds_check(check, bounds_check)
        elif target.numel():  # with no classes, the 0 that stands for an ignored target is bad too
            check.require(bounds_check)
            nll_loss.nll_forward(targets, scores, bounds_check.values)
        check.conclude()
        status = None if grad_input is None else check.flag
        grad_input = result_for(self, tuple(self.shape), self.dtype, grad_input)
        no_overlap(grad_input, grad_output, weight, total_weight)
        out = _classes_last(grad_input)
        targets = targets._replace(classes=apart_from(out, targets.classes))
        fill_zero(out, status)
        divisor = view_of(total_weight) if reduction == MEAN else None
        nll_loss.nll_backward(out, targets, grad if is_unreduced else grad.shaped((), ()), divisor)
    return grad_input


for _op, _spatial in (("nll_loss", False), ("nll_loss2d", True)):
    kernel(f"{_op}_forward", f"{_op}_forward.output")(partial(_nll_loss, _spatial))
    kernel(f"{_op}_backward", f"{_op}_backward.grad_input")(partial(_nll_loss_backward, _spatial))
