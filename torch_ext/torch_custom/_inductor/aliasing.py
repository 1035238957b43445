"""Finds the programs whose aliasing AOTAutograd cannot express. They run op by op.

It rewrites every write as a new tensor, and assumes that each input has its memory to itself.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import compute_overlapping_tensors
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_custom._compat import private
from torch_custom._inductor import guards
from torch_custom._inductor.graphs import all_nodes, overloads_of, storage_of, tensors_of, value_of

_storage_address = torch._C._storage_address  # type: ignore[attr-defined]


def obstacle(module: GraphModule, inputs: Sequence[Any]) -> str:
    """Why Dynamo's graph must not be compiled, or "". It guards what the answer depends on."""
    placeholders = module.graph.find_nodes(op="placeholder")
    given = {
        node: value
        for node, value in zip(placeholders, inputs, strict=False)
        if storage_of(value) and storage_of(node) and value.device.type != "meta"
    }
    written = _written_storages(module)
    targets = [node for node in given if storage_of(node) in written]
    if targets and len(given) > 1:
        nodes = [*targets, *(node for node in given if node not in targets)]
        test = _overlap_test(len(targets))
        overlaps = test(*(given[node] for node in nodes))
        guards.hold(test, nodes, overlaps)
        if overlaps:
            return "it writes to an input that shares memory with another"
    if any(torch._debug_has_internal_overlap(given[node]) == 1 for node in targets):
        return "it writes to an input whose elements share memory"
    for node in all_nodes(module):
        names = {op.overloadpacket.__name__ for op in overloads_of(node)}
        is_window = any(name.startswith("as_strided") for name in names)
        if is_window and not ("as_strided" in names and _is_plain_window(module, node, written)):
            return "its as_strided depends on more than the elements of a contiguous tensor"
    return ""


def _written_storages(module: GraphModule) -> set[int | None]:
    """Dynamo has run the program on its fakes, so those that were written to have a later version."""
    nodes = list(all_nodes(module))
    written = [fake for fake in tensors_of(nodes) if not fake.is_inference() and fake._version]
    for node in nodes:  # an op of another library may not count its writes
        for op in [op for op in overloads_of(node) if op.namespace != "aten"]:
            for number, argument in enumerate(private.schema_of(op).arguments):
                if argument.is_write:
                    written += tensors_of(
                        node.args[number : number + 1], node.kwargs.get(argument.name)
                    )
    return set(map(storage_of, written))


def _overlap_test(count: int) -> Any:
    def written_input_overlaps(*tensors: Tensor) -> bool:
        """The first `count` of them are written to."""
        addresses = list(map(_storage_address, tensors))
        if len(set(addresses)) == len(addresses):
            return False
        sharing = defaultdict(list)
        for address, tensor in zip(addresses, tensors, strict=True):
            sharing[address].append(tensor)
        return any(_may_overlap(sharing[address]) for address in set(addresses[:count]))

    return written_input_overlaps


def _may_overlap(tensors: list[Tensor]) -> bool:
    """By their ranges of bytes, or in AOTAutograd's view, in which it would merge them."""
    ranges = sorted(
        (tensor.storage_offset() * tensor.itemsize, reach(tensor) * tensor.itemsize)
        for tensor in tensors
    )
    touch = any(start + length > later for (start, length), (later, _) in pairwise(ranges))
    return touch or bool(compute_overlapping_tensors(tensors, symbolic=False))


def reach(tensor: Tensor) -> Any:
    """How many elements of its storage lie from its first to its last."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in pairs)


def _is_plain_window(module: GraphModule, node: Node, written: set[int | None]) -> bool:
    """Whether an as_strided means the same in every call, and whatever layout Inductor picks."""
    source, window = tensors_of(node.args, node.kwargs)[0], value_of(node)
    storage = storage_of(source)
    aliases = [other for other in all_nodes(module) if storage_of(other) == storage]
    if (
        not storage
        or storage in written
        or any(value_of(other).dtype != source.dtype for other in aliases)
    ):
        return False
    owner = value_of(aliases[0]) if aliases else source
    start = window.storage_offset()
    if any(other.op == "placeholder" for other in aliases):
        # The next call's input may lie elsewhere in a storage, and in a smaller one.
        has_offset = len(node.args) > 3 or "storage_offset" in node.kwargs
        return not has_offset and statically_known_true(reach(window) <= reach(source))
    is_whole = owner.is_contiguous() and statically_known_true(owner.storage_offset() == 0)
    return is_whole and bool(start + reach(window) <= owner.numel())
