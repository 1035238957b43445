"""Results that are views of an input, or of the same tensor as another result.

AOTAutograd rebuilds such a view from strides and an offset, which are wrong after a write or a change of
dtype. Here the compiled graph returns the base instead, and the program's own view ops run after it.
"""

import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from torch_custom._inductor.graphs import (
    all_nodes,
    overloads_of,
    source_of,
    storage_of,
    tensors_of,
    value_of,
)


def split_off(module: GraphModule) -> Callable[[Any], Any] | None:
    """Changes Dynamo's graph. Returns what turns its compiled form into the whole program, if it must."""
    output: Any = module.graph.output_node()
    results, inputs = output.args[0], list(module.graph.find_nodes(op="placeholder"))
    if not isinstance(results, list | tuple) or not all(isinstance(node, Node) for node in results):
        return None
    holders = Counter(map(storage_of, {*results, *inputs}))
    views: set[Node] = set()
    for node in results:
        if storage_of(node) is not None and holders[storage_of(node)] > 1:
            while source := source_of(node):
                views.add(node)
                node = source
    if not views or not _can_run_later(module):
        return None
    later = _with_their_shapes(views)
    needed = [*results, *(operand for node in later for operand in _operands(node))]
    at_hand = {*later, *inputs}
    computed = [node for node in dict.fromkeys(needed) if node not in at_hand]
    output.args = (tuple(computed),)
    module.recompile()

    def around(compiled: Any) -> Any:
        graph = Graph()
        nodes = {node: graph.placeholder(node.name) for node in inputs}
        found = graph.call_function(_plain(compiled), tuple(nodes.values()))
        for index, node in enumerate(computed):
            nodes[node] = graph.call_function(operator.getitem, (found, index))
        for node in later:
            same = _same_operand(node)
            nodes[node] = nodes[same] if same else graph.node_copy(node, nodes.__getitem__)
        graph.output(tuple(nodes[node] for node in results))
        return GraphModule({}, graph).forward

    return around


def _plain(compiled: Any) -> Callable[..., Any]:
    def compiled_graph(*inputs: Any) -> Any:
        return compiled(*inputs)

    return compiled_graph


def _same_operand(node: Node) -> Node | None:
    source = source_of(node)
    return source if source and value_of(node) is value_of(source) else None


def _operands(node: Node) -> list[Node]:
    same = _same_operand(node)
    return [same] if same else node.all_input_nodes


def _with_their_shapes(views: set[Node]) -> list[Node]:
    """In order, with the nodes that make their tuples of sizes, which a graph cannot return."""
    found, waiting = set(views), list(views)
    while waiting:
        for operand in _operands(waiting.pop()):
            if isinstance(value_of(operand), tuple | list) and not tensors_of(operand):
                found.add(operand)
                waiting.append(operand)
    return sorted(found)


def _can_run_later(module: GraphModule) -> bool:
    """Not if a base's shape changes, or autograd is switched on or off, between a view and the end."""
    has_gradients = any(fake.requires_grad for fake in tensors_of(module.graph.output_node().args))
    return not any(
        any(torch.Tag.inplace_view in op.tags for op in overloads_of(node))
        or (has_gradients and node.target is torch._C._set_grad_enabled)
        for node in all_nodes(module)
    )
