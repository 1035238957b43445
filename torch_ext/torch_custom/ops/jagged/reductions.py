"""Reductions, softmax and normalisation down each sequence, with their gradients. Values are rows x width."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from custom_backend.kernels.core.bounds import CheckedOp
from custom_backend.kernels.indexing.offsets import OffsetRules
from custom_backend.kernels.jagged import sequences
from torch_custom._device.memory import view_of
from torch_custom._dispatch import ambient
from torch_custom._dispatch.gradients import Tensors, differentiate
from torch_custom._dispatch.registration import define, implement, kernel
from torch_custom.ops.core.dtypes import FLOATS, HALVES, INEXACT, ORDERED, require_dtype
from torch_custom.ops.core.scalars import element_on, identity_of
from torch_custom.ops.jagged._offsets import COVERING, WITHIN, bounds_of, sequence_count
from torch_custom.ops.jagged.padding import rows_of

_OPERANDS = "Tensor values, Tensor offsets"
# Its second result has the values' rows and no column, so that the gradient need not save them.
_sum_and_rows = define(f"_torch_custom::jagged_sum({_OPERANDS}, bool averages) -> (Tensor, Tensor)")
# Gives each row of `like` the one value of its sequence.
jagged_expand = define(f"_torch_custom::jagged_expand({_OPERANDS}, Tensor like) -> Tensor")
# prod, amax or amin. The second result has the position of each extreme, or is empty.
jagged_reduce = define(
    f"_torch_custom::jagged_reduce({_OPERANDS}, str reduction, bool has_positions) -> (Tensor, Tensor)"
)
jagged_softmax = define(f"_torch_custom::jagged_softmax({_OPERANDS}) -> Tensor")
_softmax_backward = define(
    f"_torch_custom::jagged_softmax_backward({_OPERANDS}, Tensor weights) -> Tensor"
)


def _run(
    op: str,
    rules: OffsetRules,
    values: Tensor,
    offsets: Tensor,
    out: Tensor,
    launch: Callable[..., None],
) -> Tensor:
    if out.numel():
        target = view_of(out)
        with target.device.lock, CheckedOp(target.device, f"{op} of a jagged tensor") as check:
            bounds = bounds_of(check, rules, offsets, values.shape[0])
            launch(sequences.Sequences(view_of(values), bounds, check.flag), target)
    return out


def _one_row_each(values: Tensor, offsets: Tensor, *_: Any) -> Tensor:
    return values.new_empty(sequence_count(offsets), values.shape[1])


def _same_rows(values: Tensor, *_: Any) -> Tensor:
    return values.new_empty(values.shape)


def _results_for(
    values: Tensor, offsets: Tensor, _: str, has_positions: bool
) -> tuple[Tensor, Tensor]:
    out = _one_row_each(values, offsets)
    return out, out.new_empty(out.shape if has_positions else (0,), dtype=torch.int64)


def _sum_results(values: Tensor, offsets: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _one_row_each(values, offsets), offsets.new_empty(values.shape[0], 0)


@kernel(_sum_and_rows.name())
def _sum(values: Tensor, offsets: Tensor, averages: bool) -> tuple[Tensor, Tensor]:
    op = "mean" if averages else "sum"
    require_dtype(op, values.dtype, INEXACT if averages else (*INEXACT, *ORDERED))
    launch = partial(sequences.sum_rows, averages=averages)
    out, rows = _sum_results(values, offsets)
    return _run(op, WITHIN, values, offsets, out, launch), rows


@kernel(jagged_expand.name())
def _expand(values: Tensor, offsets: Tensor, like: Tensor) -> Tensor:
    padded = values[:, None].expand(-1, like.shape[0], -1)
    return rows_of("expand of a jagged tensor", WITHIN, padded, offsets, like.shape[0])


@kernel(jagged_reduce.name())
def _reduce(
    values: Tensor, offsets: Tensor, reduction: str, has_positions: bool
) -> tuple[Tensor, Tensor]:
    require_dtype(reduction, values.dtype, (*INEXACT, *ORDERED) if reduction == "prod" else ORDERED)
    out, positions = _results_for(values, offsets, reduction, has_positions)
    if_empty: Any = identity_of(reduction, values.dtype)
    if values.is_floating_point():  # PyTorch's padding is finite
        if_empty = min(max(if_empty, torch.finfo(values.dtype).min), torch.finfo(values.dtype).max)
    launch = partial(
        sequences.reduce_rows,
        positions=view_of(positions) if has_positions else None,
        reduction=reduction,
        if_empty=element_on(view_of(offsets).device, if_empty, values.dtype),
    )
    return _run(reduction, WITHIN, values, offsets, out, launch), positions


@kernel(jagged_softmax.name())
def _softmax(values: Tensor, offsets: Tensor) -> Tensor:
    require_dtype("softmax", values.dtype, FLOATS)
    return _run("softmax", COVERING, values, offsets, _same_rows(values), sequences.softmax)


@kernel(_softmax_backward.name())
def _softmax_gradient(grad: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    launch = partial(sequences.softmax_backward, weights=view_of(weights.contiguous()))
    return _run("softmax", COVERING, grad, offsets, _same_rows(grad), launch)


def jagged_sum(values: Tensor, offsets: Tensor, averages: bool = False) -> Tensor:
    return _sum_and_rows(values, offsets, averages)[0]


def _lengths(offsets: Tensor) -> Tensor:
    return (offsets[1:] - offsets[:-1])[:, None]


def _differentiate_sum(grads: Tensors, saved: Tensors, _: Any, averages: bool) -> Tensors:
    grad = grads[0] / _lengths(saved[0]).clamp(min=1) if averages else grads[0]
    return [jagged_expand(grad, *saved), None]


def _differentiate_reduce(
    grads: Tensors, saved: Tensors, _: Any, reduction: str, has_positions: bool
) -> Tensors:
    grad, (values, offsets, out, positions) = grads[0], saved
    if has_positions:  # an empty sequence writes to a spare row
        rows = values.shape[0]
        places = (positions + offsets[:-1, None]).masked_fill(_lengths(offsets) == 0, rows)
        return [grad.new_zeros(rows + 1, grad.shape[1]).scatter(0, places, grad)[:rows], None]
    if reduction != "prod":
        wins = values == jagged_expand(out, offsets, values)
        ties = jagged_sum(wins.to(torch.int32), offsets)
        return [jagged_expand(grad / ties, offsets, values) * wins, None]
    # A zero cannot be divided out, so it gets the product of the others.
    is_zero = values == 0
    factors, zeros = values.masked_fill(is_zero, 1), jagged_sum(is_zero.to(torch.int32), offsets)
    product = jagged_reduce(factors, offsets, "prod", False)[0]
    others = jagged_expand(grad * product.conj(), offsets, values) / factors.conj()
    return [others.masked_fill(jagged_expand(zeros, offsets, values) > is_zero, 0), None]


def _differentiate_softmax(grads: Tensors, saved: Tensors, _: Any) -> Tensors:
    grad, (offsets, weights) = grads[0], saved
    if not ambient.read("grad_mode"):
        return [_softmax_backward(grad, offsets, weights), None]
    mean = jagged_expand(jagged_sum(grad * weights, offsets), offsets, grad)
    return [weights * (grad - mean), None]


def layer_norm(values: Tensor, offsets: Tensor, eps: float) -> Tensor:
    """Over all of each sequence."""
    wide = values.float() if values.dtype in HALVES else values

    def mean_of(terms: Tensor) -> Tensor:
        means = jagged_sum(terms.mean(1, keepdim=True), offsets, True)
        return jagged_expand(means, offsets, values)

    centred = wide - mean_of(wide)
    return (centred * (mean_of(centred.square()) + eps).rsqrt()).to(values.dtype)


implement(_sum_and_rows.name(), "Meta", _sum_results)
implement(
    jagged_expand.name(),
    "Meta",
    lambda values, _, like: values.new_empty(like.shape[0], values.shape[1]),
)
implement(jagged_reduce.name(), "Meta", _results_for)
implement(jagged_softmax.name(), "Meta", _same_rows)
implement(_softmax_backward.name(), "Meta", _same_rows)
differentiate(_sum_and_rows.name(), _differentiate_sum, ["offsets", 1])
differentiate(
    jagged_expand.name(),
    lambda grads, saved, *_: [jagged_sum(grads[0], saved[0]), None, None],
    ["offsets"],
)
differentiate(jagged_reduce.name(), _differentiate_reduce, ["values", "offsets", 0, 1])
differentiate(jagged_softmax.name(), _differentiate_softmax, ["offsets", 0])
