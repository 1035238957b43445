"""Conditions that a compiled graph depends on, and that Dynamo would not test before reusing it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.source import GlobalStateSource
from torch._guards import TracingContext
from torch.fx import GraphModule, Node

from torch_custom._compat import private
from torch_custom._device import module as custom
from torch_custom._inductor.graphs import all_nodes


def hold(function: Callable[..., Any], inputs: Sequence[Node], expected: Any) -> None:
    """A later call reuses the graph only if `function` of these inputs again gives `expected`."""
    context = TracingContext.try_get()
    sources: list[Any] = [getattr(node, "_dynamo_source", None) for node in inputs]
    if context is not None and all(sources):
        names = ", ".join(source.name for source in sources)
        code = f"{function.__name__}({names}) == {expected!r}"
        guard = GlobalStateSource().make_guard(partial(_add_guard, function, code))
        context.guards_context.dynamo_guards.add(guard)


def _add_guard(function: Callable[..., Any], code: str, builder: Any, _: object) -> None:
    names = builder.scope | torch._dynamo.guards._get_closure_vars() | {function.__name__: function}
    closure = {name: value for name, value in names.items() if name not in ("L", "G")}
    builder.add_python_lambda_leaf_guard_to_root([code], [code], closure_vars=closure)


def hold_current_device(module: GraphModule) -> None:
    """If the graph names the device without an index."""
    arguments = private.flatten([(node.args, node.kwargs) for node in all_nodes(module)])[0]
    places = [str(leaf) for leaf in arguments if isinstance(leaf, str | torch.device)]
    methods = [node.target for node in all_nodes(module) if node.op == "call_method"]
    if not {"custom", "cuda"}.isdisjoint(places + methods):  # "cuda" is ours under as_cuda
        hold(custom.current_device, [], custom.current_device())
