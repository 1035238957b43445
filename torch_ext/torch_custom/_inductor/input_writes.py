"""Orders a graph's writes to its inputs.

Note [Order of writes]
~~~~~~~~~~~~~~~~~~~~~~
AOTAutograd's graph is functional: a node stands for a value, which never changes. It ends with a
`copy_` to each input that the program changed. Inductor does not keep to that meaning: a view is only
a name for its base's memory, and a pointwise result is computed wherever it is used. Both would see a
write that the program made later. These rules restore the meaning.

    x[i] = v            x1 = index_put(x, i, v)     in place, by rule 2
    y = x * 2           y = mul(x1, 2)              stored before the next write, by rule 3
    x[0] = 0            x2 = select_scatter(x1, 0)  in place, by rule 2
                        copy_(x, x2)                nothing is left to do

1. No view of an input is read at or after a write to that input. Whatever would be is cloned first.
2. A scatter writes straight into an input only if the scatters alone make the input's last value,
   and nothing uses an earlier value afterwards. Any other input is written once, at the end.
3. Before a write, every pending computation that reads the input is stored (`writes.py`).
4. A write shares a kernel with another use of its buffer only if both visit the same element at the
   same step (`scheduling.py`).
5. Every write follows every bounds check. It looks at the status record, on the device, and does
   nothing if a check has failed. So a call that fails changes nothing.

Inductor's own pass that puts ops in place sees no scatter, since `routes.py` has renamed them all, and
other ops are given clones of the inputs.
"""

from typing import Any

import torch
from torch._inductor.fx_passes.reinplace import inplaceable_ops
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from torch_custom._inductor import saved, strided_views, writes
from torch_custom._inductor.graphs import (
    add_node,
    base_of,
    clone_before,
    input_copies,
    is_view,
    tensors_of,
    uses_of,
    value_of,
)
from torch_custom._inductor.lowerings import Lowered
from torch_custom._inductor.routes import may_fail, put_in_place
from torch_custom.ops.fusion import indices

aten = torch.ops.aten
_PUTS = (aten.index_put.default, aten._unsafe_index_put.default)
_VIEW_OF = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
}


def order(module: GraphModule) -> None:
    graph = module.graph
    copies: list[Any] = input_copies(graph)
    if not copies:
        return
    written = {base_of(copy.args[0]) for copy in copies}
    chains = {copy: _chain_to(copy) for copy in copies}
    scatters = {node for chain in chains.values() for node in chain}
    _give_clones(graph, written, written | scatters)
    for copy in copies:
        if base_of(copy.args[1]) in written:
            copy.update_arg(1, clone_before(copies[0], copy.args[1]))
    _follow_checks(graph, chains)
    first_saved = module.meta.get(saved.FIRST_SAVED)
    results: Any = graph.output_node().args[0]
    for_backward = [] if first_saved is None else results[first_saved:]
    kept = {base_of(node) for node in for_backward if isinstance(node, Node)}
    for copy, chain in chains.items():
        is_in_place = chain and kept.isdisjoint(chain) and _leaves_no_readers(copy, chain)
        chains[copy] = chain if is_in_place else []
    for copy, chain in chains.items():
        _end_with(copy, writes.already_written if chain else writes.before_write)
        for node in chain:
            _put_in_place(node, copy.args[0], chain)


def _is_generated(node: Node) -> bool:
    """Generated kernels can look at the status record. They serve neither the CPU nor complex numbers."""
    tensors = tensors_of(node, node.args)
    return all(tensor.device.type == "custom" and not tensor.is_complex() for tensor in tensors)


def _chain_to(copy: Any) -> list[Node]:
    """The scatters, first to last, if they alone turn the input into what `copy` gives it."""
    target, node = copy.args[:2]
    chain: list[Node] = []
    while node is not target:
        is_scatter = node.target in _PUTS or (
            node.target in _VIEW_OF and _has_static_position(node)
        )
        if is_scatter and _is_generated(node):
            chain.insert(0, node)
        elif node.target is not aten.reshape.default or not value_of(target).is_contiguous():
            return []
        node = node.args[0]
    return chain


def _give_clones(graph: Graph, inputs: set[Node], versions: set[Node]) -> None:
    """To the ops that Inductor may put in place, and to the views that it does not see through."""
    for node in list(graph.nodes):
        name = getattr(node.target, "__name__", "")
        may_write = "functional" in name and isinstance(node.target, torch._ops.HigherOrderOperator)
        may_write |= node.target in inplaceable_ops and node.target not in _PUTS
        if may_write or _is_opaque_view(node):
            for operand in node.all_input_nodes:
                if base_of(operand) in versions:
                    node.replace_input_with(operand, clone_before(node, operand))


