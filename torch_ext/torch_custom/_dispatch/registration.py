"""The one route by which a Python function becomes the device's kernel for an op.

From the outside in, a call passes: the shim's plans, plain aliases for subclasses, the counted
fallback for a call that the function declines, its parameters, and the rules for `out=`.

The dispatcher leaves out arguments that equal their defaults, so kernels repeat the schema's.
"""

import os
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, TypeVar, cast

import torch

from torch_custom._compat import private
from torch_custom._compat.private import OpOverload, Schema
from torch_custom._dispatch import tracing
from torch_custom._dispatch.outputs import with_out_rules
from torch_custom._dispatch.parameters import with_parameters
from torch_custom._dispatch.restart import with_fitting_groups
from torch_custom._dispatch.subclasses import has_subclass, is_traced, through_aliases
from torch_custom._fallback.host import refuse_layout, run_on_host
from torch_custom._shim import library as shim

_Function = Callable[..., Any]
_Kernel = TypeVar("_Kernel", bound=_Function)

# The kinds of tensor that a kernel can be `on`.
DENSE, QINT = "PrivateUse1", "QuantizedPrivateUse1"
COO, COMPRESSED = "SparsePrivateUse1", "SparseCsrPrivateUse1"
AUTOGRAD, _NESTED = "AutogradPrivateUse1", "NestedTensorPrivateUse1"
_COMPOSITE_KEYS = (AUTOGRAD, DENSE)  # inference mode skips the first
_REFUSED_BY_DEFAULT = {
    COO: "sparse",
    COMPRESSED: "sparse",
    QINT: "quantized",
    _NESTED: "nested",
}


