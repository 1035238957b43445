"""Inductor and AOTAutograd have passes that change results, and no way for a device to decline them.

A graph that touches the device is compiled under our settings and passes. Any other is left alone.
"""

from collections.abc import Callable, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

import wrapt

from torch_custom import _inductor
from torch_custom._inductor.graphs import is_call_for_device


def install() -> None:
    wrapt.register_post_import_hook(_patch, "torch._inductor.compile_fx")


def _patch(home: ModuleType) -> None:
    if not _inductor.register():
        wrapt.wrap_function_wrapper(home, "compile_fx", _compile)
        wrapt.wrap_function_wrapper(home, "joint_graph_passes", _joint_passes)
        tracing = import_module("torch._functorch._aot_autograd.graph_compile")
        wrapt.wrap_function_wrapper(tracing, "tensorify_python_scalars", _tensorify)


def _ours(name: str) -> Any:
    return import_module(f"{_inductor.__name__}.{name}")


def _compile(theirs: Callable[..., Any], _: None, args: Sequence[Any], kwargs: Any) -> Any:
    """`compile_fx` calls itself once it has applied the options."""
    settings = _ours("settings")
    if settings.are_in_force() or not is_call_for_device(args):
        return theirs(*args, **kwargs)
    return settings.compile_graph(theirs, *args, **kwargs)


def _joint_passes(theirs: Callable[..., Any], _: None, args: Sequence[Any], kwargs: Any) -> Any:
    is_ours = _ours("settings").are_in_force()
    return _ours("joint").run_passes(args[0]) if is_ours else theirs(*args, **kwargs)


def _tensorify(theirs: Callable[..., Any], _: None, args: Sequence[Any], kwargs: Any) -> Any:
    if _ours("settings").are_in_force():
        _ours("scalars").specialize_where_needed(args[0])
    return theirs(*args, **kwargs)
