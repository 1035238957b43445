"""Whole LSTM and GRU layers. Only the matmul with the previous state is made a step at a time.

PyTorch's own loop also projects the input, and sums the weights' gradients, at every step.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from torch_custom._compat import private
from torch_custom._dispatch import ambient, tracing
from torch_custom._dispatch.gradients import Tensors, differentiable_composite
from torch_custom._dispatch.registration import op_named, under_transforms
from torch_custom._dispatch.subclasses import is_traced
from torch_custom.ops.core.transforms import gradients_with_graph

aten = torch.ops.aten
_WORTH_TRANSPOSING = 8  # steps, and samples
_State = Sequence[Tensor]  # the hidden state, and for an LSTM the cell state


class _Cell(NamedTuple):
    states: int
    # From both kinds of gates and the last part of the state: the next state, then a workspace.
    forward: Callable[..., tuple[Tensor, ...]]
    # To the gradients of both kinds of gates and of the state, but for its path through the gates.
    backward: Callable[[_State, _State, _State, Tensor], tuple[Tensor, Tensor, list[Any]]]


def _lstm_backward(grads: _State, before: _State, after: _State, workspace: Tensor) -> Any:
    step = aten._thnn_fused_lstm_cell_backward_impl.default
    grad_gates, grad_cx, _ = step(*grads, before[1], after[1], workspace, False)
    return grad_gates, grad_gates, [None, grad_cx]


def _gru_backward(grads: _State, before: _State, after: _State, workspace: Tensor) -> Any:
    grad_input_gates, grad_hidden_gates, grad_hx, *_ = aten._thnn_fused_gru_cell_backward.default(
        grads[0], workspace, False
    )
    return grad_input_gates, grad_hidden_gates, [grad_hx]


_LSTM = _Cell(2, aten._thnn_fused_lstm_cell.default, _lstm_backward)
_GRU = _Cell(1, aten._thnn_fused_gru_cell.default, _gru_backward)


class _Settings(NamedTuple):
    has_biases: bool
    layers: int
    dropout: float
    train: bool
    bidirectional: bool
    batch_first: bool

    @property
    def directions(self) -> int:
        return 1 + self.bidirectional

    def weights_at(self, params: Sequence[Any], at: int) -> list[Any]:
        """Of one layer and direction: those of the input and of the hidden state, then their biases."""
        each = 2 + 2 * self.has_biases
        return [*params[each * at : each * (at + 1)], None, None][:4]

    @property
    def dropout_scale(self) -> float:
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0


def _in_order(items: Sequence[Any], is_reversed: int) -> Sequence[Any]:
    return items[::-1] if is_reversed else items


def _steps(
    cell: _Cell, input: Tensor, state: _State, weights: Sequence[Tensor], is_reversed: int
) -> Iterator[tuple[Tensor, ...]]:
    """Each step's state and workspace."""
    of_input, of_hidden, input_bias, hidden_bias = weights
    if min(input.shape[:2]) >= _WORTH_TRANSPOSING:  # else each matmul transposes it again
        of_hidden = of_hidden.T.contiguous().T
    for gates in _in_order(linear(input, of_input, input_bias).unbind(), is_reversed):
        step = cell.forward(gates, linear(state[0], of_hidden, hidden_bias), state[-1])
        state = step[:-1]
        yield step


def _run(
    cell: _Cell,
    settings: _Settings,
    input: Tensor,
    state: _State,
    params: Sequence[Tensor],
    history: Tensors | None = None,
    masks: Sequence[Tensor] = (),
) -> Tensors:
    """The op's results. `masks` repeat an earlier call's dropout.

    `history` gains each later layer's input and mask, and what `_steps` yields.
    """
    tracing.decline()  # the commands depend on the number of steps
    input, last_states = input.transpose(0, 1) if settings.batch_first else input, []
    for layer in range(settings.layers):
        mask = None
        if layer and masks:
            input = input * masks[layer - 1] * settings.dropout_scale
        elif layer and settings.dropout and settings.train:
            input, mask = torch.native_dropout(input, settings.dropout, True)
        if layer and history is not None:
            history += input, mask
        outputs = []
        for is_reversed in range(settings.directions):
            at, hidden = layer * settings.directions + is_reversed, []
            first, weights = [tensor[at] for tensor in state], settings.weights_at(params, at)
            for step in _steps(cell, input, first, weights, is_reversed):
                hidden.append(step[0])
                if history is not None:
                    history += step
            outputs.append(torch.stack(list(_in_order(hidden, is_reversed))))
            last_states.append(step[:-1])
        input = torch.cat(outputs, 2) if settings.bidirectional else outputs[0]
    output = input.transpose(0, 1) if settings.batch_first else input
    return [output, *map(torch.stack, zip(*last_states, strict=True))]


def _steps_backward(
    cell: _Cell,
    grad_outputs: Sequence[Tensor],
    grad_last: _State,
    states: Sequence[_State],
    workspaces: Sequence[Tensor],
    weight: Tensor,
) -> tuple[list[Tensor], list[Tensor], _State]:
    """The gradients of each step's input gates and hidden gates, and of the first state."""
    grads: Any = list(grad_last)
    of_input_gates, of_hidden_gates = [], []
    for time in reversed(range(len(workspaces))):
        grads[0] = grads[0] + grad_outputs[time]
        input_gates, hidden_gates, grads = cell.backward(
            grads, states[time], states[time + 1], workspaces[time]
        )
        direct = grads[0]
        grads[0] = hidden_gates @ weight if direct is None else direct.addmm(hidden_gates, weight)
        of_input_gates.append(input_gates)
        of_hidden_gates.append(hidden_gates)
    return of_input_gates[::-1], of_hidden_gates[::-1], grads


