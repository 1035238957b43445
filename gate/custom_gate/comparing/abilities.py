"""What the gate needs of a device, tried once so that no op is blamed for its lack."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch

from custom_gate.comparing.operands import Operands
from custom_gate.files import UsageError
from custom_gate.results import describe


class Abilities(NamedTuple):
    synchronizes: bool  # otherwise a late error shows when the results are copied back
    shows_strides: bool
    shows_aliasing: bool

    @property
    def unchecked(self) -> list[str]:
        lacking = {"strides": self.shows_strides, "aliasing": self.shows_aliasing}
        return [
            f"Not compared: {name}, which this device's views do not show."
            for name, is_shown in lacking.items()
            if not is_shown
        ]


@cache
def abilities_of(device: torch.device) -> Abilities:
    """Raises if the device lacks something that the gate cannot do without."""
    whole = torch.arange(12.0)
    view = whole.as_strided((2, 3), (1, 4), 1)
    _require("copy tensors to it and back", lambda: whole.to(device).cpu().equal(whole))
    _require(
        "take views with as_strided and detach",
        lambda: Operands((view,), device).arguments[0].cpu().equal(view),
    )
    operands = Operands((view,), device)
    (placed,) = operands.arguments
    return Abilities(
        device.type != "cpu" and _holds(lambda: _synchronizes(device)),
        _holds(lambda: placed.stride() == view.stride()),
        _holds(lambda: operands.alias_of(placed) == 0),
    )


def _synchronizes(device: torch.device) -> bool:
    torch.accelerator.synchronize(device)
    return True


def _holds(test: Callable[[], bool]) -> bool:
    try:
        return test()
    except Exception:
        return False


def _require(need: str, test: Callable[[], bool]) -> None:
    try:
        if test():
            return
        seen = "the values came back wrong"
    except Exception as error:
        seen = f"that raised {describe(error)}"
    raise UsageError(f"the gate must {need}, but {seen}")
