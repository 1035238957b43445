"""Questions about FX graphs that several passes ask."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from torch_custom._compat import private
from torch_custom._compat.private import OpOverload

aten = torch.ops.aten

# Their schemas do not say that they are views.
UNMARKED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift")
_OUR_NAMESPACES = ("aten", "prims", "torch_custom", "_torch_custom", "inductor")


def value_of(node: Node) -> Any:
    """The fake that the node stands for, in Dynamo's graphs and in AOTAutograd's."""
    return node.meta.get("example_value", node.meta.get("val"))


def tensors_of(*values: Any) -> list[Tensor]:
    """What the nodes among the values stand for."""
    found = private.flatten(map_arg(values, value_of))[0]
    return [leaf for leaf in found if isinstance(leaf, Tensor)]


def numel_hint(tensor: Tensor) -> int:
    """In the call that is being compiled. 0 if it depends on the data."""
    count: Any = tensor.numel()
    return count if isinstance(count, int) else count.node.hint or 0


def storage_of(value: Any) -> int | None:
    """Tells apart the memory of tensors, or of the fakes that nodes stand for."""
    value = value_of(value) if isinstance(value, Node) else value
    has_memory = isinstance(value, Tensor) and not is_traceable_wrapper_subclass(value)
    return private.storage_identity(value) if has_memory and torch._C._has_storage(value) else None


def overloads_of(node: Any) -> list[OpOverload]:
    """The ops that a node of Dynamo's graph may call. A function or a method goes by its name."""
    if isinstance(node.target, OpOverload):
        return [node.target]
    packet = node.target
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
        packet = getattr(aten, name, None) if name[:2] not in ("", "__") else None
    is_op = isinstance(packet, torch._ops.OpOverloadPacket)
    return [getattr(packet, name) for name in packet.overloads()] if is_op else []


def source_of(node: Node) -> Node | None:
    """The operand that a node of Dynamo's graph is a view of. An op in place returns its very operand."""
    storages = set(map(storage_of, tensors_of(node)))
    for operand in node.all_input_nodes if len(storages) == 1 else ():
        if value_of(operand) is value_of(node):
            return operand
    is_view = node.target in (operator.getitem, getattr) or any(
        op.is_view for op in overloads_of(node)
    )
    if not is_view or not node.args or len(storages) != 1:
        return None
    first: Any = node.args[0]
    if not isinstance(first, Node) or not (isinstance(value_of(first), Tensor) or source_of(first)):
        return None  # an item of a list that is not one of views
    return first if set(map(storage_of, tensors_of(first))) == storages else None


def all_nodes(module: GraphModule) -> Iterator[Node]:
    """Those of subgraphs too."""
    for part in module.modules():
        if isinstance(part, GraphModule):
            yield from part.graph.nodes


def is_call_for_device(args: Sequence[Any]) -> bool:
    """For the arguments of `compile_fx`: a module and its inputs."""
    if len(args) < 2 or not isinstance(args[0], GraphModule):
        return False
    tensors = tensors_of(list(all_nodes(args[0])), list(args[1]))
    return any(tensor.device.type == "custom" for tensor in tensors)


def is_on_device(node: Node) -> bool:
    tensors = tensors_of(node, node.args, node.kwargs)
    return any(tensor.device.type == "custom" for tensor in tensors)


def name_of(node: Node) -> str:
    return node.target.overloadpacket.__name__ if isinstance(node.target, OpOverload) else ""


def is_builtin(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.namespace in _OUR_NAMESPACES


def is_foreign(node: Node) -> bool:
    """Another library's op, a collective, or control flow."""
    return isinstance(node.target, torch._ops.OperatorBase) and not is_builtin(node)


def is_view(node: Any) -> bool:
    """Whether its result may share memory with its first argument."""
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return isinstance(node.target, OpOverload) and (
        node.target.is_view or name_of(node) in UNMARKED_VIEWS
    )


def depends_on_storage(node: Node) -> bool:
    """Whether what it does depends on where its operand's elements lie."""
    names = ("as_strided", "resize", "view_as_complex", "set")
    return node.target is aten.view.dtype or name_of(node).startswith(names)


def base_of(node: Any) -> Node:
    while is_view(node):
        node = node.args[0]
    return node


def uses_of(node: Node) -> Iterator[Node]:
    """The nodes that take its memory as an operand, directly or through views."""
    for user in node.users:
        if is_view(user) and user.args[0] is node:
            yield from uses_of(user)
        elif not name_of(user).startswith("sym_"):
            yield user


def input_copies(graph: Graph) -> list[Node]:
    """AOTAutograd ends a graph with one `copy_` for each input that the program changed."""
    return list(graph.find_nodes(op="call_function", target=aten.copy_.default))


def add_node(graph: Graph, op: Any, *args: Any) -> Node:
    node = graph.call_function(op, args)
    with tensors_of(args)[0].fake_mode:  # type: ignore[attr-defined]
        node.meta["val"] = op(*map_arg(args, value_of))
    return node


def clone_before(user: Node, node: Node) -> Node:
    with user.graph.inserting_before(user):
        return add_node(user.graph, aten.clone.default, node)
