"""The list of our own decompositions. One returns NotImplemented to leave its op whole."""

from collections.abc import Callable
from typing import Any

from torch_custom._compat.private import OpOverload

Function = Callable[..., Any]
DECOMPOSITIONS: dict[OpOverload, Function] = {}


def register_decomposition(*ops: OpOverload) -> Callable[[Function], Function]:
    def keep(function: Function) -> Function:
        DECOMPOSITIONS.update(dict.fromkeys(ops, function))
        return function

    return keep
