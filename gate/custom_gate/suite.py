"""What a suite is made of. Each file in suites/ defines `units()`; plug-ins call `register`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

import torch

from custom_gate.results import ANY_DTYPE

__all__ = ["Case", "Check", "Unit", "register"]


@dataclass
class Case:
    """`function(*arguments)` must do on the device what it does on the CPU.

    The arguments are made on the CPU. For the device, tensors among them are moved with their
    storage and strides, and "cpu" becomes the device's name. A unit's cases are made twice,
    from two seeds, so that each can be called again on other values.
    """

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    exact: bool = False  # floats too must be equal
    is_error: bool = False  # raising as the CPU does counts as agreement
    fails_cleanly: bool = False  # when it raises, the device must have written nothing
    uninitialised: bool = False  # the result's values mean nothing
    transfers: bool = False  # the function itself moves tensors to the CPU
    # For results that are not unique: (results, *arguments) in float64 to relative errors by name.
    residuals: Callable[..., dict[str, float]] | None = None
    label: str = ""  # tells it from the op's other cases
    timed: Callable[..., Any] | None = (
        None  # `function` without the work that only serves to compare
    )
    draws: int | None = None  # how often to run it if it is random, instead of the usual number


@dataclass
class Check:
    """A case whose oracle is not the CPU. `failure(device)` says what is wrong, or returns ""."""

    failure: Callable[[torch.device], str]


@dataclass
class Unit:
    """The cases of one op in one dtype, which get one verdict."""

    op: str
    dtype: torch.dtype | None
    family: str
    cases: Callable[[], Iterable[Case | Check]]
    by_default: bool = True  # otherwise it runs only when --dtypes asks for it
    in_ci: bool = True
    environment: dict[str, str] = field(default_factory=dict)  # set before its worker starts
    skip_reason: str = ""  # if it has one, it is listed and not run

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.") if self.dtype else ANY_DTYPE


_plugged_in: dict[str, Callable[[], Iterable[Unit]]] = {}


def register(name: str, units: Callable[[], Iterable[Unit]]) -> None:
    _plugged_in[name] = units


def _all_suites() -> dict[str, Callable[[], Iterable[Unit]]]:
    package = import_module("custom_gate.suites")
    names = [module.name for module in iter_modules(package.__path__) if module.name[0] != "_"]

    def loaded_on_use(name: str) -> Callable[[], Iterable[Unit]]:
        return lambda: import_module(f"{package.__name__}.{name}").units()

    return {name: loaded_on_use(name) for name in names} | _plugged_in
