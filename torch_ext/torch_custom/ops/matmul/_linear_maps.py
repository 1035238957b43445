"""Lets torch.func and forward-mode AD through ops that are linear in their first operands."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def multilinear(
    op: Callable[..., Tensor], transposes: Sequence[Callable[..., Tensor]]
) -> Callable[..., Tensor]:
    """`transposes[n](grad, *arguments)` is the gradient of argument n, from differentiable calls."""

    class Multilinear(torch.autograd.Function):
        forward = staticmethod(op)

        @staticmethod
        def setup_context(context: Any, arguments: tuple[Any, ...], _: Tensor) -> None:
            tensors = [argument if isinstance(argument, Tensor) else None for argument in arguments]
            context.save_for_backward(*tensors)
            context.save_for_forward(*tensors)
            context.others = [
                None if isinstance(argument, Tensor) else argument for argument in arguments
            ]

        @staticmethod
        def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
            arguments = _arguments(context)
            wanted = enumerate(context.needs_input_grad)
            return tuple(
                transposes[n](grad, *arguments) if is_wanted and n < len(transposes) else None
                for n, is_wanted in wanted
            )

        @staticmethod
        def jvp(context: Any, *tangents: Tensor | None) -> Any:
            arguments = _arguments(context)
            return sum(
                Multilinear.apply(*arguments[:n], tangent, *arguments[n + 1 :])
                for n, tangent in enumerate(tangents[: len(transposes)])
                if tangent is not None
            )

        @staticmethod
        def vmap(info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[Tensor, int]:
            pairs = list(zip(arguments, dims, strict=True))
            samples = (
                [
                    argument.select(dim, n) if isinstance(dim, int) else argument
                    for argument, dim in pairs
                ]
                for n in range(info.batch_size)
            )
            return torch.stack([Multilinear.apply(*sample) for sample in samples]), 0

    return Multilinear.apply


def _arguments(context: Any) -> list[Any]:
    pairs = zip(context.saved_tensors, context.others, strict=True)
    return [other if tensor is None else tensor for tensor, other in pairs]
