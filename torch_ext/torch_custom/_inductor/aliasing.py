"""Finds the programs whose aliasing AOTAutograd cannot express. They run op by op.

It rewrites every write as a new tensor, and assumes that each input has its memory to itself.
"""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import compute_overlapping_tensors
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_custom._compat import private
from torch_custom._inductor import guards
from torch_custom._inductor.formulas import names_in
from torch_custom._inductor.graphs import (
    all_nodes,
    overloads_of,
    source_of,
    storage_of,
    tensors_of,
    value_of,
)

_storage_address = torch._C._storage_address  # type: ignore[attr-defined]
# AOTAutograd writes through a view by inverting it, which for these adds up or zeroes elements.
_IRREVERSIBLE_VIEWS = names_in("broadcast_to expand expand_as unfold")
_ASSIGNMENTS = [
    getattr(operator, name)
    for name in names_in(
        "setitem iadd iand ifloordiv ilshift imod imul ior ipow irshift isub itruediv ixor"
    )
]


def reason_to_run_eagerly(module: GraphModule, inputs: Sequence[Any]) -> str:
    """Why Dynamo's graph must not be compiled, or "". It guards what the answer depends on."""
    placeholders = module.graph.find_nodes(op="placeholder")
    given = {
        node: value
        for node, value in zip(placeholders, inputs, strict=False)
        if storage_of(value) and storage_of(node) and not value.is_meta and not _is_number(node)
    }
    written = _written_storages(module)
    targets = [node for node in given if storage_of(node) in written]
    if targets and len(given) > 1:
        nodes = [*targets, *(node for node in given if node not in targets)]
        overlaps = _written_input_overlaps(len(targets), *(given[node] for node in nodes))
        guards.add_guard(_written_input_overlaps, [len(targets), *nodes], overlaps)
        if overlaps:
            return "it writes to an input that shares memory with another"
    if any(torch._debug_has_internal_overlap(given[node]) == 1 for node in targets):
        return "it writes to an input whose elements share memory"
    for node in all_nodes(module):
        name = _name_of(node)
        if name.startswith("as_strided") and not _is_safe_as_strided(module, node, written):
            return "its as_strided depends on more than the elements of a contiguous tensor"
        for view in _written_through(node):
            if _name_of(view) in _IRREVERSIBLE_VIEWS:
                return f"it writes through {_name_of(view)}"
    return ""


def _is_number(placeholder: Node) -> bool:
    """Dynamo wraps a Python float in a tensor."""
    return getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False)


def _name_of(node: Node) -> str:
    return next((op.overloadpacket.__name__ for op in overloads_of(node)), "")


def _written_through(node: Node) -> Iterator[Node]:
    """What the node writes to, and all that this is a view of."""
    is_in_place = node.target in _ASSIGNMENTS or any(
        private.schema_of(op).is_mutable and _name_of(node).endswith("_")
        for op in overloads_of(node)
    )
    for target in private.flatten([node.args[:is_in_place], node.kwargs.get("out")])[0]:
        while isinstance(target, Node):
            yield target
            target = source_of(target)


def _written_storages(module: GraphModule) -> set[int | None]:
    """Dynamo has run the program on its fakes, so those that were written to have a later version."""
    nodes = list(all_nodes(module))
    written = [fake for fake in tensors_of(nodes) if not fake.is_inference() and fake._version]
    for node in nodes:  # neither inference mode nor another library's op need count its writes
        written += tensors_of(list(_written_through(node)))
        for op in [op for op in overloads_of(node) if op.namespace != "aten"]:
            for number, argument in enumerate(private.schema_of(op).arguments):
                if argument.is_write:
                    written += tensors_of(
                        node.args[number : number + 1], node.kwargs.get(argument.name)
                    )
    return set(map(storage_of, written))


def _written_input_overlaps(count: int, *tensors: Tensor) -> bool:
    """The first `count` of them are written to."""
    addresses = list(map(_storage_address, tensors))
    if len(set(addresses)) == len(addresses):
        return False
    sharing: dict[int, list[Tensor]] = defaultdict(list)
    for address, tensor in zip(addresses, tensors, strict=True):
        sharing[address] += [tensor] * (tensor.numel() > 0)
    return any(_may_overlap(sharing[address]) for address in set(addresses[:count]))


def _may_overlap(tensors: list[Tensor]) -> bool:
    """By their ranges of bytes, or in AOTAutograd's view, in which it would merge them."""
    ranges = sorted(
        (tensor.storage_offset() * tensor.itemsize, _reach(tensor) * tensor.itemsize)
        for tensor in tensors
    )
    touch = any(start + length > later for (start, length), (later, _) in pairwise(ranges))
    if touch or all(tensor.is_contiguous() for tensor in tensors):
        return touch
    return bool(compute_overlapping_tensors(tensors, symbolic=False))


def _reach(tensor: Tensor) -> Any:
    """How many elements of its storage lie from its first to its last."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in pairs)


def _is_safe_as_strided(module: GraphModule, node: Node, written: set[int | None]) -> bool:
    """Whether an as_strided means the same in every call, and whatever layout Inductor picks."""
    source, strided = tensors_of(node.args, node.kwargs)[0], value_of(node)
    storage = storage_of(source)
    aliases = [other for other in all_nodes(module) if storage_of(other) == storage]
    if _name_of(node) != "as_strided" or not storage or not aliases:
        return False
    if storage in written or any(value_of(other).dtype != source.dtype for other in aliases):
        return False
    is_inside = (
        len(node.args) < 4
        and "storage_offset" not in node.kwargs
        and statically_known_true(_reach(strided) <= _reach(source))
    )
    if any(fake.requires_grad for fake in tensors_of(list(all_nodes(module)))):
        # The backward pass may take it again, from a saved copy of its operand.
        return is_inside and source.is_contiguous() and _is_laid_out_plainly(aliases[0])
    if any(other.op == "placeholder" for other in aliases):
        return is_inside  # the next call's input may lie elsewhere, and in a smaller storage
    end, owner = strided.storage_offset() + _reach(strided), value_of(aliases[0])
    return _is_laid_out_plainly(aliases[0]) and bool(end <= owner.numel())


def _is_laid_out_plainly(owner: Node) -> bool:
    """An input has the strides that it was traced with. Of results, only contiguous ones are sure to."""
    fake = value_of(owner)
    is_whole = fake.is_contiguous() and statically_known_true(fake.storage_offset() == 0)
    return owner.op == "placeholder" or is_whole
