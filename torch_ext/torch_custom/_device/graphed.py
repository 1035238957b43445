"""`make_graphed_callables`: a forward and a backward graph behind one autograd node."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_custom._compat.private import flatten, unflatten
from torch_custom._device.graphs import Graph, Pool, graph, graph_pool_handle


class _Graphed:
    """One callable. Its graphs read the sample arguments, so each call copies its own there."""

    def __init__(self, function: Callable[..., Any], samples: Sequence[Any], allows_unused: bool):
        self.function, self.samples, self.allows_unused = function, samples, allows_unused
        self.arguments: list[Tensor] = flatten(tuple(samples))[0]
        if not all(isinstance(argument, Tensor) for argument in self.arguments):
            raise TypeError("sample_args may hold only tensors.")
        self.weights = []
        if isinstance(function, nn.Module):
            if any(buffer.requires_grad for buffer in function.buffers()):
                raise RuntimeError("A graphed module may train its parameters, not its buffers.")
            self.weights = list(function.parameters())
        self.forward, self.backward = Graph(), Graph()

    def gradients(self, outputs: Sequence[Tensor], seeds: Sequence[Tensor]) -> list[Tensor | None]:
        """One for each argument and weight."""
        inputs = [*self.arguments, *self.weights]
        wanted = [tensor for tensor in inputs if tensor.requires_grad]
        pairs = [pair for pair in zip(outputs, seeds, strict=True) if pair[0].requires_grad]
        if not (pairs and wanted):
            return [None] * len(inputs)
        ends, starts = zip(*pairs, strict=True)
        found = iter(torch.autograd.grad(ends, wanted, starts, allow_unused=self.allows_unused))
        return [next(found) if tensor.requires_grad else None for tensor in inputs]

    def warm_up(self) -> None:
        outputs = flatten(self.function(*self.samples))[0]
        self.gradients(outputs, [torch.zeros_like(output) for output in outputs])

    def capture_forward(self, pool: Pool) -> None:
        with graph(self.forward, pool):
            self.outputs, self.structure = flatten(self.function(*self.samples))

    def capture_backward(self, pool: Pool) -> None:
        self.seeds = [torch.zeros_like(output) for output in self.outputs]
        with graph(self.backward, pool):
            self.grads = self.gradients(self.outputs, self.seeds)

    def __call__(self, *given: Any) -> Any:
        arguments = flatten(given)[0]
        shapes = [[tensor.shape for tensor in each] for each in (arguments, self.arguments)]
        if shapes[0] != shapes[1]:
            raise RuntimeError(f"The graph was captured for shapes {shapes[1]}, not {shapes[0]}.")
        return unflatten(_Replay.apply(self, *arguments, *self.weights), self.structure)

    def in_place_of_function(self) -> Callable[..., Any]:
        module = self.function
        if not isinstance(module, nn.Module):
            return self
        eager, was_training = module.forward, module.training

        def forward(*given: Any, **named: Any) -> Any:
            return (self if module.training == was_training else eager)(*given, **named)

        module.forward = forward
        return module


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, graphed: _Graphed, *inputs: Tensor) -> tuple[Tensor, ...]:
        context.graphed = graphed
        for static, given in zip(graphed.arguments, inputs, strict=False):
            static.copy_(given)
        graphed.forward.replay()
        results = tuple(output.detach() for output in graphed.outputs)
        pairs = zip(results, graphed.outputs, strict=True)
        context.mark_non_differentiable(
            *(tensor for tensor, static in pairs if not static.requires_grad)
        )
        return results

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        graphed = context.graphed
        for static, given in zip(graphed.seeds, grads, strict=True):
            static.copy_(given)
        graphed.backward.replay()
        # Autograd may keep a gradient as `.grad`, where the next replay must not reach it.
        return None, *(None if grad is None else grad.clone() for grad in graphed.grads)


def make_graphed_callables(
    callables: Any,
    sample_args: Sequence[Any],
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    pool: Pool | None = None,
) -> Any:
    """Graph a function or module, or a tuple of them in the order in which they will run."""
    if torch.is_autocast_enabled("custom") and torch.is_autocast_cache_enabled():
        raise RuntimeError("make_graphed_callables needs autocast with cache_enabled=False.")
    is_one = not isinstance(callables, tuple)
    pairs = [(callables, sample_args)] if is_one else zip(callables, sample_args, strict=True)
    each = [_Graphed(function, samples, allow_unused_input) for function, samples in pairs]
    for graphed in each * num_warmup_iters:
        graphed.warm_up()
    pool = pool or graph_pool_handle()
    for graphed in each:
        graphed.capture_forward(pool)
    for graphed in reversed(each):
        graphed.capture_backward(pool)
    results = tuple(graphed.in_place_of_function() for graphed in each)
    return results[0] if is_one else results
