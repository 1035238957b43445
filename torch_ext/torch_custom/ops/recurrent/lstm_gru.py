"""LSTM and GRU cells. Recurrent layers pick these fused ops on any device but the CPU."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from custom_backend.kernels.recurrent.lstm_gru import run_cell
from torch_custom._compat import private
from torch_custom._device.memory import view_of
from torch_custom._dispatch.placement import same_device
from torch_custom._dispatch.registration import kernel, op_named, under_transforms
from torch_custom.ops.core.dtypes import FLOATS, require_dtype


def _run(
    name: str,
    state: Tensor,
    inputs: Sequence[tuple[Tensor, int]],
    results: Sequence[int],
    biases: Sequence[Tensor | None] = (),
) -> tuple[Tensor, ...]:
    """Each input and result has as many columns as `state`, times its number."""
    require_dtype(name, state.dtype, FLOATS)
    if state.dim() != 2:
        raise RuntimeError(f"{name}: expected a 2-D state, but got {state.dim()}-D")
    rows, width = state.shape
    wanted: list[tuple[Tensor, tuple[int, ...]]] = [
        (tensor, (rows, parts * width)) for tensor, parts in inputs
    ]
    has_bias, gates = any(bias is not None for bias in biases), inputs[0][1] * width
    for bias in biases if has_bias else ():
        wanted.append((state.new_zeros(gates) if bias is None else bias, (gates,)))
    for tensor, shape in wanted:
        same_device(state, tensor)
        if (tensor.shape, tensor.dtype) != (shape, state.dtype):
            raise RuntimeError(
                f"{name}: expected a {state.dtype} tensor of shape {list(shape)}, but got "
                f"{tensor.dtype} of {list(tensor.shape)}"
            )
    operands = [tensor.contiguous() for tensor, _ in wanted]
    operands += [] if has_bias else [state] * len(biases)  # never read
    outputs = tuple(state.new_empty(rows, parts * width) for parts in results)
    run_cell(name, (rows, width), [view_of(tensor) for tensor in (*operands, *outputs)], has_bias)
    return outputs


@kernel("_thnn_fused_lstm_cell")
def lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    inputs = [(input_gates, 4), (hidden_gates, 4), (cx, 1)]
    return _run("lstm", cx, inputs, (1, 1, 4), (input_bias, hidden_bias))


@kernel("_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(
    grad_hy: Tensor | None,
    grad_cy: Tensor | None,
    cx: Tensor,
    cy: Tensor,
    workspace: Tensor,
    has_bias: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    grads = [(torch.zeros_like(cx) if grad is None else grad, 1) for grad in (grad_hy, grad_cy)]
    grad_gates, grad_cx = _run(
        "lstm_backward", cx, [*grads, (cx, 1), (cy, 1), (workspace, 4)], (4, 1)
    )
    return grad_gates, grad_cx, grad_gates.sum(0) if has_bias else None


@kernel("_thnn_fused_gru_cell")
def gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    inputs = [(input_gates, 3), (hidden_gates, 3), (hx, 1)]
    return _run("gru", hx, inputs, (1, 5), (input_bias, hidden_bias))


@kernel("_thnn_fused_gru_cell_backward")
def gru_cell_backward(
    grad_hy: Tensor, workspace: Tensor, has_bias: bool
) -> tuple[Tensor | None, ...]:
    grads = _run("gru_backward", grad_hy, [(grad_hy, 1), (workspace, 5)], (3, 3, 1))
    return *grads, *(grad.sum(0) if has_bias else None for grad in grads[:2])


# The fused ops have no forward derivative and no batching rule, so under a transform the cells are
# plain ops.


@under_transforms("lstm_cell")
def whole_lstm_cell(
    input: Tensor, hx: list[Tensor], w_ih: Tensor, w_hh: Tensor,
    b_ih: Tensor | None = None, b_hh: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    if len(hx) != 2:  # for its error
        return private.call_cpp_composite(op_named("lstm_cell"), input, hx, w_ih, w_hh, b_ih, b_hh)
    input_gate, forget_gate, candidate, output_gate = (
        linear(input, w_ih, b_ih) + linear(hx[0], w_hh, b_hh)
    ).chunk(4, -1)
    cell = forget_gate.sigmoid() * hx[1] + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


@under_transforms("gru_cell")
def whole_gru_cell(
    input: Tensor, hx: Tensor, w_ih: Tensor, w_hh: Tensor,
    b_ih: Tensor | None = None, b_hh: Tensor | None = None,
) -> Tensor:  # fmt: skip
    input_gates, hidden_gates = (
        linear(input, w_ih, b_ih).chunk(3, -1),
        linear(hx, w_hh, b_hh).chunk(3, -1),
    )
    reset, update = ((input_gates[gate] + hidden_gates[gate]).sigmoid() for gate in (0, 1))
    candidate = (input_gates[2] + reset * hidden_gates[2]).tanh()
    return candidate + update * (hx - candidate)
