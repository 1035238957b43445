"""Decides for each node of a graph whether it is generated, or runs as an eager kernel.

Only what is listed here is generated, so an op that a later Inductor learns to lower stays right.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._inductor.fx_passes.reinplace import InplaceableOp, inplaceable_ops
from torch.fx import Graph, GraphModule, Node, map_arg

from torch_custom._compat import private
from torch_custom._compat.private import OpOverload
from torch_custom._device.memory import DTYPES
from torch_custom._dispatch.registration import op_named
from torch_custom._inductor import lowerings
from torch_custom._inductor.formulas import call_of, names_in
from torch_custom.ops.fusion import indices

aten = torch.ops.aten
torch.fx.node.has_side_effect(indices.check)

# Inductor's lowerings of these use only steps that we generate. So do its views.
_LOWERED = names_in("""
    _assert_scalar _assert_tensor_metadata _local_scalar_dense _make_token _sink_tokens
    _unsafe_index _unsafe_masked_index _unsafe_view amax amin any arange argmax argmin
    as_strided_copy as_strided_scatter cat clone constant_pad_nd convert_element_type copy copy_
    copy_strided device_put diagonal_copy diagonal_scatter empty empty_like empty_strided fma full
    glu inductor_force_stride_order inductor_lookup_seed inductor_randint inductor_random
    inductor_seeds iota isinf lift_fresh_copy max mean min new_empty new_empty_strided prod repeat
    resize rev scalar_tensor select_scatter signbit slice_scatter squeeze_copy sum
    sym_constrain_range sym_numel sym_size sym_storage_offset sym_stride
""")
# On integers Inductor's own lowering is as exact, and can turn the result into an address.
_ADDRESS_ARITHMETIC = names_in("add clamp_max clamp_min maximum minimum mul neg sub")
_CHECKS_FLOATS = names_in("""
    _assert_async _linalg_check_errors bernoulli binary_cross_entropy binomial div floor_divide fmod
    masked_scatter multinomial normal poisson remainder
""")
_OURS = ("aten", "prims", "torch_custom", "_torch_custom", "inductor")
_COLLECTIVES = ("c10d", "_c10d_functional", "_dtensor")

_SCATTERS = {
    op: lowerings.Lowered(op, lowerings.on_a_copy, op_named(op.name().replace(name, f"{name}_")))
    for name in (
        "index_add",
        "index_put",
        "index_reduce",
        "scatter",
        "scatter_add",
        "scatter_reduce",
    )
    for op in (getattr(getattr(aten, name), one) for one in getattr(aten, name).overloads())
    if private.is_dispatched(op.name().replace(name, f"{name}_"))
}
_SCATTERS[aten._unsafe_index_put.default] = _SCATTERS[aten.index_put.default]
# So that a put into an input, such as a cache of keys, copies nothing.
inplaceable_ops[_SCATTERS[aten.index_put.default]] = InplaceableOp(
    lowerings.Lowered(aten.index_put_.default, lowerings.in_place, aten.index_put_.default), 0
)


@dataclass
class Facts:
    devices: set[int] = field(default_factory=set)
    uses_host: bool = False
    has_checks: bool = False
    may_hold_lock: bool = True  # nothing in it can wait for another thread's use of the device
    may_replay: bool = True


def facts_of(lowering: Any) -> Facts:
    while getattr(lowering, "parent", None):
        lowering = lowering.parent
    return lowering.orig_gm.meta["torch_custom"]


def tensors_of(*values: Any) -> list[Tensor]:
    """What the nodes among the values stand for."""
    found = private.flatten(map_arg(values, lambda node: node.meta.get("val")))[0]
    return [one for one in found if isinstance(one, Tensor)]


def add_node(graph: Graph, op: Any, *args: Any) -> Node:
    node = graph.call_function(op, args)
    with tensors_of(args)[0].fake_mode:  # type: ignore[attr-defined]
        node.meta["val"] = op(*map_arg(args, lambda one: one.meta["val"]))
    return node


def place_checks(graph: Graph) -> None:
    """One check for each index and rule, however many ops share them."""
    placed = set()
    for mark in graph.find_nodes(op="call_function", target=indices.checked):
        if mark.args not in placed:
            placed.add(mark.args)
            with graph.inserting_before(mark):
                add_node(graph, indices.check, *mark.args)
        mark.target, mark.args = aten.clone.default, mark.args[:1]


def _name(node: Node) -> str:
    return node.target.overloadpacket.__name__ if isinstance(node.target, OpOverload) else ""


def _is_builtin(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.namespace in _OURS


def _is_foreign(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OperatorBase) and not _is_builtin(node)


def is_on_device(node: Node) -> bool:
    return any(one.device.type == "custom" for one in tensors_of(node, node.args, node.kwargs))


def _call_of(node: Node) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), lambda one: one.meta["val"])
    call = call_of(node.target, args, kwargs) if isinstance(node.target, OpOverload) else None
    return call if call and node.meta["val"].device.type == "custom" else None


def _is_lowered(node: Node) -> bool:
    op: Any = node.target
    tensors = tensors_of(node, node.args)
    if op.is_view or _name(node) in ("copy_", "copy", "device_put", "convert_element_type"):
        return True
    if any(DTYPES[one.dtype].kind == "opaque" for one in tensors):
        return False
    if op is aten._unsafe_index_put.default:  # the decomposition made it of one position
        return all(
            torch.fx.experimental.symbolic_shapes.statically_known_true(one.numel() == 1)
            for one in tensors_of(node.args[1])
        ) and not any(node.args[3:])
    if _name(node) in _ADDRESS_ARITHMETIC and all(one.dtype == torch.int64 for one in tensors):
        return True
    return _name(node) in _LOWERED


def may_fail(node: Node) -> bool:
    """Whether the node may raise the device's flag."""
    if (
        node.op != "call_function"
        or not (_is_builtin(node) or _is_foreign(node))
        or not is_on_device(node)
    ):
        return False
    if _is_foreign(node):
        return True
    if (
        _is_lowered(node)
        or _call_of(node)
        or node.target in (indices.token_after, indices.after_settling)
    ):
        return False
    has_indices = any(
        one.dtype in (torch.int32, torch.int64) for one in tensors_of(node.args, node.kwargs)
    )
    return has_indices or _name(node) in _CHECKS_FLOATS


