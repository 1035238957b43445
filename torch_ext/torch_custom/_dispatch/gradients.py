"""Gives an op a gradient whose two passes have plans. See Note [Native gradients] in the shim's autograd.h.

A `backward` takes the results' gradients, the saved tensors, which gradients are needed, and then the op's
arguments that are not tensors. Under grad mode it must be made of differentiable ops.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from torch_custom._compat import private
from torch_custom._dispatch.registration import composite, define, implement, op_named
from torch_custom._shim import library as shim

Tensors = list[Any]  # each a Tensor or None
_Pass = Callable[..., Tensors]
_BACKWARD_ARGUMENTS = ["Tensor[] grads", "Tensor?[] saved", "bool[] needed"]


def differentiate(name: str, backward: _Pass, saves: Sequence[str | int] = ()) -> None:
    """For an op of ours, on every device. It `saves` arguments by name, and results by number."""
    op, names = op_named(name), [argument.name for argument in private.schema_named(name).arguments]

    def forward(*arguments: Any) -> Tensors:
        results = op(*arguments)
        results = [results] if isinstance(results, Tensor) else list(results)
        return results + [
            results[key] if isinstance(key, int) else arguments[names.index(key)] for key in saves
        ]

    shim.differentiate(name, _define_passes(name, forward, backward), backward is no_gradient)


def differentiable_composite(
    name: str, function: Callable[..., Any], forward: _Pass, backward: _Pass
) -> None:
    """`function` serves the calls that need no gradient, and those that `forward` declines."""
    composite(name, gradient=_define_passes(name, forward, backward))(function)


def no_gradient(grads: Tensors, saved: Tensors, needed: list[bool], *_: Any) -> Tensors:
    return [None] * len(needed)


def _define_passes(name: str, forward: _Pass, backward: _Pass) -> str:
    packet, _, rest = str(private.schema_named(name)).partition("(")
    declared = rest.rpartition(") ->")[0].split(", ")
    arguments = [argument.partition("=")[0] for argument in declared if argument != "*"]
    others = [argument for argument in arguments if not argument.startswith("Tensor")]
    prefix = f"_torch_custom::{packet.partition('::')[2].partition('.')[0]}_autograd"
    for suffix, function, taken in (
        ("forward", forward, arguments),
        ("backward", backward, _BACKWARD_ARGUMENTS + others),
    ):
        op = define(f"{prefix}_{suffix}({', '.join(taken)}) -> Tensor?[]")
        for key in ("CompositeImplicitAutograd", "Batched", "FuncTorchBatched"):
            implement(op.name(), key, function)
        composite(op.name())(function)
    return prefix
