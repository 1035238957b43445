"""The ops behind `grouped.matmul_nt`, for plain weights."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from custom_backend.kernels.core.bounds import CheckedOp
from custom_backend.kernels.matmul.grouped_mm import check_strategy, grouped_matmul
from custom_backend.kernels.matmul.layouts import transposed
from torch_custom._device.memory import view_of
from torch_custom._dispatch import ambient
from torch_custom._dispatch.gradients import Tensors, differentiate
from torch_custom._dispatch.placement import same_device
from torch_custom._dispatch.registration import define, implement, kernel
from torch_custom.ops.matmul._linear_maps import multilinear
from torch_custom.ops.matmul.grouped_mm import check_ends, check_operands
from torch_custom.ops.matmul.matmul import as_batch

_forward_op = define(
    "_torch_custom::matmul_nt(Tensor x, Tensor w, Tensor ends, str strategy) -> Tensor"
)
backward_op = define(
    "_torch_custom::matmul_nt_backward(Tensor x, Tensor w, Tensor grad, Tensor ends, str strategy, "
    "bool[2] wanted) -> (Tensor, Tensor)"
)


def multiply(x: Tensor, w: Tensor, ends: Tensor, strategy: str) -> Tensor:
    check_arguments(x, w, ends, strategy)
    product = _transformable if ambient.are_transforms_active() else _forward_op
    return product(x, w, ends, strategy)


def _differentiate(grads: Tensors, saved: Tensors, needed: list[bool], strategy: str) -> Tensors:
    (grad,), (x, w, ends) = grads, saved
    if ambient.read("grad_mode"):
        dx = _forward_op(grad, w.mT, ends, strategy) if needed[0] else None
        return [dx, _weight_gradient(grad, x, ends, strategy) if needed[1] else None, None]
    return [*backward_op(x, w, grad, ends, strategy, needed[:2]), None]


def _outer_sums(grad: Tensor, x: Tensor, ends: Tensor, strategy: str) -> Tensor:
    unread = x.new_empty(()).expand(len(ends), grad.shape[1], x.shape[1])
    return backward_op(x, unread, grad, ends, strategy, [False, True])[1].to(x.dtype)


_transformable: Callable[..., Tensor] = multilinear(
    lambda *arguments: _forward_op(*arguments),
    [
        lambda grad, x, w, *rest: _transformable(grad, w.mT, *rest),
        lambda grad, x, w, *rest: _weight_gradient(grad, x, *rest),
    ],
)
_weight_gradient: Callable[..., Tensor] = multilinear(
    _outer_sums,
    [
        lambda dw, grad, x, *rest: _transformable(x, dw, *rest),
        lambda dw, grad, x, *rest: _transformable(grad, dw.mT, *rest),
    ],
)


def check_arguments(x: Tensor, w: Tensor, ends: Tensor, strategy: str) -> None:
    check_strategy(strategy)
    same_device(x, w, ends)
    check_operands(x, w)
    if (x.dim(), w.dim()) != (2, 3) or x.shape[1] != w.shape[2]:
        raise RuntimeError(
            f"x must be [M, K] and w [E, N, K], but they are {list(x.shape)} and {list(w.shape)}."
        )
    check_ends("ends", ends, w.shape[0])


def _new_result(x: Tensor, w: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], w.shape[1])


def _new_gradients(x: Tensor, w: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    shapes = [
        operand.shape if wanted else (0,) for operand, wanted in zip((x, w), rest[-1], strict=True)
    ]
    return x.new_empty(shapes[0]), w.new_empty(shapes[1], dtype=torch.float32)


@kernel(_forward_op.name())
def _forward(x: Tensor, w: Tensor, ends: Tensor, strategy: str) -> Tensor:
    out = _new_result(x, w)
    target = as_batch(out)
    with target.device.lock, CheckedOp(target.device, "matmul_nt") as check:
        weights = transposed(as_batch(w))
        grouped_matmul(check, target, as_batch(x), weights, view_of(ends), "m", strategy)
    return out


@kernel(backward_op.name())
def _backward(
    x: Tensor, w: Tensor, grad: Tensor, ends: Tensor, strategy: str, wanted: list[bool]
) -> tuple[Tensor, Tensor]:
    dx, dw = _new_gradients(x, w, wanted)
    grads, group_ends = as_batch(grad), view_of(ends)
    with grads.device.lock, CheckedOp(grads.device, "matmul_nt_backward") as check:
        if wanted[0]:
            grouped_matmul(check, as_batch(dx), grads, as_batch(w), group_ends, "m", strategy)
        if wanted[1]:
            grouped_matmul(
                check, as_batch(dw), transposed(grads), as_batch(x), group_ends, "k", strategy
            )
    return dx, dw


def _forward_on_cpu(x: Tensor, w: Tensor, ends: Tensor, _: str) -> Tensor:
    out = _new_result(x, w).zero_()
    for expert, rows in groups_on_cpu(ends, len(x)):
        out[rows] = x[rows].float() @ w[expert].float().T
    return out


def _backward_on_cpu(
    x: Tensor, w: Tensor, grad: Tensor, ends: Tensor, _: str, wanted: list[bool]
) -> tuple[Tensor, Tensor]:
    dx, dw = (gradient.zero_() for gradient in _new_gradients(x, w, wanted))
    for expert, rows in groups_on_cpu(ends, len(x)):
        if wanted[0]:
            dx[rows] = grad[rows].float() @ w[expert].float()
        if wanted[1]:
            dw[expert] = grad[rows].float().T @ x[rows].float()
    return dx, dw


def groups_on_cpu(ends: Tensor, rows: int) -> Iterator[tuple[int, slice]]:
    bounds = [0, *ends.tolist()]
    if bounds != sorted(bounds) or bounds[-1] > rows:
        raise RuntimeError(f"Group ends must not decrease or leave the range [0, {rows}].")
    return enumerate(map(slice, bounds, bounds[1:]))


implement(_forward_op.name(), "CPU", _forward_on_cpu)
implement(_forward_op.name(), "Meta", _new_result)
implement(backward_op.name(), "CPU", _backward_on_cpu)
implement(backward_op.name(), "Meta", _new_gradients)
differentiate(_forward_op.name(), _differentiate, saves=["x", "w", "ends"])
