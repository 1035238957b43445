"""The passes over a graph before its forward and backward parts are separated.

They take the place of Inductor's, which drop copies, fold `x * 0` and merge casts.
"""

import operator
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.fx_passes.joint_graph import canonicalize_aten_ir_passes
from torch._inductor.fx_passes.replace_random import fuse_seed_creation_pass
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from torch_custom._inductor import padding
from torch_custom._inductor.graphs import base_of, clone_before, input_copies, is_on_device, name_of

aten = torch.ops.aten


def run_passes(module: GraphModule) -> GraphModule:
    graph = module.graph
    canonicalize_aten_ir_passes(module)
    _run_users_passes(config.joint_custom_pre_pass, graph)
    padding.fold(graph)
    if any(map(_is_tangent, graph.find_nodes(op="placeholder"))):
        _keep_old_values(graph)
    fuse_seed_creation_pass(graph)
    _save_draws(graph)
    _run_users_passes(config.joint_custom_post_pass, graph)
    stable_topological_sort(graph)
    graph.lint()
    module.recompile()
    return module


def _run_users_passes(passes: Any, graph: Graph) -> None:
    for custom_pass in passes if isinstance(passes, list | tuple) else [passes]:
        if custom_pass:
            custom_pass(graph)


def _save_draws(graph: Graph) -> None:
    """To draw again for a checkpoint, PyTorch would rewind the generator, which it can do only for its own."""
    for node in graph.nodes:
        is_draw = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if is_draw and "recompute" in node.meta and is_on_device(node):
            for part in (node, *(user for user in node.users if user.target is operator.getitem)):
                part.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _is_tangent(node: Node) -> bool:
    return "tangents" in str(node.target)


def _reads_data(user: Node) -> bool:
    return user.op != "output" and not name_of(user).startswith(
        ("copy_", "sym_", "set_", "resize_")
    )


def _keep_old_values(graph: Graph) -> None:
    """The backward pass must not compute a value again from an input that has changed since."""
    start = next(node for node in graph.nodes if node.op != "placeholder")
    for copy in input_copies(graph):
        target: Any = copy.args[0]
        if not copy.meta.get("partitioner_tag", "").endswith("backward"):
            readers = [user for user in target.users if _reads_data(user)]
            old_value = clone_before(start, target)
            for reader in readers:
                reader.replace_input_with(target, old_value)
    for clone in graph.find_nodes(op="call_function", target=aten.clone.default):
        source = base_of(clone.args[0])
        if source.op == "placeholder" and not _is_tangent(source):
            clone.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
