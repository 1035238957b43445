"""Whole LSTM and GRU layers. Only the matmul with the previous state is made a step at a time.

PyTorch's own loop also projects the input, and sums the weights' gradients, at every step.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from torch_custom._compat import private
from torch_custom._dispatch import ambient
from torch_custom._dispatch.registration import composite, op_named
from torch_custom._dispatch.subclasses import is_traced
from torch_custom.ops.core.transforms import gradients_with_graph

aten = torch.ops.aten
_WORTH_TRANSPOSING = 8  # steps, and samples
_State = Sequence[Tensor]  # the hidden state, and for an LSTM the cell state


class _Cell(NamedTuple):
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


_LSTM = _Cell(aten._thnn_fused_lstm_cell.default, _lstm_backward)
_GRU = _Cell(aten._thnn_fused_gru_cell.default, _gru_backward)


def _steps(
    cell: _Cell, gates: Tensor, weight: Tensor, bias: Tensor | None, *state: Tensor
) -> Iterator[tuple[Tensor, ...]]:
    """Each step's state and workspace."""
    if min(gates.shape[:2]) >= _WORTH_TRANSPOSING:  # else each matmul transposes it again
        weight = weight.T.contiguous().T
    for own in gates.unbind():
        step = cell.forward(own, linear(state[0], weight, bias), state[-1])
        state = step[:-1]
        yield step


def _results(steps: Iterator[tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
    """Every hidden state, then the last step's other state."""
    hidden = []
    for step in steps:
        hidden.append(step[0])
    return torch.stack(hidden), *(state.clone() for state in step[1:-1])


def _plainly(cell: _Cell, *operands: Any) -> tuple[Tensor, ...]:
    return _results(_steps(cell, *operands))


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, cell: _Cell, *operands: Any) -> tuple[Tensor, ...]:
        steps = list(_steps(cell, *operands))
        context.cell, context.operands = cell, len(operands)
        context.save_for_backward(*operands, *(tensor for step in steps for tensor in step))
        return _results(iter(steps))

    @staticmethod
    def backward(context: Any, of_hidden: Tensor, *of_rest: Tensor) -> tuple[Tensor | None, ...]:
        saved, cell = context.saved_tensors, context.cell
        operands, history = saved[: context.operands], saved[context.operands :]
        if ambient.read("grad_mode"):
            return None, *gradients_with_graph(
                partial(_plainly, cell), operands, (of_hidden, *of_rest)
            )
        _, weight, bias, *first = operands
        width = len(first) + 1
        states = [first, *(history[at : at + width - 1] for at in range(0, len(history), width))]
        grads, input_gate_grads, hidden_gate_grads = [torch.zeros_like(first[0]), *of_rest], [], []
        for time, own in reversed(list(enumerate(of_hidden.unbind()))):
            grads[0] = grads[0] + own
            grad_input_gates, grad_hidden_gates, grads = cell.backward(
                grads, states[time], states[time + 1], history[width * time + width - 1]
            )
            direct = grads[0]
            grads[0] = (
                grad_hidden_gates @ weight
                if direct is None
                else direct.addmm(grad_hidden_gates, weight)
            )
            input_gate_grads.append(grad_input_gates)
            hidden_gate_grads.append(grad_hidden_gates)
        grad_gates = torch.stack(input_gate_grads[::-1])
        rows = (grad_gates if cell is _LSTM else torch.stack(hidden_gate_grads[::-1])).flatten(0, 1)
        grad_weight = None
        if context.needs_input_grad[2]:
            grad_weight = rows.T @ torch.cat([state[0] for state in states[:-1]])
        return None, grad_gates, grad_weight, None if bias is None else rows.sum(0), *grads


def _one_direction(
    cell: _Cell, input: Tensor, state: _State, weights: Sequence[Tensor]
) -> tuple[Tensor, _State]:
    of_input, of_hidden, *biases = weights
    input_bias, hidden_bias = biases or (None, None)
    operands = (linear(input, of_input, input_bias), of_hidden, hidden_bias, *state)
    if ambient.read("grad_mode"):
        hidden, *rest = _Recurrence.apply(cell, *operands)
    else:
        hidden, *rest = _plainly(cell, *operands)
    return hidden, (hidden[-1], *rest)


def _layers(
    name: str, cell: _Cell, input: Tensor, hx: Any, params: list[Tensor], *rest: Any
) -> Any:
    has_biases, layers, dropout, train, bidirectional, batch_first = rest
    state, each, directions = hx if cell is _LSTM else [hx], 2 + 2 * has_biases, 1 + bidirectional
    if ambient.are_transforms_active():  # plain ops have every derivative and batching rule
        return op_named(name).decompose(input, hx, params, *rest)
    if (
        is_traced([input])
        or ambient.read("autocast")
        or len(params) != each * layers * directions  # as with projections
        or len(state) != 1 + (cell is _LSTM)
        or any(tensor.dim() != 3 or not tensor.numel() for tensor in (input, *state))
        or any(len(tensor) != layers * directions for tensor in state)
    ):
        return private.call_cpp_composite(op_named(name), input, hx, params, *rest)
    input, last_states = input.transpose(0, 1) if batch_first else input, []
    for layer in range(layers):
        input = torch.dropout(input, dropout, train) if layer and dropout else input
        outputs = []
        for is_reversed in range(directions):
            at = layer * directions + is_reversed
            sequence, weights = input.flip(0) if is_reversed else input, params[each * at :][:each]
            hidden, last = _one_direction(cell, sequence, [tensor[at] for tensor in state], weights)
            outputs.append(hidden.flip(0) if is_reversed else hidden)
            last_states.append(last)
        input = torch.cat(outputs, 2) if bidirectional else outputs[0]
    output = input.transpose(0, 1) if batch_first else input
    return output, *map(torch.stack, zip(*last_states, strict=True))


for _name, _cell in (("lstm.input", _LSTM), ("gru.input", _GRU)):
    composite(_name)(partial(_layers, _name, _cell))


def _packed_layers(name: str, *args: Any) -> Any:
    op = op_named(name)
    return (
        op.decompose(*args)
        if ambient.are_transforms_active()
        else private.call_cpp_composite(op, *args)
    )


for _name in ("lstm.data", "gru.data"):
    composite(_name)(partial(_packed_layers, _name))
