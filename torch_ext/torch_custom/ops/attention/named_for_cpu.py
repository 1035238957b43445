"""The CPU's own attention op, which graphs that were traced there call by name."""

from typing import Any

import torch
from torch import Tensor

from torch_custom._dispatch.registration import kernel
from torch_custom.ops.attention.attention import fused_batch

_ours = torch.ops._torch_custom


def _arguments(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float,
    is_causal: bool,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Any, ...] | None:
    if dropout or query.dim() != 4 or fused_batch(query, key, value, attn_mask, True) is None:
        return None
    if not len(query) == len(key) == len(value) or query.shape[3] != value.shape[3]:
        return None
    scale = query.shape[3] ** -0.5 if scale is None else scale
    return query, key, value, attn_mask, scale, is_causal, 0.0, None


@kernel("_scaled_dot_product_flash_attention_for_cpu")
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    if not (arguments := _arguments(query, key, value, dropout_p, is_causal, **options)):
        return NotImplemented
    out, stats = _ours.attention(*arguments)
    row_max, inv_sum = stats.unbind(3)
    logsumexp = (row_max - inv_sum.log()).masked_fill_(inv_sum == 0, 0)
    return torch.empty_like(query).copy_(out), logsumexp.mT.contiguous().mT


@kernel("_scaled_dot_product_flash_attention_for_cpu_backward")
def _backward(grad: Tensor, *given: Any, **options: Any) -> Any:
    query, key, value, out, logsumexp, *settings = given
    if not (arguments := _arguments(query, key, value, *settings, **options)):
        return NotImplemented
    if not grad.shape == out.shape == query.shape or logsumexp.shape != query.shape[:3]:
        raise RuntimeError("grad_out, out and logsumexp must match the query's shape")
    wide = torch.promote_types(query.dtype, torch.float32)
    if not grad.dtype == out.dtype == query.dtype or logsumexp.dtype != wide:
        raise RuntimeError("grad_out, out and logsumexp must have the forward pass's dtypes")
    stats = torch.stack((logsumexp, torch.ones_like(logsumexp)), 3)
    gradients = _ours.attention_backward(grad, out, stats, *arguments)
    return tuple(gradient.transpose(1, 2).contiguous().transpose(1, 2) for gradient in gradients)
