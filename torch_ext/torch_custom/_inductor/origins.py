"""Tells each op of a graph that may fail where the user wrote it. See Note [Where an error comes from].

Generated code is cached, and outlives an edit that moves those lines. So it holds only positions in a
table, which each process makes anew from Dynamo's graph.
"""

import hashlib
import re
from typing import Any

import torch
from torch.fx import GraphModule, Node

from torch_custom._dispatch.origins import Origin, number_of, without_wrappers
from torch_custom._fallback import user_code
from torch_custom._inductor.graphs import all_nodes
from torch_custom._inductor.routes import may_fail
from torch_custom.ops.fusion.calls import origin_tables

POSITION = "torch_custom_origin"  # in a node's meta
TAG = " origins "  # in the cache key, before the table's name
_FRAME = re.compile(r'^ *File "(.*)", line (\d+)', re.MULTILINE)
# As in L['self'].layers[0]._modules['norm'], or getattr(L['self'].layers, '0').
_SOURCE = re.compile(r"\b[LG]\['(\w+)'\](.*)")
_STEP = re.compile(r"'([^']*)'|(\w+)")
_MODULE_NAMES = ("self", "fn")  # Dynamo's wrapper calls a built-in module the second


def make_table(module: GraphModule) -> str:
    """For Dynamo's graph. The table's name goes into the cache key."""
    numbers = [number_of(_origin_of(node)) for node in all_nodes(module)]
    positions = {number: position for position, number in enumerate(dict.fromkeys(numbers))}
    name, table = f"{module.code} {[positions[number] for number in numbers]}", list(positions)
    while True:  # again if an equal graph was written elsewhere
        name = hashlib.sha256(name.encode()).hexdigest()[:16]
        if origin_tables.setdefault(name, table) == table:
            return name


def table_name() -> str:
    """Of the graph that is being compiled."""
    config: Any = torch.compiler.config
    return config.cache_key_tag.rpartition(TAG)[2]


def mark(module: GraphModule) -> None:
    """A check that a pass has added comes right before its op, and takes that one's origin."""
    table, written = origin_tables.get(table_name(), []), None
    for node in reversed(module.graph.nodes):
        written = node if node.meta.get("stack_trace") else written
        if may_fail(node):
            number = number_of(_origin_of(written or node))
            node.meta[POSITION] = table.index(number) if number in table else None


def _origin_of(node: Node) -> Origin:
    frames = reversed(_FRAME.findall(node.meta.get("stack_trace") or ""))
    line = user_code.best_line(
        user_code.Line(file, int(number))
        for file, number in frames
        if not user_code.is_machinery(file)
    )
    modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    source, kind = next(reversed(modules.values()), ("", ""))
    if not (found := _SOURCE.search(source)):
        return Origin(line)
    steps = ("".join(step) for step in _STEP.findall(found[2]))
    path = without_wrappers(step for step in steps if step != "_modules")
    name = kind.rpartition(".")[2] if isinstance(kind, str) else kind.__name__
    return Origin(line, path, name, found[1] in _MODULE_NAMES)
