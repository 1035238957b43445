"""Puts every write to a graph's inputs after every bounds check, so that a call that fails changes nothing.

Such a write then looks at the status record, on the device, and does nothing if a check has failed.
"""

from typing import Any

import torch
from torch._inductor.fx_passes.reinplace import inplaceable_ops
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph, Node, map_arg

from torch_custom._compat.private import storage_identity
from torch_custom._inductor import lowerings
from torch_custom._inductor.routes import add_node, may_fail, tensors_of
from torch_custom.ops.fusion import indices

aten = torch.ops.aten
# Inductor makes these write straight into an input that they replace. Each has the position of its values.
_SCATTERS = {
    aten.index_put.default: 2,
    aten._unsafe_index_put.default: 2,
    aten.slice_scatter.default: 1,
    aten.select_scatter.default: 1,
    aten.diagonal_scatter.default: 1,
    aten.as_strided_scatter.default: 1,
}


def follow_checks(graph: Graph) -> None:
    copies = list(graph.find_nodes(op="call_function", target=aten.copy_.default))
    if not copies or not any(map(may_fail, graph.nodes)):
        return
    storages = {storage_identity(one.args[0].meta["val"]) for one in copies}

    def is_written(node: Node) -> bool:
        return any(storage_identity(one) in storages for one in tensors_of(node))

    scatters = [one for one in graph.nodes if one.target in _SCATTERS and is_written(one.args[0])]
    for node in scatters:
        _check_ahead(node)
    checks = [one for one in graph.nodes if may_fail(one) and one not in scatters]
    needed_first = _ancestors(checks)
    direct = [one for one in scatters if one not in needed_first and _is_guarded(one)]
    for node in list(graph.nodes):
        if node not in direct and (node in scatters or _may_write_in_place(node)):
            _work_on_copies(node, is_written)
    if not (earlier := [part for one in checks for part in _results_of(one)]):
        return
    with graph.inserting_before(graph.output_node()):
        token = add_node(graph, indices.token_after, earlier)
    for node in direct:
        _follow(node, _SCATTERS[node.target], token)
    for node in copies:
        if _first_scatter(node.args[1]) not in direct:
            _follow(node, 1, token)
    stable_topological_sort(graph)


def _check_ahead(node: Any) -> None:
    """An eager scatter's own check would come after other writes."""
    if node.target is not aten.index_put.default:
        return
    dim = number = 0
    for index in node.args[1]:
        value = index and index.meta["val"]
        is_mask = index is not None and value.dtype in (torch.bool, torch.uint8)
        with node.graph.inserting_before(node):
            if index is not None and not is_mask and value.device.type == "custom":
                size = node.meta["val"].shape[dim]
                size = (
                    size
                    if isinstance(size, int)
                    else add_node(node.graph, aten.sym_size.int, node.args[0], dim)
                )
                add_node(node.graph, indices.check, index, size, "aten::index_put", number)
        covered = value.dim() if is_mask else 1
        dim, number = dim + covered, number + covered * (index is not None)


def _ancestors(nodes: list[Node]) -> set[Node]:
    found: set[Node] = set()
    waiting = list(nodes)
    while waiting:
        fresh = set(waiting.pop().all_input_nodes) - found
        found |= fresh
        waiting += fresh
    return found


def _is_guarded(node: Node) -> bool:
    """Generated kernels are. They serve neither the CPU nor complex numbers."""
    return all(
        one.device.type == "custom" and not one.is_complex() for one in tensors_of(node, node.args)
    )


def _may_write_in_place(node: Node) -> bool:
    return node.target in inplaceable_ops or "auto_functionalized" in getattr(
        node.target, "__name__", ""
    )


def _work_on_copies(node: Node, is_written: Any) -> None:
    with node.graph.inserting_before(node):
        node.args, node.kwargs = map_arg(
            (node.args, node.kwargs),
            lambda one: add_node(node.graph, aten.clone.default, one) if is_written(one) else one,
        )


def _results_of(node: Node) -> list[Node]:
    """Tensors on the device that exist only once the node has run."""
    if node.target in (aten._assert_async.default, aten._assert_async.msg):
        with node.graph.inserting_before(node):
            return [add_node(node.graph, indices.assertion, *node.args)]
    parts = [node] if isinstance(node.meta.get("val"), torch.Tensor) else node.users
    return [
        one
        for one in parts
        if isinstance(one.meta.get("val"), torch.Tensor) and not one.meta["val"].is_cpu
    ][:1]


def _first_scatter(node: Any) -> Node | None:
    """Of a chain in which each changes the result of the one before."""
    first = None
    while node.target in _SCATTERS:
        first, node = node, node.args[0]
    return first


def _follow(node: Node, position: int, token: Node) -> None:
    value: Any = node.args[position]
    with node.graph.inserting_before(node):
        later = add_node(node.graph, indices.after_settling, value, token)
    if _is_guarded(node):
        later.target = lowerings.Lowered(indices.after_settling, lowerings.after)
    node.update_arg(position, later)