class _Layer(NamedTuple):
    input: Tensor
    mask: Tensor | None
    steps: list[list[tuple[Tensor, ...]]]  # for each direction


def _layers_in(cell: _Cell, settings: _Settings, input: Tensor, history: Tensors) -> list[_Layer]:
    input, mask = input.transpose(0, 1) if settings.batch_first else input, None
    items, layers = iter(history), []
    for layer in range(settings.layers):
        if layer:
            input, mask = islice(items, 2)
        steps = [
            [tuple(islice(items, cell.states + 1)) for _ in range(len(input))]
            for _ in range(settings.directions)
        ]
        layers.append(_Layer(input, mask, steps))
    return layers


def _differentiate(
    cell: _Cell, grads: Tensors, saved: Tensors, needed: list[bool], *arguments: Any
) -> Tensors:
    tracing.decline()
    settings, first_param = _Settings(*arguments), 1 + cell.states
    input, state, params = saved[0], saved[1:first_param], saved[first_param : len(needed)]
    layers = _layers_in(cell, settings, input, saved[len(needed) :])
    if ambient.read("grad_mode"):
        masks = [layer.mask for layer in layers if layer.mask is not None]

        def again(input: Tensor, *rest: Tensor) -> Tensors:
            return _run(
                cell, settings, input, rest[: cell.states], rest[cell.states :], None, masks
            )

        return gradients_with_graph(again, saved[: len(needed)], grads)

    grad: Any = grads[0].transpose(0, 1) if settings.batch_first else grads[0]
    grad_states: dict[int, _State] = {}
    grad_params: dict[int, Tensors] = {}
    for number, layer in reversed(list(enumerate(layers))):
        grad_outputs, grad, rows = (
            grad.chunk(settings.directions, 2),
            None,
            layer.input.flatten(0, 1),
        )
        for is_reversed, steps in enumerate(layer.steps):
            at = number * settings.directions + is_reversed
            of_input, of_hidden, *_ = settings.weights_at(params, at)
            states = [[tensor[at] for tensor in state], *(step[:-1] for step in steps)]
            *of_gates, grad_states[at] = _steps_backward(
                cell,
                _in_order(grad_outputs[is_reversed].unbind(), is_reversed),
                [last[at] for last in grads[1:]],
                states,
                [step[-1] for step in steps],
                of_hidden,
            )
            input_gates = torch.cat(list(_in_order(of_gates[0], is_reversed)))
            hidden_gates = (
                input_gates
                if cell is _LSTM
                else torch.cat(list(_in_order(of_gates[1], is_reversed)))
            )
            wanted = settings.weights_at(needed[first_param:], at)
            before = [own[0] for own in _in_order(states[:-1], is_reversed)]
            grad_params[at] = [
                input_gates.T @ rows if wanted[0] else None,
                hidden_gates.T @ torch.cat(before) if wanted[1] else None,
                input_gates.sum(0) if wanted[2] else None,
                hidden_gates.sum(0) if wanted[3] else None,
            ][: 2 + 2 * settings.has_biases]
            if number or needed[0]:
                grad = input_gates @ of_input if grad is None else grad.addmm(input_gates, of_input)
        grad = None if grad is None else grad.view(layer.input.shape)
        if layer.mask is not None:
            grad = aten.native_dropout_backward.default(grad, layer.mask, settings.dropout_scale)
    order = sorted(grad_params)
    return [
        grad.transpose(0, 1) if settings.batch_first and grad is not None else grad,
        *(
            torch.stack([grad_states[at][part] for at in order]) if needed[1 + part] else None
            for part in range(cell.states)
        ),
        *chain.from_iterable(grad_params[at] for at in order),
    ]


def _fits(cell: _Cell, settings: _Settings, input: Tensor, state: _State, params: Tensors) -> bool:
    count = settings.layers * settings.directions
    return not (
        is_traced([input])
        or ambient.read("autocast")
        or len(params) != (2 + 2 * settings.has_biases) * count  # as with projections
        or len(state) != cell.states
        or any(tensor.dim() != 3 or not tensor.numel() for tensor in (input, *state))
        or any(len(tensor) != count for tensor in state)
    )


def _saving(cell: _Cell, input: Tensor, hx: Any, params: Tensors, *arguments: Any) -> Tensors:
    settings, state = _Settings(*arguments), hx if cell is _LSTM else [hx]
    if not _fits(cell, settings, input, state, params):
        return []
    saved = [input, *state, *params]
    output, *last = _run(cell, settings, input, state, params, saved)
    return [output.detach(), *last, *saved]  # autograd forbids changing a view in place


def _layers(
    name: str, cell: _Cell, input: Tensor, hx: Any, params: Tensors, *arguments: Any
) -> Any:
    if ambient.are_transforms_active():  # plain ops have every derivative and batching rule
        return op_named(name).decompose(input, hx, params, *arguments)
    settings, state = _Settings(*arguments), hx if cell is _LSTM else [hx]
    if not _fits(cell, settings, input, state, params):
        return private.call_cpp_composite(op_named(name), input, hx, params, *arguments)
    return tuple(_run(cell, settings, input, state, params))


for _op, _cell in (("aten::lstm", _LSTM), ("aten::gru", _GRU)):
    differentiable_composite(
        f"{_op}.input",
        partial(_layers, f"{_op}.input", _cell),
        partial(_saving, _cell),
        partial(_differentiate, _cell),
    )
    under_transforms(f"{_op}.data")(op_named(f"{_op}.data").decompose)
