"""transformers' expert layers, which describe their own layout in attributes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torch_custom.quant.layers._grouped import matmul_nt, multiply_groups
from torch_custom.quant.layers._modules import PREFIX
from torch_custom.quant.tensors._activations import round_activations
from torch_custom.quant.tensors._scaled_tensor import in_stored_order

_DESCRIPTION = ("has_gate", "has_bias", "is_transposed", "_apply_gate")


def weights_of(layer: nn.Module) -> list[str]:
    """The names of an expert layer's [experts, ., .] weights, packed or not. None for other layers."""
    if not all(hasattr(layer, name) for name in _DESCRIPTION):
        return []
    names = ["gate_up_proj" if layer.has_gate else "up_proj", "down_proj"]
    held = all(name in layer._parameters or PREFIX + name in layer._modules for name in names)
    return names if held and not getattr(layer, "_is_expert_parallel", False) else []


def forward(
    layer: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    observe: Callable[[str, Tensor, Tensor], None] | None = None,
) -> Tensor:
    """Sorts the (token, expert) pairs by expert, so that each projection is one grouped matmul.

    `observe` is shown each projection's name, its sorted inputs, and where each expert's end.
    """
    experts, order = top_k_index.flatten().sort(stable=True)
    numbers = torch.arange(layer.num_experts, device=experts.device)
    ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)

    def projected(rows: Tensor, name: str) -> Tensor:
        if observe:
            observe(name, rows, ends)
        packed = getattr(layer, PREFIX + name, None)
        if packed is None:
            weights = getattr(layer, name).mT if layer.is_transposed else getattr(layer, name)
            rows = matmul_nt(rows, weights, ends)
        else:
            inputs = in_stored_order(rows, packed.order)
            inputs = round_activations(inputs, packed.activations) if packed.activations else inputs
            rows = multiply_groups(inputs, packed.along_rows(), ends).to(rows.dtype)
        return rows + getattr(layer, f"{name}_bias")[experts] if layer.has_bias else rows

    rows = hidden_states[order // top_k_index.shape[-1]]
    if layer.has_gate:
        rows = layer._apply_gate(projected(rows, "gate_up_proj"))
    else:
        rows = layer.act_fn(projected(rows, "up_proj"))
    rows = projected(rows, "down_proj")
    if getattr(layer, "has_post_expert_norm", False):
        rows = layer._apply_post_expert_norm(rows, experts)
    by_token = torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, top_k_index.shape)
    return (by_token * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)