def choose(module: GraphModule) -> None:
    module.meta["torch_custom"] = _facts(module)
    for node in module.graph.nodes:
        if node.op != "call_function" or not _is_builtin(node):
            continue
        if not is_on_device(node):
            _finish_on_host(node)
        elif _is_lowered(node) and node.target is aten.cat.default:
            node.target = lowerings.Lowered(node.target, lowerings.cat)
        elif _is_lowered(node):
            _finish_table_first(node)
        elif call := _call_of(node):
            _use_formula(node, call)
        elif _name(node) == "_assert_async":
            node.meta["should_fallback"] = (
                True  # it must stay an op that is known to have an effect
            )
        else:
            node.target = _SCATTERS.get(node.target) or lowerings.Lowered(
                node.target, lowerings.eager, node.target
            )


def _use_formula(node: Any, call: Any) -> None:
    leaves = private.flatten((node.args, node.kwargs))[0]
    places = {
        id(one.meta["val"]): lowerings.Argument(n)
        for n, one in enumerate(leaves)
        if isinstance(one, Node)
    }
    call = call._replace(operands=[places.get(id(one), one) for one in call.operands])
    node.target = lowerings.Lowered(node.target, lowerings.pointwise, call, node.meta["val"].device)


def _finish_table_first(node: Any) -> None:
    """A read that takes each element several times would otherwise compute it each time."""
    if node.target is not aten._unsafe_index.Tensor:
        return
    table, (picked, whole) = node.args[0], tensors_of(node, node.args[0])
    is_computed = isinstance(table.target, lowerings.Lowered | OpOverload) and not getattr(
        table.target, "is_view", False
    )
    if is_computed and _usual_count(picked) >= 2 * _usual_count(whole):
        table.meta["inductor_realize_to_strides"] = True


def _usual_count(tensor: Tensor) -> int:
    """In the call that is being compiled. 0 if it depends on the data."""
    count: Any = tensor.numel()
    return count if isinstance(count, int) else count.node.hint or 0


def _finish_on_host(node: Node) -> None:
    """Arithmetic on the CPU's numbers is done there once, and not again by each work-item."""
    is_arithmetic = torch.Tag.pointwise in node.target.tags and node.all_input_nodes  # type: ignore[union-attr]
    if (
        is_arithmetic
        and _name(node) != "convert_element_type"
        and any(map(is_on_device, node.users))
    ):
        node.meta["inductor_realize_to_strides"] = True


def _facts(module: GraphModule) -> Facts:
    facts = Facts()
    for node in module.graph.nodes:
        for tensor in tensors_of(node):
            facts.uses_host |= tensor.device.type != "custom"
            facts.devices |= {tensor.device.index} if tensor.device.type == "custom" else set()
        facts.has_checks |= may_fail(node)
        if _is_foreign(node):
            op = node.args[0] if node.args and isinstance(node.args[0], OpOverload) else node.target
            facts.may_hold_lock = False
            facts.may_replay &= (
                isinstance(op, OpOverload)
                and op.namespace not in _COLLECTIVES
                and torch.Tag.cudagraph_unsafe not in op.tags
            )
    return facts
