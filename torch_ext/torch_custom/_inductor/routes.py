"""Decides for each node of a graph whether it is generated, or runs as an eager kernel.

Only what is listed here is generated, so an op that a later Inductor learns to lower stays right.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch._inductor.lowering import fallback_node_due_to_unsupported_type
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_custom._compat import private
from torch_custom._compat.private import OpOverload
from torch_custom._device.memory import DTYPES
from torch_custom._dispatch.registration import op_named
from torch_custom._inductor import gathers, layouts, lowerings, strided_views, sums, writes
from torch_custom._inductor.formulas import call_of, names_in, surely_fits
from torch_custom._inductor.graphs import (
    add_node,
    base_of,
    clone_before,
    is_builtin,
    is_foreign,
    is_on_device,
    is_view,
    name_of,
    numel_hint,
    tensors_of,
    uses_of,
    value_of,
)
from torch_custom._inductor.lowerings import Lowered
from torch_custom.ops.core.dtypes import FLOATS
from torch_custom.ops.fusion import indices
from torch_custom.ops.fusion.moments import moments

aten = torch.ops.aten
torch.fx.node.has_side_effect(indices.check)

# These are lowered to primitive ops that we generate, as views are. Most keep Inductor's own lowering.
_LOWERED = names_in("""
    _assert_scalar _assert_tensor_metadata _local_scalar_dense _make_token _sink_tokens
    _unsafe_index _unsafe_masked_index _unsafe_view amax amin any argmax argmin
    as_strided_copy as_strided_scatter cat clone constant_pad_nd convert_element_type copy copy_
    copy_strided device_put diagonal_copy diagonal_scatter empty empty_like empty_strided fma full
    glu inductor_force_stride_order inductor_lookup_seed inductor_randint inductor_random
    inductor_seeds iota isinf lift_fresh_copy max mean min moments new_empty new_empty_strided prod repeat
    resize rev scalar_tensor select_scatter signbit slice_scatter squeeze_copy sum
    sym_constrain_range sym_numel sym_size sym_storage_offset sym_stride
""")
_CHECKS_FLOATS = names_in("""
    _assert_async _linalg_check_errors bernoulli binary_cross_entropy binomial div floor_divide fmod
    masked_scatter multinomial normal poisson remainder
