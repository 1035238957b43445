"""Gives the linear layers that share an input, such as those of queries, keys and values, one GEMM."""

from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, Node

from custom_backend.kernels.matmul.packed_weights import MAX_SOURCES
from torch_custom._inductor.epilogues import is_worth_a_kernel
from torch_custom._inductor.graphs import add_node, uses_of, value_of
from torch_custom.ops.fusion.epilogues import projections

aten = torch.ops.aten


def merge(graph: Graph) -> None:
    """For inference, once epilogues have taken the GEMMs that they can."""
    alike: dict[object, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        is_matmul = node.target in (aten.mm.default, aten.addmm.default) and not node.kwargs
        if is_matmul and (key := _key_of(node)):
            alike[key].append(node)
    for nodes in alike.values():
        for start in range(0, len(nodes) - 1, MAX_SOURCES):
            _merge(graph, nodes[start : start + MAX_SOURCES])


def _key_of(node: Any) -> object:
    """Each layer has its own view of the input. A result of the graph must not share memory with another."""
    *bias, input, weight = node.args
    stored = weight.args[0] if weight.target is aten.permute.default else weight
    if not all(each.op == "placeholder" for each in (stored, *bias)) or not is_worth_a_kernel(
        node, input
    ):
        return None
    if any(use.op == "output" or use.target is aten.copy_.default for use in uses_of(node)):
        return None
    if any(value_of(each).shape != value_of(node).shape[1:] for each in bias):
        return None
    source = input.args[0] if input.target is aten.reshape.default else input
    return source, len(bias), str(value_of(weight).shape), str(value_of(weight).stride())


def _merge(graph: Graph, nodes: list[Any]) -> None:
    first, weights = nodes[0], [node.args[-1] for node in nodes]
    for weight in weights:
        if weight > first:
            first.prepend(weight)
    with graph.inserting_before(first):
        biases = None
        if first.target is aten.addmm.default:
            joined = add_node(graph, aten.cat.default, [node.args[0] for node in nodes])
            biases = add_node(graph, aten.reshape.default, joined, [len(nodes), 1, -1])
        merged = add_node(graph, projections, first.args[-2], weights, biases)
        parts = [add_node(graph, aten.select.int, merged, 0, n) for n in range(len(nodes))]
    for node, part in zip(nodes, parts, strict=True):
        node.replace_all_uses_with(part)
        graph.erase_node(node)