def kernel(
    *names: str,
    on: Sequence[str] = (DENSE,),
    in_place: Sequence[str] = (),
    parameters: Sequence[str] = (),
    sizes: Sequence[str] = (),
    transfers: Sequence[str] = (),
    planned: bool = True,
    checked: bool = False,
    gradient: str | None = None,
) -> Callable[[_Kernel], _Kernel]:
    """Serve the ops `names`, which are aten's unless they have a namespace.

    A function without the op's `out=` arguments returns fresh tensors, which are then copied there;
    if it is `checked`, not while a deferred error is pending. It may return NotImplemented, before
    it writes, to send the call to the host. The `in_place` ops pass `self` as `out`.

    Unless it is not `planned`, the shim repeats what it did for an equal call. Every number must be
    equal, but for the `parameters`: those arrive as `variables.Scalar`, which no PyTorch function
    takes. Nor need the integers that are `sizes`: a trace passes them as it does a tensor's. A CPU tensor
    of several elements rules a plan out, unless the function only `transfers` it, up or down.
    `gradient` is for gradients.py.
    """

    def register(function: _Kernel) -> _Kernel:
        def into_self(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            return function(self, *args, **kwargs, out=self)

        for overloads, own in ((names, function), (in_place, into_self)):
            for name in map(_qualified, overloads):
                schema = private.schema_named(name)
                serve = with_out_rules(schema, own, checked)
                serve = with_parameters(_places(schema, parameters), serve)
                serve = tracing.with_size_arguments(_places(schema, sizes), serve)
                entry = _entry(name, serve, AUTOGRAD in on)
                if planned and not {DENSE, COO, COMPRESSED}.isdisjoint(on):
                    _behind_plans(schema, name, on, entry, (parameters, sizes, transfers), gradient)
                    continue
                for key in on:
                    implement(name, key, entry)
        return function

    return register


def internal_op(schema: str, **options: Any) -> Callable[[_Kernel], _Kernel]:
    """Gives a function of dense tensors a plan, as the op `_torch_custom::schema`, which callers then reach.

    A trace goes straight to the function, since an op would specialize the sizes among its arguments.
    """
    op = define(f"_torch_custom::{schema}")

    def register(function: _Kernel) -> _Kernel:
        kernel(op.name(), **options)(function)
        planned = private.bare_call(op)
        return cast(_Kernel, lambda *args: (function if shim.trace_depth() else planned)(*args))

    return register


def composite(name: str, **options: Any) -> Callable[[_Kernel], _Kernel]:
    """Serve an op with other ops, whose gradients then make its own."""
    return kernel(name, on=_COMPOSITE_KEYS, **options)


def under_transforms(name: str) -> Callable[[_Kernel], _Kernel]:
    """As `composite`, for calls under torch.func or forward-mode AD. PyTorch's own serves the others."""

    def register(function: _Kernel) -> _Kernel:
        entry = _entry(_qualified(name), function, sees_tracing=True)
        implement(name, shim.python_key(DENSE), entry)
        for key in _COMPOSITE_KEYS:
            shim.serve_under_transforms(_qualified(name), key)
        return function

    return register


def redispatch_to_cpu(name: str, key: str, may_decline: bool) -> None:
    """For a sparse op whose CPU kernel only keeps books and calls other ops.

    If it `may_decline`, a call for which that kernel lacks a helper on our device runs on the host.
    """
    name = _qualified(name)
    if may_decline:
        implement(name, shim.python_key(key), _entry(name, lambda *_, **__: NotImplemented))
    shim.redispatch(name, key, key.replace("PrivateUse1", "CPU"))


def define(schema: str, *tags: torch.Tag) -> OpOverload:
    """A new op, from "namespace::name(arguments) -> results"."""
    namespace, _, rest = schema.partition("::")
    tags += (torch.Tag.pt2_compliant_tag,) if namespace == "torch_custom" else ()
    return op_named(f"{namespace}::{library(namespace).define(rest, tags=tags)}")


def implement(name: str, key: str, function: _Function) -> None:
    """For what touches no device memory itself: a CPU reference, or a meta kernel."""
    namespace, _, name = _qualified(name).partition("::")
    library(namespace).impl(name, function, key)


def op_named(name: str) -> OpOverload:
    namespace, _, name = _qualified(name).partition("::")
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


@cache
def library(namespace: str) -> torch.library.Library:
    is_ours = namespace.endswith("torch_custom")
    return torch.library.Library(namespace, "FRAGMENT" if is_ours else "IMPL")


def install_fallbacks() -> None:
    """For the ops that have no kernel."""
    library("_").fallback(_on_host, DENSE)
    library("_").fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for key, layout in _REFUSED_BY_DEFAULT.items():
        library("_").fallback(partial(refuse_layout, layout), key)
    # Autograd asks for these where an exception would abort the process. They read no device memory.
    for name in ("_nested_tensor_size", "_nested_tensor_strides", "_nested_tensor_storage_offsets"):
        implement(
            name, _NESTED, partial(op_named(name).redispatch, private.key_set("NestedTensorCPU"))
        )


def choose_replay() -> None:
    shim.exchange_replay_mode(os.environ.get("TORCH_CUSTOM_REPLAY", "").strip().lower() or "1")


def _places(schema: Schema, names: Sequence[str]) -> list[tuple[int, str]]:
    arguments = enumerate(schema.arguments) if names else ()
    return [(position, argument.name) for position, argument in arguments if argument.name in names]


def _behind_plans(
    schema: Schema,
    name: str,
    keys: Sequence[str],
    entry: _Function,
    declared: Sequence[Sequence[str]],
    gradient: str | None,
) -> None:
    for python_key in dict.fromkeys(map(shim.python_key, keys)):
        implement(name, python_key, entry)
    written = [argument.name for argument in schema.arguments if argument.is_write]
    bits = [
        sum(1 << position for position, _ in _places(schema, names))
        for names in (*declared, written)
    ]
    for key in keys:
        shim.serve(name, key, bits, AUTOGRAD in keys, gradient if key == AUTOGRAD else None)


def _qualified(name: str) -> str:
    return name if "::" in name else f"aten::{name}"


def _entry(name: str, serve: _Function, sees_tracing: bool = False) -> _Function:
    def aliased(*args: Any, **kwargs: Any) -> Any:
        return through_aliases(serve, args, kwargs)

    def run(*args: Any, **kwargs: Any) -> Any:
        if private.are_lazy_bits_ignored():  # a kernel may make conjugate views of its own
            return private.with_lazy_bits(run, *args, **kwargs)
        is_plain = not (has_subclass(args) or (kwargs and has_subclass(kwargs.values())))
        is_direct = is_plain or (sees_tracing and is_traced((*args, *kwargs.values())))
        call = partial(with_fitting_groups, name, serve if is_direct else aliased, args, kwargs)
        result = tracing.run(name, call)
        return _on_host(op_named(name), *args, **kwargs) if result is NotImplemented else result

    return private.hidden_from_dynamo(run)


_on_host = _entry("", run_on_host)
