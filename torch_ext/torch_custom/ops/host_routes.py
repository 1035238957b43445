"""Ops that the general fallback never sees, because PyTorch's generic route for them is unusable."""

import torch
from torch import Tensor

from torch_custom._fallback import reroute
from torch_custom.ops._registry import composite, kernel

aten = torch.ops.aten

_REROUTED = [
    # These end in "overrideable" ops that only raise, or refuse a device that they do not know.
    aten.convolution.default,
    aten._convolution.default,
    aten.convolution_backward.default,
    aten.mode.values,
    # These would reach the host anyway, by way of batch norm, and less accurately.
    aten.native_layer_norm.default,
    aten.native_group_norm.default,
    # This lacks the CPU's checks, and would resize its tensor.
    aten.addr_.default,
]
for _op in _REROUTED:
    reroute(_op)


@kernel("_nested_tensor_from_mask_left_aligned")
def can_become_nested(t: Tensor, mask: Tensor) -> bool:
    """TransformerEncoder asks this before it packs a batch into a nested tensor, which we lack."""
    return False


# Recurrent layers pick fused cells off the CPU, and the CPU has no kernels for those.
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
