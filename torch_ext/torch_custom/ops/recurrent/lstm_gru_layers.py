"""Whole LSTM and GRU layers. Only the matmul with the previous state is made a step at a time.

PyTorch's own loop also projects the input, and sums the weights' gradients, at every step.
"""

from collections.abc import Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_custom._compat import private
from torch_custom._dispatch import ambient
from torch_custom._dispatch.gradients import Tensors, differentiable_composite
from torch_custom._dispatch.registration import op_named, under_transforms
from torch_custom._dispatch.subclasses import is_traced
from torch_custom.ops.core.dtypes import FLOATS
from torch_custom.ops.core.transforms import gradients_with_graph
from torch_custom.ops.recurrent import steps

_LSTM, _GRU = "aten::lstm.input", "aten::gru.input"


class _Network(NamedTuple):
    """The op, and its arguments that are not tensors."""

    op: str
    has_biases: bool
    layers: int
    dropout: float
    train: bool
    bidirectional: bool
    batch_first: bool

    @property
    def directions(self) -> int:
        return 1 + self.bidirectional

    @property
    def states(self) -> int:
        """The hidden state, and for an LSTM the cell state."""
        return 1 + (self.op == _LSTM)

    @property
    def params_each(self) -> int:
        return 2 + 2 * self.has_biases

    @property
    def dropout_scale(self) -> float:
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0

    def weights_at(self, params: Sequence[Any], at: int) -> list[Any]:
        """Of one layer and direction: those of the input and of the hidden state, then their biases."""
        return [*params[self.params_each * at : self.params_each * (at + 1)], None, None][:4]

    def time_first(self, sequences: Tensor) -> Tensor:
        """It is its own inverse."""
        return sequences.transpose(0, 1) if self.batch_first else sequences


def _fits(network: _Network, input: Tensor, state: Tensors, params: Tensors) -> bool:
    """If not, PyTorch's own loop runs, or raises its error."""
    tensors, count = [input, *state, *params], network.layers * network.directions
    if (
        is_traced(tensors)
        or ambient.read("autocast")
        or (len(state), len(params)) != (network.states, network.params_each * count)  # projections
        or any(tensor.dim() != 3 or not tensor.numel() for tensor in (input, *state))
        or input.dtype not in FLOATS
        or any(
            (tensor.dtype, tensor.device) != (input.dtype, input.device) or tensor.is_neg()
            for tensor in tensors
        )
    ):
        return False
    (_, samples, features), width = network.time_first(input).shape, state[0].shape[2]
    gates, wanted = (2 + network.states) * width, [(count, samples, width)] * len(state)
    for at in range(count):
        columns = features if at < network.directions else network.directions * width
        wanted += [(gates, columns), (gates, width), (gates,), (gates,)][: network.params_each]
    return [tuple(tensor.shape) for tensor in tensors[1:]] == wanted


def _run(
    network: _Network, input: Tensor, state: Tensors, params: Tensors, saved: Tensors | None = None
) -> Tensors:
    """The op's results. `saved` gains each later layer's input and dropout mask, and each direction's history."""
    input, last_states = network.time_first(input), []
    for layer in range(network.layers):
        mask = None
        if layer and network.dropout and network.train:
            input, mask = torch.native_dropout(input, network.dropout, True)
        if layer and saved is not None:
            saved += input, mask
        rows, outputs = input.flatten(0, 1), []
        for direction in range(network.directions):
            at = layer * network.directions + direction
            of_input, of_hidden, input_bias, hidden_bias = network.weights_at(params, at)
            gates = (
                torch.addmm(input_bias, rows, of_input.T)
                if network.has_biases
                else torch.mm(rows, of_input.T)
            ).view(*input.shape[:2], -1)
            output, last, history = steps.forward(
                gates, state, at, of_hidden, hidden_bias, bool(direction), saved is not None
            )
            outputs.append(output)
            last_states.append(last)
            if saved is not None:
                saved += history
        input = _joined(outputs, 2)
    return [network.time_first(input), *map(_joined, zip(*last_states, strict=True))]


