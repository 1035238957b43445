"""Launches nll_loss.cl. Scores have the targets' dimensions, then one of classes."""

from typing import NamedTuple

from custom_backend.dtypes import DType
from custom_backend.kernels.core.library import Macros, kernel
from custom_backend.kernels.core.numbers import wider_dtype
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import in_memory_order, work_items
from custom_backend.runtime.buffer import Buffer
from custom_backend.view import View, scratch

_NLL_PARAMS = block("losses/nll_loss.cl", "NllParams")


class Targets(NamedTuple):
    classes: View
    ignore_index: int
    weight: View | None
    status: Buffer


def nll_forward(targets: Targets, scores: View, checked_targets: View) -> View:
    """The samples' losses stacked on their weights, in the widened dtype.

    A bad target raises the status flag, and can then be found in the scratch array `checked_targets`.
    """
    sizes = targets.classes.sizes
    out = scratch(scores.device, (2, *sizes), scores.dtype.widened)
    _launch(
        "nll_forward",
        targets,
        scores,
        out.shaped(sizes, out.strides[1:]),
        checked_targets,
        OUT=out.dtype,
    )
    return out


def summing_items(targets: Targets, scores: View) -> int:
    """How many work-items `partial_sums` would take, or 0 where it does not serve.

    A plain running sum is accurate enough only in a dtype wider than the terms'.
    """
    device, count = scores.device, targets.classes.numel
    is_wider = wider_dtype(device, scores.dtype) is not scores.dtype.widened
    return (
        work_items(device.schedule, count) if count and device.schedule.is_cpu and is_wider else 0
    )


def partial_sums(targets: Targets, scores: View, checked_targets: View) -> View:
    """As `nll_forward`, but with one sum for each work-item in place of the samples."""
    wide = wider_dtype(scores.device, scores.dtype)
    out = scratch(scores.device, (2, summing_items(targets, scores)), wide)
    per_sample = out.shaped(checked_targets.sizes, checked_targets.strides)
    _launch("nll_forward", targets, scores, per_sample, checked_targets, OUT=wide, SUM=wide)
    return out


def forward_in_one_item(
    targets: Targets,
    scores: View,
    checked_targets: View,
    loss: View,
    total_weight: View,
    averaged: bool,
) -> None:
    """The whole op, where one work-item sums. The results are fresh, so no check need come first."""
    per_sample, wide = (
        loss.shaped(checked_targets.sizes, checked_targets.strides),
        wider_dtype(loss.device, loss.dtype),
    )
    macros: Macros = {"OUT": loss.dtype, "SUM": wide, "SINGLE_ITEM": True, "AVERAGED": averaged}
    _launch("nll_forward", targets, scores, per_sample, checked_targets, total_weight, **macros)


def nll_backward(out: View, targets: Targets, grad: View, total_weight: View | None) -> None:
    """Write each checked target's gradient into the zeroed `out`, over the total weight if there is one."""
    grad = grad.expanded(targets.classes.sizes)
    _launch(
        "nll_backward", targets, out, grad, total_weight or grad, AVERAGED=total_weight is not None
    )


def _launch(
    name: str,
    targets: Targets,
    scores: View,
    other: View,
    extra: View,
    *more: View,
    **macros: int | str | DType,
) -> None:
    classes, device, weight = targets.classes, scores.device, targets.weight or scores
    if not classes.numel:
        return
    walk = in_memory_order(classes, scores.shaped(classes.sizes, scores.strides[:-1]), other)
    program = kernel(
        device,
        "losses/nll_loss.cl",
        name,
        T=scores.dtype,
        INDEX=classes.dtype,
        WEIGHTED=targets.weight is not None,
        **macros,
        **walk.macros,
    )
    layout = _NLL_PARAMS.pack(
        ignore_index=targets.ignore_index,
        stride=scores.strides[-1],
        weight_offset=weight.offset,
        weight_stride=weight.strides[0],
        count=scores.sizes[-1],
        total_weight_offset=extra.offset,
    )
    device.launch(
        program,
        walk.items,
        walk.at(classes.offset, scores.offset, other.offset),
        layout,
        targets.status,
        *[view.buffer for view in (weight, classes, scores, other, extra, *more)],
    )
