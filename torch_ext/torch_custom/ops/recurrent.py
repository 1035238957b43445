"""LSTM and GRU cells. Recurrent layers pick these fused ops on any device but the CPU."""

from torch import Tensor

from torch_custom.ops._registry import composite


@composite("_thnn_fused_lstm_cell")
def lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cy = forget.sigmoid() * cx + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cy.tanh(), cy, gates.new_empty(0)


@composite("_thnn_fused_gru_cell")
def gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    from_input = _biased(input_gates, input_bias).chunk(3, 1)
    from_hidden = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    reset, keep = ((from_input[gate] + from_hidden[gate]).sigmoid() for gate in (0, 1))
    candidate = (from_input[2] + reset * from_hidden[2]).tanh()
    return (hx - candidate) * keep + candidate, hx.new_empty(0)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias
