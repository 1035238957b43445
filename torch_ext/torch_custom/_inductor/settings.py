"""How Inductor is set up for a graph that touches the device. Other graphs never come here."""

import hashlib
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch._functorch import config as autograd_config
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx_inner
from torch.fx import GraphModule

import custom_backend
from custom_backend.runtime import devices
from torch_custom._device import module as custom
from torch_custom._inductor import aliasing, guards, one_hot, origins, result_views, saved
from torch_custom._inductor.graphs import all_nodes, tensors_of, value_of

_OPTIONS = {
    # Patterns assume that values are finite, that casts are free, or that nothing is written to.
    "pattern_matcher": False,
    # It drops casts and wrap-around, and leaves an address unguarded. gathers.py does its job.
    "constant_and_index_propagation": False,
    # Note [Order of writes] relies on the program's own order.
    "reorder_for_locality": False,
    # It takes an address that repeats, as in `repeat`, for a permutation.
    "loop_index_inversion_in_fusion": False,
    # It widens a buffer behind the back of its views.
    "inplace_padding": False,
    # See strides.py.
    "size_asserts": True,
}
IS_INFERENCE = "torch_custom_is_inference"  # in the meta of each graph that is no subgraph
_TAG = " torch-custom "
_compiler_config: Any = torch.compiler.config


def are_in_force() -> bool:
    return _TAG in _compiler_config.cache_key_tag


def compile_graph(
    compile_fx: Callable[..., Any],
    module: GraphModule,
    inputs: Sequence[Any],
    inner_compile: Callable[..., Any] = compile_fx_inner,
    config_patches: dict[str, Any] | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`compile_fx`, with our options over the user's."""
    guards.guard_current_device(module)
    if reason := aliasing.reason_to_run_eagerly(module, inputs):
        warnings.warn(f"torch.compile runs a graph without fusion, because {reason}.", stacklevel=1)
        return module.forward
    one_hot.add_checks(module)
    around = result_views.split_off(module)
    options = {name: value for name, value in _OPTIONS.items() if hasattr(config, name)}
    tag = _compiler_config.cache_key_tag + _TAG + _cache_key(module)
    tag += origins.TAG + origins.make_table(module)
    with ExitStack() as stack:
        stack.enter_context(_compiler_config.patch(cache_key_tag=tag))
        if any(isinstance(value_of(node), torch.SymFloat) for node in all_nodes(module)):
            # That cache forgets which floats a graph has taken as constants.
            stack.enter_context(autograd_config.patch(enable_autograd_cache=False))
        inner = partial(_compile_part, inner_compile, tag)
        options = (config_patches or {}) | options
        compiled = compile_fx(module, inputs, inner, options, *args, **kwargs)
    return around(compiled) if around else compiled


def _compile_part(
    inner_compile: Callable[..., Any], tag: str, module: GraphModule, inputs: Any, **kwargs: Any
) -> Any:
    """For a forward or a backward graph. The second is compiled when it is first run."""
    module.meta[IS_INFERENCE] = bool(kwargs.get("is_inference"))
    if not module.meta[IS_INFERENCE]:
        saved.protect(module, kwargs.get("is_backward", False))
    with _compiler_config.patch(cache_key_tag=tag):
        return inner_compile(module, inputs, **kwargs)


def _cache_key(module: GraphModule) -> str:
    """All that the generated code depends on, besides the graph."""
    places = {tensor.device for tensor in tensors_of(list(all_nodes(module)))}
    indices = {place.index or 0 for place in places if place.type == "custom"}
    used = map(devices.get, sorted(indices or {custom.current_device()}))
    settings = [(device.index, device.schedule.name, device.info.has_float64) for device in used]
    return f"{_source_digest()} {custom.current_device()} {settings}"


@cache
def _source_digest() -> str:
    """Generated code calls our ops and holds our formulas, so any change to them may outdate it."""
    roots = Path(__file__).parent.parent, Path(custom_backend.__file__).parent
    files = sorted(file for root in roots for file in root.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
