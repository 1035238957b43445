"""Registers Python functions as the device's kernels for aten ops.

The dispatcher leaves out arguments that equal their defaults, so kernels repeat the schema's.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])
_aten = torch.library.Library("aten", "IMPL")


def kernel(*names: str, in_place: tuple[str, ...] = ()) -> Callable[[_Kernel], _Kernel]:
    """Serve `names` directly, and the `in_place` forms by passing `self` as `out`."""

    def register(function: _Kernel) -> _Kernel:
        def into_self(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            return function(self, *args, **kwargs, out=self)

        for name in names:
            _aten.impl(name, function, "PrivateUse1")
        for name in in_place:
            _aten.impl(name, into_self, "PrivateUse1")
        return function

    return register


def composite(name: str) -> Callable[[_Kernel], _Kernel]:
    """Serve an op with other ops, whose gradients then make its own."""

    def register(function: _Kernel) -> _Kernel:
        for key in ("AutogradPrivateUse1", "PrivateUse1"):  # inference mode skips the first
            _aten.impl(name, function, key)
        return function

    return register
