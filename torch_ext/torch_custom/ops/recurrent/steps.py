"""Two ops for one direction of an LSTM or GRU layer. lstm_gru_layers.py has checked their operands.

The states of all layers and directions come as one tensor for each part, of which these ops take row `at`.
"""

from torch import Tensor

from custom_backend.kernels.copy.copy import copy
from custom_backend.kernels.matmul.layouts import transposed
from custom_backend.kernels.matmul.matmul import matmul
from custom_backend.kernels.recurrent.steps import History, narrowed, run_backward, run_forward
from custom_backend.view import View
from torch_custom._device.memory import view_of
from torch_custom._dispatch.registration import define, kernel
from torch_custom.ops.matmul.matmul import as_batch

forward = define(
    "_torch_custom::recurrent_steps(Tensor input_gates, Tensor[] state, int at, Tensor weight, Tensor? bias, "
    "bool is_reversed, bool keeps_history) -> (Tensor, Tensor[], Tensor[])"
)
backward = define(
    "_torch_custom::recurrent_steps_backward(Tensor grad_output, Tensor[] grad_state, int at, Tensor[] history, "
    "Tensor weight, bool is_reversed, bool needs_weight) -> (Tensor[], Tensor[], Tensor?)"
)


@kernel(forward.name())
def _forward(
    input_gates: Tensor,
    state: list[Tensor],
    at: int,
    weight: Tensor,
    bias: Tensor | None,
    is_reversed: bool,
    keeps_history: bool,
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """Every hidden state, the last states, and the history."""
    (steps, samples, _), width = input_gates.shape, weight.shape[1]
    states = [input_gates.new_empty(steps + 1, samples, width) for _ in state]
    parts = 4 if len(state) == 2 else 5
    workspaces = input_gates.new_empty(steps if keeps_history else 1, samples, parts * width)
    each_step = view_of(workspaces).expanded((steps, samples, parts * width))
    history = History(list(map(view_of, states)), each_step, is_reversed)
    for own, first in zip(history.states, state, strict=True):
        copy(history.first(own), narrowed(view_of(first), at))
    addend = None if bias is None else view_of(bias)
    run_forward(history, view_of(input_gates.contiguous()), as_batch(weight), addend)

    output = input_gates.new_empty(steps, samples, width)
    copy(view_of(output), history.after(history.states[0], 0, steps))
    last = [input_gates.new_empty(1, samples, width) for _ in state]
    for own, target in zip(history.states, last, strict=True):
        copy(view_of(target), history.last(own))
    return output, last, [*states, workspaces] if keeps_history else []


@kernel(backward.name())
def _backward(
    grad_output: Tensor,
    grad_state: list[Tensor],
    at: int,
    kept: list[Tensor],
    weight: Tensor,
    is_reversed: bool,
    needs_weight: bool,
) -> tuple[list[Tensor], list[Tensor], Tensor | None]:
    """The gradients of the gates (for a GRU, the input's and the hidden state's), the first states and the weight.

    `grad_output` has both directions side by side.
    """
    *states, workspaces = (view_of(tensor.contiguous()) for tensor in kept)
    history, (gates, width) = History(states, workspaces, is_reversed), weight.shape
    steps, samples, _ = grad_output.shape
    carried = [weight.new_empty(1, samples, width) for _ in grad_state]
    for target, grad in zip(carried, grad_state, strict=True):
        copy(view_of(target), narrowed(view_of(grad), at))
    grad_gates = [weight.new_empty(steps, samples, gates) for _ in range(3 - len(states))]
    both = view_of(grad_output)
    own = both.shaped((steps, samples, width), both.strides, is_reversed * width * both.strides[2])
    run_backward(
        history, own, list(map(view_of, carried)), list(map(view_of, grad_gates)), as_batch(weight)
    )
    if not needs_weight:
        return grad_gates, carried, None
    grad_weight = weight.new_empty(gates, width)
    before = _as_rows(history.before(states[0], 0, steps))
    matmul(as_batch(grad_weight), transposed(_as_rows(view_of(grad_gates[-1]))), before)
    return grad_gates, carried, grad_weight


def _as_rows(view: View) -> View:
    steps, samples, width = view.sizes
    return view.shaped((1, steps * samples, width), (0, width, 1))