def _is_opaque_view(node: Node) -> bool:
    """It runs as an eager op, and its result is a buffer of another name."""
    if not is_view(node):
        return False
    kinds = {
        (fake.itemsize, fake.is_conj(), fake.is_neg()) for fake in tensors_of(node, node.args[0])
    }
    is_read = any(use.op != "output" for use in uses_of(node))
    return is_read and (len(kinds) > 1 or any(fake.is_complex() for fake in tensors_of(node)))


def _leaves_no_readers(copy: Any, chain: list[Node]) -> bool:
    """Whether each value of the input is used for the last time by the scatter that changes it."""
    return all(
        use is copy or not use > scatter
        for before, scatter in zip([copy.args[0], *chain], chain, strict=False)
        for use in uses_of(before)
    )


def _end_with(copy: Any, lowering: Any) -> None:
    with copy.graph.inserting_before(copy):
        ready = copy.graph.call_function(Lowered(_second, lowering), copy.args[:2])
    ready.meta["val"] = value_of(copy.args[1])
    copy.update_arg(1, ready)


# What the lowerings stand for, should a pass run them on fakes.
def _first(base: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
    return base


def _second(_: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    return value


def _put_in_place(node: Any, target: Node, chain: list[Node]) -> None:
    def apart(operand: Node) -> Node:
        return clone_before(node, operand) if base_of(operand) in (target, *chain) else operand

    if node.target in _PUTS:
        node.args = (node.args[0], *map_arg(node.args[1:], apart))
        node.target = put_in_place(node)
        return
    whole = value_of(target)
    view = whole.view(value_of(node).shape) if whole.is_contiguous() else whole
    nested = _nested(node)
    for scatter in nested:
        args, kwargs = map_arg((scatter.args[2:], scatter.kwargs), value_of)
        view = _VIEW_OF[scatter.target](view, *args, **kwargs)
    node.target = Lowered(_first, writes.through_view, strided_views.strided_view_of(view, whole))
    node.args, node.kwargs = (node.args[0], apart(nested[-1].args[1])), {}


def _nested(outer: Any) -> list[Any]:
    """`x[a][b] = v` scatters into a view and then puts that back. Only the innermost part changes."""
    inner = outer.args[1]
    if outer.target not in _VIEW_OF or inner.target not in _VIEW_OF:
        return [outer]
    view = inner.args[0]
    wanted = _VIEW_OF[outer.target], (outer.args[0], *outer.args[2:]), outer.kwargs
    is_same = (view.target, view.args, view.kwargs) == wanted and _has_static_position(inner)
    return [outer, *_nested(inner)] if is_same else [outer]


def _has_static_position(node: Node) -> bool:
    """One that depends on no tensor's data."""
    return not free_unbacked_symbols(map_arg(node.args[2:], value_of))


# Rule 5.


def _follow_checks(graph: Graph, chains: dict[Any, list[Node]]) -> None:
    """A chain that a check depends on cannot follow it, and is emptied."""
    if not any(map(may_fail, graph.nodes)):
        return
    scatters = {node for chain in chains.values() for node in chain}
    for node in sorted(scatters):
        _check_ahead(node)
    checks = [node for node in graph.nodes if may_fail(node) and node not in scatters]
    earlier = [part for check in checks for part in _results_of(check)]
    if not earlier:
        return
    needed_first = _ancestors(checks)
    with graph.inserting_before(graph.output_node()):
        token = add_node(graph, indices.token_after, earlier)
    for copy, chain in chains.items():
        if chain and not needed_first.isdisjoint(_nested(chain[0])):
            chain.clear()
        if chain:
            _follow(_nested(chain[0])[-1], 2 if chain[0].target in _PUTS else 1, token)
        else:
            _follow(copy, 1, token)
    moved, output = {token}, graph.output_node()
    for node in list(graph.nodes):  # what now depends on the token goes after it, in the same order
        if node is not output and not moved.isdisjoint(node.all_input_nodes):
            moved.add(node)
            output.prepend(node)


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


def _results_of(node: Node) -> list[Node]:
    """Tensors on the device that exist only once the node has run."""
    if node.target in (aten._assert_async.default, aten._assert_async.msg):
        with node.graph.inserting_before(node):
            return [add_node(node.graph, indices.assertion, *node.args)]
    parts = [node] if isinstance(node.meta.get("val"), torch.Tensor) else node.users
    return [
        part
        for part in parts
        if isinstance(part.meta.get("val"), torch.Tensor) and not part.meta["val"].is_cpu
    ][:1]


def _follow(node: Node, position: int, token: Node) -> None:
    value: Any = node.args[position]
    with node.graph.inserting_before(node):
        later = add_node(node.graph, indices.after_raise_pending, value, token)
    if _is_generated(node):
        later.target = Lowered(indices.after_raise_pending, writes.after)
    node.update_arg(position, later)
