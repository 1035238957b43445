"""The list of our own decompositions. One returns NotImplemented to leave its op whole."""

from collections.abc import Callable
from typing import Any

from torch_custom._compat.private import OpOverload

Function = Callable[..., Any]
OWN: dict[OpOverload, Function] = {}


def own(*ops: OpOverload) -> Callable[[Function], Function]:
    def keep(function: Function) -> Function:
        OWN.update(dict.fromkeys(ops, function))
        return function

    return keep
