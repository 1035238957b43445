"""The steps of one direction of an LSTM or GRU layer. Arrays are contiguous, and have time as their first dimension.

A history of states has one more entry than there are steps: the first state, which lies last if time is reversed.
"""

from collections.abc import Sequence
from typing import NamedTuple

from custom_backend.kernels.copy.copy import contiguous_copy, copy, fill_zero
from custom_backend.kernels.matmul.layouts import transposed
from custom_backend.kernels.matmul.matmul import matmul
from custom_backend.kernels.pointwise.pointwise import Formula, apply
from custom_backend.kernels.recurrent.lstm_gru import run_cell
from custom_backend.runtime.loops import iterations
from custom_backend.view import View, scratch

_WORTH_TRANSPOSING = 8  # steps, and samples


class History(NamedTuple):
    states: Sequence[View]  # the hidden states, and for an LSTM the cell states
    workspaces: View  # what each step leaves for its gradient. Its steps may share memory
    is_reversed: bool

    @property
    def steps(self) -> int:
        return self.workspaces.sizes[0]

    @property
    def cell(self) -> str:
        return "lstm" if len(self.states) == 2 else "gru"

    def before(self, states: View, time: int = 0, count: int = 1) -> View:
        return narrowed(states, time + int(self.is_reversed), count)

    def after(self, states: View, time: int = 0, count: int = 1) -> View:
        return narrowed(states, time + int(not self.is_reversed), count)

    def first(self, states: View) -> View:
        return narrowed(states, self.steps if self.is_reversed else 0)

    def last(self, states: View) -> View:
        return narrowed(states, 0 if self.is_reversed else self.steps)


def narrowed(view: View, start: int, count: int = 1) -> View:
    return view.shaped((count, *view.sizes[1:]), view.strides, start * view.strides[0])


def run_forward(history: History, input_gates: View, weight: View, bias: View | None) -> None:
    """Fills in the history from its first states. `weight` is [1, gates, hidden]."""
    hidden, samples = history.states[0], input_gates.sizes[1]
    weight = transposed(weight)
    if history.steps >= _WORTH_TRANSPOSING and samples >= _WORTH_TRANSPOSING:
        weight = contiguous_copy(weight)  # else each matmul transposes it again
    gates = scratch(hidden.device, (1, *input_gates.sizes[1:]), hidden.dtype)
    bias = bias and bias.expanded(gates.sizes)
    for time in iterations(history.steps, history.is_reversed):
        matmul(gates, history.before(hidden, time), weight, bias)
        inputs = narrowed(input_gates, time), gates, history.before(history.states[-1], time)
        outputs = (history.after(states, time) for states in history.states)
        unread_biases = gates, gates
        arrays = [*inputs, *unread_biases, *outputs, narrowed(history.workspaces, time)]
        run_cell(history.cell, hidden.sizes[1:], arrays)


def run_backward(
    history: History,
    grad_output: View,
    carried: Sequence[View],
    grad_gates: Sequence[View],
    weight: View,
) -> None:
    """Fills in the gradients of the input gates and, for a GRU, of the hidden gates.

    `carried` holds the gradients of the last states, and is left with those of the first.
    """
    hidden = history.states[0]
    grads = scratch(hidden.device, hidden.sizes, hidden.dtype)
    copy(history.after(grads, 0, history.steps), grad_output)
    fill_zero(history.first(grads))
    _add_to(history.last(grads), carried[0])
    for time in iterations(history.steps, not history.is_reversed):
        grad, earlier = history.after(grads, time), history.before(grads, time)
        workspace, *gates = (narrowed(each, time) for each in (history.workspaces, *grad_gates))
        if history.cell == "lstm":
            cells = history.before(history.states[1], time), history.after(history.states[1], time)
            arrays = [grad, carried[1], *cells, workspace, *gates, carried[1]]
            run_cell("lstm_backward", hidden.sizes[1:], arrays)
        else:
            run_cell("gru_backward", hidden.sizes[1:], [grad, workspace, *gates, carried[0]])
            _add_to(earlier, carried[0])
        matmul(earlier, gates[-1], weight, earlier)
    copy(carried[0], history.first(grads))


def _add_to(target: View, addend: View) -> None:
    dtype = target.dtype
    apply(Formula("add(a, b)", (dtype, dtype), dtype, dtype), target, [target, addend])
