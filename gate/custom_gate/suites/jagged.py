"""Jagged nested tensors, in the calls and the gradients that the CPU has for them."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from custom_gate.comparing.operands import map_tensors
from custom_gate.suite import Case, Unit

_LENGTHS = ([1], [3, 1, 7, 2], [70, 5, 131, 16])
_HEADS, _WIDTH = 2, 8


def _attend(x: Tensor) -> Tensor:
    heads = x.unflatten(-1, (_HEADS, -1)).transpose(1, 2)
    return functional.scaled_dot_product_attention(heads, heads.sin(), heads.cos())


def _linear(x: Tensor) -> Tensor:
    return functional.linear(x, x.values()[:1].expand(3, -1).detach())


_DIFFERENTIABLE: dict[str, Callable[[Any], Any]] = {
    "as_nested_tensor": lambda x: torch.nested.as_nested_tensor(
        list(x.unbind()), layout=torch.jagged
    ),
    "to_padded_tensor": lambda x: x.to_padded_tensor(-1.0),
    "linear": _linear,
    "layer_norm": lambda x: functional.layer_norm(x, x.shape[2:]),
    "rms_norm": lambda x: functional.rms_norm(x, x.shape[2:]),
    "softmax": lambda x: x.softmax(-1),
    "scaled_dot_product_attention": _attend,
}
_FORWARD_ONLY: dict[str, Callable[[Any], Any]] = {
    "layer_norm.ragged": lambda x: functional.layer_norm(x, x.shape[1:]),
    "softmax.ragged": lambda x: x.softmax(1),
    **{
        f"{name}.ragged": partial(getattr(torch, name), dim=1)
        for name in (
            "sum",
            "mean",
            "prod",
            "amax",
            "amin",
            "max",
            "min",
            "argmax",
            "argmin",
            "any",
            "all",
        )
    },
}


def units() -> Iterator[Unit]:
    for name, function in (_DIFFERENTIABLE | _FORWARD_ONLY).items():
        run = partial(_run, function, name in _DIFFERENTIABLE)
        yield Unit(f"jagged.{name}", torch.float32, "jagged", partial(_cases, run))


def _cases(run: Callable[..., Any]) -> Iterator[Case]:
    for lengths in _LENGTHS:
        offsets = torch.tensor([0, *accumulate(lengths)])
        yield Case(run, (torch.randn(sum(lengths), _HEADS * _WIDTH), offsets, max(lengths)))


def _run(
    function: Callable[[Any], Any],
    differentiates: bool,
    values: Tensor,
    offsets: Tensor,
    longest: int,
) -> Any:
    x = torch.nested.nested_tensor_from_jagged(
        values.requires_grad_(differentiates), offsets, max_seqlen=longest
    )
    result = map_tensors(lambda each: each.values() if each.is_nested else each, function(x))
    if not differentiates:
        return result
    grad = torch.arange(result.numel(), device=result.device).view(result.shape) % 5 - 2.0
    return result, *torch.autograd.grad(result, values, grad)
