"""Removes the copies and views that change nothing, where no program could tell."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from torch_custom._inductor.graphs import (
    base_of,
    depends_on_storage,
    is_foreign,
    is_view,
    uses_of,
    value_of,
)

aten = torch.ops.aten
# Where the result is laid out like the argument at this position, it holds the same values.
_SOURCES = {
    aten.alias.default: 0,
    aten.reshape.default: 0,
    aten.slice.Tensor: 0,
    aten.clone.default: 0,
    aten.copy.default: 1,
    aten.slice_scatter.default: 1,
    torch.ops.prims.convert_element_type.default: 0,
}


def remove_needless(graph: Graph) -> None:
    for node in [node for node in graph.nodes if node.target in _SOURCES]:
        source: Any = node.args[_SOURCES[node.target]]
        if isinstance(source, Node) and _are_alike(node, source) and not _is_needed(node, source):
            node.replace_all_uses_with(source)
            graph.erase_node(node)


def _are_alike(*nodes: Node) -> bool:
    first, second = fakes = [value_of(node) for node in nodes]
    if not all(isinstance(fake, Tensor) and fake.layout == torch.strided for fake in fakes):
        return False
    kinds = {(fake.dtype, fake.device, fake.dim(), fake.is_conj(), fake.is_neg()) for fake in fakes}
    return len(kinds) == 1 and statically_known_true(
        sym_eq((*first.shape, *first.stride()), (*second.shape, *second.stride()))
    )


def _is_needed(node: Node, source: Node) -> bool:
    if is_view(node):
        return any(user.op == "output" for user in node.users)
    if _has_storage_user(node):
        return True
    base = base_of(source)
    return _escapes(node) and (base.op != "call_function" or _escapes(base) or _may_alias(base))


def _escapes(node: Node) -> bool:
    """Whether the caller gets its memory. What is copied to an input may come to be that input."""
    return any(use.op == "output" or use.target is aten.copy_.default for use in uses_of(node))


def _may_alias(node: Node) -> bool:
    """The results of control flow and of ops that write in place may be their operands."""
    return is_foreign(node) or any(map(is_foreign, node.all_input_nodes[:1]))


def _has_storage_user(node: Node) -> bool:
    """One that may write to it, or that depends on its place in a storage."""
    return any(
        is_foreign(user) or depends_on_storage(user) or (is_view(user) and _has_storage_user(user))
        for user in node.users
    )
