"""Fused optimizer steps, and GradScaler's ops."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from custom_backend.kernels.core import bounds
from custom_backend.kernels.optimizers import optimizers
from custom_backend.runtime import devices
from custom_backend.view import View
from torch_custom._device.memory import view_of
from torch_custom._dispatch.placement import is_expanded, same_device, writable
from torch_custom._dispatch.registration import define, kernel
from torch_custom.ops.core.dtypes import FLOATS, require_dtype


def _check_scalar(name: str, scalar: Tensor, dtype: torch.dtype, device: torch.device) -> None:
    if scalar.numel() != 1 or scalar.dtype != dtype or scalar.device != device:
        raise RuntimeError(f"{name} must be a {dtype} tensor of one element on {device}.")


def _misfit(group: Sequence[Tensor]) -> str:
    """Why a parameter, its gradient and its states cannot take a fused step, or ""."""
    first = group[0]
    if any(tensor.device != first.device for tensor in group):
        return "Expected all tensors to be on the same device."
    if any((tensor.shape, tensor.dtype) != (first.shape, first.dtype) for tensor in group):
        return "A parameter, its gradient and its states must match in shape and dtype."
    return ""


def _update(
    rule: str,
    groups: Sequence[Sequence[Tensor]],
    steps: Sequence[Tensor | float],
    scalars: Sequence[Tensor | None],
    settings: dict[str, float],
    is_guarded: bool = False,
) -> None:
    def view_on(device: torch.device, scalar: Any) -> View | Any:
        return view_of(scalar.to(device, torch.float32)) if isinstance(scalar, Tensor) else scalar

    for device in dict.fromkeys(group[0].device for group in groups):
        own = [
            optimizers.Group(list(map(view_of, group)), view_on(device, step))
            for group, step in zip(groups, steps, strict=True)
            if group[0].device == device
        ]
        flag = (bounds.flag_of if is_guarded else bounds.unguarded)(devices.get(device.index))
        optimizers.update(rule, own, [view_on(device, each) for each in scalars], settings, flag)


def _step(
    rule: str,
    lists: Sequence[list[Tensor]],
    steps: list[Tensor] | None,
    settings: dict[str, float],
    lr: float | Tensor,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    """`lists` holds the parameters, their gradients and each state. All are checked before any changes."""
    if any(len(each) != len(lists[0]) for each in (*lists, lists[0] if steps is None else steps)):
        raise RuntimeError("Each parameter needs one gradient and one of each state.")
    groups = list(zip(*lists, strict=True))
    for group in groups:
        same_device(*group)
        require_dtype("fused optimizer", group[0].dtype, FLOATS)
        if misfit := _misfit(group):
            raise RuntimeError(misfit)
        for tensor in group:
            writable(tensor)
    on_device = lr if isinstance(lr, Tensor) and not lr.is_cpu else None
    rate = 0.0 if on_device is not None else lr.item() if isinstance(lr, Tensor) else lr
    scalars = [on_device, grad_scale, found_inf]
    _update(rule, groups, steps or [0] * len(groups), scalars, settings | {"lr": rate})


_STEP_WITH_NUMBERS = define(
    "_torch_custom::optimizer_step(str rule, Tensor(a!)[] tensors, int count, float[] steps, "
    "float[] settings, bool is_guarded) -> bool"
)


def try_step(
    rule: str,
    lists: Sequence[list[Tensor]],
    steps: list[float],
    settings: dict[str, float],
    lr: float,
    is_guarded: bool,
) -> bool:
    """A fused step whose step counts are on the host. If it returns False, it has changed nothing.

    One that `is_guarded` writes nothing while an error is pending.
    """
    settings = settings | {"lr": lr}
    numbers = [float(settings.get(name, 0)) for name in optimizers.SETTINGS]
    return _STEP_WITH_NUMBERS(rule, list(chain(*lists)), len(lists[0]), steps, numbers, is_guarded)


# Schedulers change the learning rate and the momentum, so every number is a parameter of the plan.
@kernel(_STEP_WITH_NUMBERS.name(), parameters=["steps", "settings"])
def _step_with_numbers(
    rule: str,
    tensors: list[Tensor],
    count: int,
    steps: list[float],
    settings: list[float],
    is_guarded: bool,
) -> bool:
    groups = [tensors[number::count] for number in range(count)]
    if any(map(_misfit, groups)) or any(map(is_expanded, tensors)):
        return False
    named = dict(zip(optimizers.SETTINGS, settings, strict=True))
    _update(rule, groups, steps or [0] * count, [None] * 3, named, is_guarded)
    return True


def adam_settings(
    is_decoupled: bool, beta1: float, beta2: float, weight_decay: float, eps: float, maximize: bool
) -> dict[str, float]:
    settings = {"decoupled_decay" if is_decoupled else "decay": weight_decay, "eps": eps}
    for name, beta in (("first", beta1), ("second", beta2)):
        logarithm = math.log(beta) if beta > 0 else -math.inf
        settings |= {name: beta, f"{name}_gain": 1 - beta, f"{name}_log": logarithm}
    return settings | {"maximize": maximize}


def sgd_settings(
    weight_decay: float, momentum: float, dampening: float, nesterov: bool, maximize: bool
) -> dict[str, float]:
    settings = {"decay": weight_decay, "first": momentum, "first_gain": 1 - dampening}
    return settings | {"maximize": maximize, "nesterov": nesterov}


def _adam(
    is_decoupled: bool,
    self: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    max_exp_avg_sqs: list[Tensor],
    state_steps: list[Tensor],
    *,
    lr: float | Tensor,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    **scaling: Tensor | None,
) -> None:
    settings = adam_settings(is_decoupled, beta1, beta2, weight_decay, eps, maximize)
    lists = [self, grads, exp_avgs, exp_avg_sqs]
    if amsgrad:
        lists.append(max_exp_avg_sqs)
    _step("ADAM", lists, state_steps, settings, lr, **scaling)


kernel("_fused_adam_", "_fused_adam_.tensor_lr", parameters=["lr"])(partial(_adam, False))
kernel("_fused_adamw_", "_fused_adamw_.tensor_lr", parameters=["lr"])(partial(_adam, True))


@kernel("_fused_sgd_", "_fused_sgd_.tensor_lr", parameters=["lr"])
def sgd(
    self: list[Tensor],
    grads: list[Tensor],
    momentum_buffer_list: list[Tensor],
    *,
    weight_decay: float,
    momentum: float,
    lr: float | Tensor,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    **scaling: Tensor | None,
) -> None:
    settings = sgd_settings(weight_decay, momentum, dampening, nesterov, maximize)
    settings["is_first_step"] = is_first_step
    _step(
        "SGD",
        [self, grads, momentum_buffer_list] if momentum else [self, grads],
        None,
        settings,
        lr,
        **scaling,
    )


@kernel("_fused_adagrad_", "_fused_adagrad_.tensor_lr", parameters=["lr"])
def adagrad(
    self: list[Tensor],
    grads: list[Tensor],
    state_sums: list[Tensor],
    state_steps: list[Tensor],
    *,
    lr: float | Tensor,
    lr_decay: float,
    weight_decay: float,
    eps: float,
    maximize: bool,
    **scaling: Tensor | None,
) -> None:
    settings = {"decay": weight_decay, "eps": eps, "lr_decay": lr_decay, "maximize": maximize}
    _step("ADAGRAD", [self, grads, state_sums], state_steps, settings, lr, **scaling)


@kernel("_amp_foreach_non_finite_check_and_unscale_")
def check_and_unscale(self: list[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    device = same_device(*self, found_inf)
    _check_scalar("found_inf", found_inf, torch.float32, device)
    _check_scalar("inv_scale", inv_scale, torch.float32, device)
    for grad in self:
        require_dtype("unscale", grad.dtype, FLOATS)
        writable(grad)
    optimizers.unscale(list(map(view_of, self)), view_of(inv_scale), view_of(found_inf))


@kernel("_amp_update_scale_")
def update_scale(
    self: Tensor,
    growth_tracker: Tensor,
    found_inf: Tensor,
    scale_growth_factor: float,
    scale_backoff_factor: float,
    growth_interval: int,
) -> Tensor:
    _check_scalar("current_scale", self, torch.float32, self.device)
    _check_scalar("found_inf", found_inf, torch.float32, self.device)
    _check_scalar("growth_tracker", growth_tracker, torch.int32, self.device)
    scale, streak = self.view(()), growth_tracker.view(()) + 1
    overflowed, is_due = found_inf.view(()) != 0, streak == growth_interval
    grown = scale * scale_growth_factor
    grown = grown.where(is_due & grown.isfinite(), scale)
    growth_tracker.copy_(streak.masked_fill(overflowed | is_due, 0))
    return self.copy_((scale * scale_backoff_factor).where(overflowed, grown))
