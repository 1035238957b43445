"""Keeps an optimizer's step from writing while a deferred error is pending, by raising that error first."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.optim import SGD, Adam, AdamW
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from custom_backend.kernels.core import bounds
from custom_backend.runtime import devices, native
from custom_backend.runtime.device import Device
from torch_custom._compat import private

_GUARDED_ON_THE_DEVICE = (Adam, AdamW, SGD)  # by _patches/pytorch/optimizer_default.py


def devices_with_unread_checks() -> list[Device]:
    return list(filter(bounds.has_unread_checks, devices.opened()))


@cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if type(optimizer) in _GUARDED_ON_THE_DEVICE and not torch.compiler.is_compiling():
        return None
    return _raise_before_writes(args, kwargs)


@private.uncompiled
def _raise_before_writes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Returns the step's arguments, if it has a closure, after which there may be new errors."""
    if not native.shared.is_deferred:
        return None
    bounds.raise_all_pending(devices_with_unread_checks())
    if callable(kwargs.get("closure")):
        return args, kwargs | {"closure": partial(_checked, kwargs["closure"])}
    if len(args) > 1 and callable(args[1]):
        return (args[0], partial(_checked, args[1]), *args[2:]), kwargs
    return None


@private.uncompiled
def _checked(closure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    loss = closure(*args, **kwargs)
    bounds.raise_all_pending(devices_with_unread_checks())
    return loss
