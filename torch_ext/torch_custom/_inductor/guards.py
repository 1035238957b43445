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


def add_guard(function: Callable[..., Any], arguments: Sequence[Node | int], expected: Any) -> None:
    """A later call reuses the graph only if `function` of these inputs and numbers again gives `expected`."""
    context = TracingContext.try_get()
    inputs = [argument for argument in arguments if isinstance(argument, Node)]
    if context is not None and all(getattr(node, "_dynamo_source", None) for node in inputs):
        code = f"{function.__name__}({', '.join(map(_spelled, arguments))}) == {expected!r}"
        guard = GlobalStateSource().make_guard(partial(_install_guard, function, code))
        context.guards_context.dynamo_guards.add(guard)


def _spelled(argument: Any) -> str:
    return repr(argument) if isinstance(argument, int) else argument._dynamo_source.name


def _install_guard(function: Callable[..., Any], code: str, builder: Any, _: object) -> None:
    closure = torch._dynamo.guards._get_closure_vars() | {function.__name__: function}
    builder.add_python_lambda_leaf_guard_to_root([code], [code], closure_vars=closure)


def guard_current_device(module: GraphModule) -> None:
    """If the graph names the device without an index."""
    arguments = private.flatten([(node.args, node.kwargs) for node in all_nodes(module)])[0]
    places = [str(leaf) for leaf in arguments if isinstance(leaf, str | torch.device)]
    methods = [node.target for node in all_nodes(module) if node.op == "call_method"]
    if not {"custom", "cuda"}.isdisjoint(places + methods):  # "cuda" is ours under as_cuda
        add_guard(custom.current_device, [], custom.current_device())
