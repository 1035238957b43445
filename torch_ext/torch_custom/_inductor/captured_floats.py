"""Python floats that a `score_mod` or `mask_mod` captures.

Once one has changed between calls, Dynamo makes it an argument of the function: a SymFloat, or a CPU tensor
whose `item` the function takes.
"""

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import guard_scalar

from torch_custom._inductor.graphs import tensors_of

_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg)


def bound(function: Callable[..., Tensor], captured: Sequence[Any]) -> tuple[Any, tuple[Any, ...]]:
    """The function, and what it still captures. A SymFloat is left only where a tensor can stand for it.

    Any other float is a constant again, so that a new value compiles anew.
    """
    if not isinstance(function, GraphModule) or not any(map(_is_float, captured)):
        return function, tuple(captured)
    graph, left = copy.deepcopy(function.graph), []
    placeholders = graph.find_nodes(op="placeholder")[-len(captured) :]
    for node, value in zip(placeholders, captured, strict=True):
        if _is_float(value) and node.users and all(user.target == "item" for user in node.users):
            value = value.item()
            for item in list(node.users):
                item.replace_all_uses_with(node)
                graph.erase_node(item)
        if isinstance(value, float) or (isinstance(value, torch.SymFloat) and not _is_plain(node)):
            for user in list(node.users):
                user.replace_input_with(node, guard_scalar(value))
            graph.erase_node(node)
        else:
            left.append(value)
    return GraphModule(function, graph), tuple(left)


def _is_float(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_cpu and value.dtype == torch.float64 and not value.dim()
    return isinstance(value, float | torch.SymFloat)


def _is_plain(number: Node) -> bool:
    return all(
        user.target in _ARITHMETIC and (tensors_of(user) or _is_plain(user))
        for user in number.users
    )
