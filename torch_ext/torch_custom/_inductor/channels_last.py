"""Chooses the layout of a graph's convolutions.

With channels last, a 1 x 1 convolution is a plain GEMM, weights can be packed, and an epilogue can be fused.
Pointwise ops, pooling and interpolation follow their inputs, so a network is transposed only where it starts and ends.
Inductor gives results their eager strides.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch._inductor import ir
from torch.fx import Graph, Node

from torch_custom._inductor.graphs import depends_on_storage, numel_hint, value_of
from torch_custom.ops.core.memory_formats import convolution_keeps_format

aten = torch.ops.aten
_MIN_MULTIPLICATIONS = 1 << 16  # in all of a graph's convolutions


def convolutions_in(
    graph: Graph, min_channels: int, dtypes: Collection[torch.dtype], is_inference: bool
) -> set[Node]:
    """Those whose results are to have their channels last."""
    nodes = graph.find_nodes(op="call_function", target=aten.convolution.default)
    found = [
        node for node in nodes if value_of(node).dtype in dtypes and _suits(node, min_channels)
    ]
    if sum(map(_multiplications, found)) < _MIN_MULTIPLICATIONS:
        return set()
    # One alone would not repay two transposes, and a backward pass has its own layouts.
    if is_inference and len(found) > 1 and not any(map(depends_on_storage, graph.nodes)):
        return set(found)
    return set(filter(_has_channels_last, found))


def _suits(node: Any, min_channels: int) -> bool:
    result, weight, (*sizes, is_transposed, _, groups) = (
        value_of(node),
        value_of(node.args[1]),
        node.args[3:],
    )
    numbers = (*weight.shape, groups, *(size for each in sizes for size in each))
    return (
        result.device.type == "custom"
        and not is_transposed
        and all(isinstance(number, int) for number in numbers)
        and weight.shape[0] >= min_channels
        and numel_hint(result) > 0
        and numel_hint(value_of(node.args[0])) > 0
    )


def _multiplications(node: Any) -> int:
    return numel_hint(value_of(node)) * value_of(node.args[1])[0].numel()


def _has_channels_last(node: Any) -> bool:
    """In eager mode."""
    input, weight = map(value_of, node.args[:2])
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    is_asked_for = any(
        torch._prims_common.suggest_memory_format(each) == formats.get(each.dim())
        for each in (input, weight)
    )
    return is_asked_for and convolution_keeps_format(input.dim(), input.dtype)


def required(tensor: Any) -> Any:
    """For Inductor's IR: it is copied only if it already has another layout."""
    rank = len(tensor.get_size())
    return ir.ExternKernel.require_stride_order(tensor, [rank - 1, 0, *range(rank - 2, 0, -1)])
