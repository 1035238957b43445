"""Puts a wrapper in the place of one of PyTorch's compiled factories."""

from collections.abc import Callable
from inspect import unwrap
from types import ModuleType
from typing import Any

from torch.jit import _builtins
from torch.utils import _device


def originals() -> set[Callable[..., Any]]:
    """This also fills PyTorch's cache with them, since they are what a default device is shown."""
    return set(_device._device_constructors())


def replace(module: ModuleType, name: str, wrapper: Callable[..., Any]) -> None:
    originals()
    wrapper.__module__, wrapper.__qualname__ = module.__name__, name  # for pickle
    setattr(module, name, wrapper)
    if scripted := _builtins._find_builtin(unwrap(wrapper)):
        _builtins._register_builtin(wrapper, scripted)
