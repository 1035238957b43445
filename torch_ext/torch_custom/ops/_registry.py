"""Registers Python functions as the device's kernels for aten ops.

The dispatcher leaves out arguments that equal their defaults, so kernels repeat the schema's.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload

from torch_custom.ops._replay import replayed

_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])
_aten = torch.library.Library("aten", "IMPL")


def aten_op(name: str) -> OpOverload:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def kernel(
    *names: str, in_place: tuple[str, ...] = (), replay: bool = False
) -> Callable[[_Kernel], _Kernel]:
    """Serve `names` directly, and the `in_place` forms by passing `self` as `out`.

    `replay` makes repeated calls cheap, for an op that `_replay.replayed` suits.
    """

    def register(function: _Kernel) -> _Kernel:
        def into_self(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            return function(self, *args, **kwargs, out=self)

        for overloads, serve in ((names, function), (in_place, into_self)):
            for name in overloads:
                _aten.impl(name, replayed(serve) if replay else serve, "PrivateUse1")
        return function

    return register


def composite(name: str) -> Callable[[_Kernel], _Kernel]:
    """Serve an op with other ops, whose gradients then make its own."""

    def register(function: _Kernel) -> _Kernel:
        for key in ("AutogradPrivateUse1", "PrivateUse1"):  # inference mode skips the first
            _aten.impl(name, function, key)
        return function

    return register