""")
# The position of the number that each fills with. The eager kernel refuses one that does not fit.
_FILLS = {"constant_pad_nd": 2, "full": 1, "scalar_tensor": 0}
_SUMS = {"mean": sums.mean, "prod": sums.prod, "sum": sums.sum}
_AS_STRIDED = {"as_strided": strided_views.view, "as_strided_copy": strided_views.copied}
# Inductor would put these in place by rules of its own. See Note [Order of writes].
_HIDDEN = names_in(
    "_unsafe_index_put as_strided_scatter diagonal_scatter index_put select_scatter slice_scatter"
)
_COLLECTIVES = ("c10d", "_c10d_functional", "_dtensor")

# The eager scatters, each with its in-place form.
_SCATTERS = {
    op: op_named(op.name().replace(name, f"{name}_"))
    for name in (
        "index_add",
        "index_put",
        "index_reduce",
        "scatter",
        "scatter_add",
        "scatter_reduce",
    )
    for op in (
        getattr(getattr(aten, name), overload) for overload in getattr(aten, name).overloads()
    )
    if private.is_dispatched(op.name().replace(name, f"{name}_"))
}
_SCATTERS[aten._unsafe_index_put.default] = _SCATTERS[aten.index_put.default]


@dataclass
class GraphInfo:
    devices: set[int] = field(default_factory=set)
    uses_host: bool = False
    has_checks: bool = False
    may_hold_lock: bool = True  # nothing in it can wait for another thread's use of the device
    may_replay: bool = True


def graph_info(lowering: Any) -> GraphInfo:
    while getattr(lowering, "parent", None):
        lowering = lowering.parent
    return lowering.orig_gm.meta["torch_custom"]


def place_checks(graph: Graph) -> None:
    """One check for each index and range, however many ops share them."""
    placed = set()
    for mark in graph.find_nodes(op="call_function", target=indices.checked):
        if mark.args not in placed:
            placed.add(mark.args)
            with graph.inserting_before(mark):
                add_node(graph, indices.check, *mark.args)
        mark.target, mark.args = aten.clone.default, mark.args[:1]


def _call_of(node: Node) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), lambda arg: arg.meta["val"])
    call = call_of(node.target, args, kwargs) if isinstance(node.target, OpOverload) else None
    return call if call and node.meta["val"].device.type == "custom" else None


def call_on_nodes(node: Node) -> Any:
    """As `call_of`, with nodes in place of their fakes."""
    call = _call_of(node)
    nodes = {id(value_of(operand)): operand for operand in node.all_input_nodes}
    if not call or len(nodes) < len(node.all_input_nodes):
        return None
    return call._replace(operands=[nodes.get(id(operand), operand) for operand in call.operands])


def _is_lowered(node: Node) -> bool:
    op: Any = node.target
    name, tensors = name_of(node), tensors_of(node, node.args)
    if op.is_view or name in ("copy_", "copy", "device_put", "convert_element_type"):
        return True
    if any(DTYPES[tensor.dtype].kind == "opaque" for tensor in tensors):
        return False
    if op is aten._unsafe_index_put.default:  # the decomposition made it of one position
        is_single = all(
            statically_known_true(index.numel() == 1) for index in tensors_of(node.args[1])
        )
        return is_single and not any(node.args[3:]) and _can_mask_indices(node)
    if op is aten._unsafe_index.Tensor:
        return _can_mask_indices(node)
    if name in _FILLS and len(node.args) > _FILLS[name]:
        return surely_fits(map_arg(node.args[_FILLS[name]], value_of), tensors[0].dtype)
    return name in _LOWERED


def _can_mask_indices(node: Any) -> bool:
    """A guard turns a bad index into 0, so there must be such an element."""
    table = value_of(node.args[0])
    return all(
        statically_known_true(size > 0)
        and value_of(index).device == table.device
        and value_of(index).dtype in (torch.int32, torch.int64)
        for size, index in zip(table.shape, node.args[1], strict=False)
        if index is not None
    )


def may_fail(node: Node) -> bool:
    """Whether the node may raise the device's flag."""
    if (
        node.op != "call_function"
        or not (is_builtin(node) or is_foreign(node))
        or not is_on_device(node)
    ):
        return False
    if is_foreign(node):
        return True
    if (
        _is_lowered(node)
        or _call_of(node)
        or node.target in (indices.token_after, indices.after_raise_pending)
    ):
        return False
    has_indices = any(
        tensor.dtype in (torch.int32, torch.int64) for tensor in tensors_of(node.args, node.kwargs)
    )
    return has_indices or name_of(node) in _CHECKS_FLOATS


def choose(graph: Graph) -> None:
    for node in graph.nodes:
        if node.op != "call_function" or not is_builtin(node):
            continue
        if not is_on_device(node):
            _realize_on_host(node)
            _keep_from_inductor(node)
        elif _is_lowered(node):
            _lower(node)
        elif call := _call_of(node):
            _use_formula(node, call)
        elif name_of(node) == "_assert_async":
            # It must stay an op that is known to have an effect.
            node.meta["should_fallback"] = True
        else:
            node.target = _eager(node)


def _eager(node: Any) -> Lowered:
    op = node.target
    if op in _SCATTERS and not fallback_node_due_to_unsupported_type(node):  # its copy is generated
        source = node.args[0]
        uses = private.flatten([(user.args, user.kwargs) for user in source.users])[0]
        is_spare = source.meta.get("is_scattered_copy") and sum(use is source for use in uses) == 1
        node.meta["is_scattered_copy"] = True
        return Lowered(op, writes.in_place if is_spare else writes.on_a_copy, _SCATTERS[op])
    if op in layouts.CONVOLUTIONS:
        return Lowered(op, layouts.convolution, op)
    needs_contiguous = name_of(node) in layouts.NEED_CONTIGUOUS
    return Lowered(op, layouts.on_contiguous if needs_contiguous else lowerings.eager, op)


def put_in_place(node: Any) -> Lowered:
    """The target for an `index_put` that may change its first argument."""
    if _is_lowered(node):
        return Lowered(node.target, writes.generated_put)
    return Lowered(node.target, writes.in_place, _SCATTERS[node.target])