def _joined(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


class _Layer(NamedTuple):
    input: Tensor
    mask: Tensor | None
    histories: list[Tensors]  # for each direction


def _layers_in(network: _Network, input: Tensor, saved: Tensors) -> list[_Layer]:
    input, mask, items, layers = network.time_first(input), None, iter(saved), []
    for layer in range(network.layers):
        if layer:
            input, mask = islice(items, 2)
        histories = [list(islice(items, network.states + 1)) for _ in range(network.directions)]
        layers.append(_Layer(input, mask, histories))
    return layers


def _with_plain_ops(
    network: _Network, layers: list[_Layer], input: Tensor, *rest: Tensor
) -> Tensors:
    """The op's results once more, from PyTorch's own loop and the same dropout."""
    state, params, last_states = rest[: network.states], rest[network.states :], []
    input, each = network.time_first(input), network.params_each * network.directions
    for number, layer in enumerate(layers):
        input = input if layer.mask is None else input * layer.mask * network.dropout_scale
        first = [part.narrow(0, number * network.directions, network.directions) for part in state]
        input, *last = private.call_cpp_composite(
            op_named(network.op), input, first if network.op == _LSTM else first[0],
            params[number * each :][:each], network.has_biases, 1, 0.0, network.train, network.bidirectional, False,
        )  # fmt: skip
        last_states.append(last)
    return [network.time_first(input), *map(_joined, zip(*last_states, strict=True))]


def _differentiate(
    op: str, grads: Tensors, saved: Tensors, needed: list[bool], *rest: Any
) -> Tensors:
    network, operands = _Network(op, *rest), saved[: len(needed)]
    layers = _layers_in(network, saved[0], saved[len(needed) :])
    is_plain = not (is_traced(grads) or any(map(private.is_batched, grads)))
    if ambient.read("grad_mode") or not is_plain:
        with torch.enable_grad():
            return gradients_with_graph(partial(_with_plain_ops, network, layers), operands, grads)

    first_param = 1 + network.states
    grad: Any = network.time_first(grads[0])
    grad_states: list[Tensors] = []
    grad_params: list[Tensors] = []
    for number, layer in reversed(list(enumerate(layers))):
        grad_output, grad, rows = grad, None, layer.input.flatten(0, 1)
        for direction, history in reversed(list(enumerate(layer.histories))):
            at = number * network.directions + direction
            of_input, of_hidden, *_ = network.weights_at(operands[first_param:], at)
            wanted = network.weights_at(needed[first_param:], at)
            of_gates, of_state, of_weight = steps.backward(
                grad_output, grads[1:], at, history, of_hidden, bool(direction), wanted[1]
            )
            gates = of_gates[0].flatten(0, 1)
            own = [
                torch.mm(gates.T, rows) if wanted[0] else None,
                of_weight,
                gates.sum(0) if wanted[2] else None,
                of_gates[-1].sum((0, 1)) if wanted[3] else None,
            ]
            grad_states.insert(0, of_state)
            grad_params.insert(0, own[: network.params_each])
            if number or needed[0]:
                grad = torch.mm(gates, of_input) if grad is None else grad.addmm(gates, of_input)
        grad = None if grad is None else grad.view(layer.input.shape)
        if layer.mask is not None:
            grad = torch.ops.aten.native_dropout_backward.default(
                grad, layer.mask, network.dropout_scale
            )
    parts = zip(zip(*grad_states, strict=True), needed[1:], strict=False)
    return [
        None if grad is None else network.time_first(grad),
        *(_joined(part) if is_needed else None for part, is_needed in parts),
        *chain.from_iterable(grad_params),
    ]


def _saving(op: str, input: Tensor, hx: Any, params: Tensors, *rest: Any) -> Tensors:
    network, state = _Network(op, *rest), hx if op == _LSTM else [hx]
    if not _fits(network, input, state, params):
        return []
    saved = [input, *state, *params]
    output, *last = _run(network, input, state, params, saved)
    return [output.detach(), *last, *saved]  # autograd forbids changing a view in place


def _layers(op: str, input: Tensor, hx: Any, params: Tensors, *rest: Any) -> Any:
    if ambient.are_transforms_active():  # plain ops have every derivative and batching rule
        return op_named(op).decompose(input, hx, params, *rest)
    network, state = _Network(op, *rest), hx if op == _LSTM else [hx]
    if not _fits(network, input, state, params):
        return private.call_cpp_composite(op_named(op), input, hx, params, *rest)
    return tuple(_run(network, input, state, params))


for _op in (_LSTM, _GRU):
    differentiable_composite(
        _op, *(partial(each, _op) for each in (_layers, _saving, _differentiate))
    )
    _packed = _op.replace(".input", ".data")
    under_transforms(_packed)(op_named(_packed).decompose)