def _lower(node: Any) -> None:
    op, name = node.target, name_of(node)
    if name in _HIDDEN or name in _AS_STRIDED or fallback_node_due_to_unsupported_type(node):
        _keep_from_inductor(node)
    elif op is aten.cat.default:
        _keep_results_out_of(node)
        node.target = Lowered(op, lowerings.cat)
    elif op is aten._unsafe_index.Tensor:
        node.target = Lowered(op, gathers.index_of_stored if _repeats(node) else gathers.index)
    elif op is moments:
        node.target = Lowered(op, sums.moments)
    elif name in _SUMS and op.namespace == "aten" and value_of(node).dtype in FLOATS:
        node.target = Lowered(op, _SUMS[name])


def _keep_from_inductor(node: Any) -> None:
    """The ops that Inductor would get wrong on any device."""
    op, name = node.target, name_of(node)
    if fallback_node_due_to_unsupported_type(node):
        node.target = _eager(node) if name in _HIDDEN else op
    elif name.startswith("as_strided"):
        _lower_as_strided(node)
    elif name in ("rand", "randint", "randn"):  # Inductor leaves them to a pass that we do not run
        node.target = _eager(node)
    elif name in _HIDDEN:
        node.target = Lowered(op, lowerings.inductors, op)


def _keep_results_out_of(cat: Node) -> None:
    """Inductor computes a part straight into the whole, and a result would then be a view of another."""
    for part in cat.all_input_nodes:
        base = base_of(part)
        if base.op == "call_function" and any(use.op == "output" for use in uses_of(base)):
            cat.replace_input_with(part, clone_before(cat, part))


def _lower_as_strided(node: Any) -> None:
    args, kwargs = map_arg((node.args, node.kwargs), value_of)
    base, is_scatter = node.args[0], name_of(node) == "as_strided_scatter"
    view = aten.as_strided.default(args[0], *args[1 + is_scatter :], **kwargs)
    while not is_scatter and is_view(base) and _has_same_elements(base):
        base = base.args[0]
    strided, result = strided_views.strided_view_of(view, tensors_of(base)[0]), value_of(node)
    function = writes.as_strided_scatter if is_scatter else _AS_STRIDED[name_of(node)]
    node.target = Lowered(lambda *_: result, function, strided)
    node.args, node.kwargs = (base, *node.args[1 : 1 + is_scatter]), {}


def _has_same_elements(view: Node) -> bool:
    return len({tensor.dtype for tensor in tensors_of(view, view.args[0])}) == 1


def _use_formula(node: Any, call: Any) -> None:
    leaves = private.flatten((node.args, node.kwargs))[0]
    places = {
        id(leaf.meta["val"]): lowerings.Argument(n)
        for n, leaf in enumerate(leaves)
        if isinstance(leaf, Node)
    }
    call = call._replace(operands=[places.get(id(operand), operand) for operand in call.operands])
    node.target = Lowered(node.target, lowerings.pointwise, call, node.meta["val"].device)


def _repeats(read: Any) -> bool:
    """Whether it takes each element of its table several times."""
    picked, table = tensors_of(read, read.args[0])
    return numel_hint(picked) >= 2 * numel_hint(table) and not is_view(read.args[0])


def _realize_on_host(node: Node) -> None:
    """Arithmetic on the CPU's numbers is done there once, and not again by each work-item."""
    is_arithmetic = torch.Tag.pointwise in node.target.tags and node.all_input_nodes  # type: ignore[union-attr]
    if (
        is_arithmetic
        and name_of(node) != "convert_element_type"
        and any(map(is_on_device, node.users))
    ):
        node.meta["inductor_realize_to_strides"] = True


def record_graph_info(module: GraphModule) -> None:
    info = module.meta["torch_custom"] = GraphInfo()
    for node in module.graph.nodes:
        for tensor in tensors_of(node):
            info.uses_host |= tensor.device.type != "custom"
            info.devices |= {tensor.device.index} if tensor.device.type == "custom" else set()
        info.has_checks |= may_fail(node)
        if is_foreign(node):
            op = node.args[0] if node.args and isinstance(node.args[0], OpOverload) else node.target
            info.may_hold_lock = False
            info.may_replay &= (
                isinstance(op, OpOverload)
                and op.namespace not in _COLLECTIVES
                and torch.Tag.cudagraph_unsafe not in op.tags
            )
