"""Fused scaled_dot_product_attention. What it does not cover goes to PyTorch's composite."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from custom_backend.dtypes import BITS
from custom_backend.kernels.attention import attention
from custom_backend.kernels.attention.operands import Attention
from custom_backend.kernels.copy.copy import fill
from torch_custom._device.memory import DTYPES, TORCH_DTYPES, view_of
from torch_custom._device.philox_state import reserve
from torch_custom._dispatch import ambient
from torch_custom._dispatch.placement import unexpanded
from torch_custom._dispatch.registration import composite, define, implement, kernel
from torch_custom.ops.core import checks
from torch_custom.ops.core.dtypes import FLOATS
from torch_custom.ops.core.transforms import gradients_with_graph

_OPERANDS = "Tensor query, Tensor key, Tensor value, Tensor? mask"
_SETTINGS = "float scale, bool is_causal, float dropout, Tensor? philox_state"

_attention = define(f"_torch_custom::attention({_OPERANDS}, {_SETTINGS}) -> (Tensor, Tensor)")
_attention_backward = define(
    "_torch_custom::attention_backward(Tensor grad, Tensor out, Tensor stats, "
    f"{_OPERANDS}, {_SETTINGS}) -> (Tensor, Tensor, Tensor)"
)
_new_philox_state = define(
    "_torch_custom::new_philox_state(Tensor beside) -> Tensor", torch.Tag.nondeterministic_seeded
)
_reshaped = torch.ops.aten._unsafe_view.default  # users may change it in place, unlike a view


def _rows_like(rows: Tensor, width: int) -> Tensor:
    """Heads stay interleaved if they were, so that the caller's next transpose is free."""
    batch, heads, count, _ = rows.shape
    if rows.stride(3) <= rows.stride(1) < rows.stride(2):
        strides = (count * heads * width, width, heads * width, 1)
        return rows.new_empty_strided((batch, heads, count, width), strides)
    return rows.new_empty(batch, heads, count, width)


def results_for(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    wide = TORCH_DTYPES[DTYPES[query.dtype].widened]
    return _rows_like(query, value.shape[3]), query.new_empty(*query.shape[:3], 2, dtype=wide)


def _gradients(grad: Tensor, out: Tensor, stats: Tensor, *operands: Any) -> tuple[Tensor, ...]:
    return tuple(_rows_like(operand, operand.shape[3]) for operand in operands[:3])


def _with_contiguous_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()


def problem_of(out: Tensor, stats: Tensor, *arguments: Any) -> Attention:
    *operands, mask, scale, is_causal, dropout, philox_state = arguments
    query, key, value, result = (
        view_of(_with_contiguous_rows(tensor)) for tensor in (*operands, out)
    )
    mask = None if mask is None else view_of(mask).expanded((*query.sizes[:3], key.sizes[2]))
    stats_view, philox_state = (
        view_of(stats.contiguous()),
        None if philox_state is None else view_of(philox_state),
    )
    return Attention(
        query, key, value, mask, result, stats_view, scale, is_causal, dropout, philox_state
    )


@kernel(_new_philox_state.name())
def _draw_philox_state(beside: Tensor) -> Tensor:
    """On the device, so that each replay of a plan or a graph gets a new one."""
    philox_state = beside.new_empty(2, dtype=torch.int64)
    whole = view_of(philox_state).shaped((), ()).typed(BITS[16])
    fill(whole, reserve(beside.device).argument())
    return philox_state


@kernel(_attention.name())
def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    results = results_for(*arguments)
    attention.forward(problem_of(*results, *arguments))
    return results


@kernel(_attention_backward.name())
def _backward(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    gradients = _gradients(grad, *arguments)
    views = (view_of(tensor) for tensor in (_with_contiguous_rows(grad), *gradients))
    attention.backward(problem_of(*arguments), *views)
    return gradients


implement(_new_philox_state.name(), "Meta", lambda beside: beside.new_empty(2, dtype=torch.int64))
implement(_attention.name(), "Meta", results_for)
implement(_attention_backward.name(), "Meta", _gradients)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *arguments: Any) -> Tensor:
        out, stats = _attention(*arguments)
        context.save_for_backward(out, stats, *arguments[:4])
        context.settings = arguments[4:]
        return out

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not ambient.read("grad_mode"):
            gradients = _attention_backward(grad, *context.saved_tensors, *context.settings)
            return *gradients, *[None] * 5
        # For a second derivative, the composite is differentiated instead.
        (_, _, *operands, mask), (scale, is_causal, dropout, _) = (
            context.saved_tensors,
            context.settings,
        )
        if dropout:
            raise RuntimeError("Fused attention with dropout has no second derivative.")
        again = partial(_composite, mask=mask, dropout=0.0, is_causal=is_causal, scale=scale)
        return *gradients_with_graph(again, operands, grad), *[None] * 5


def _composite(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool = True,
) -> Tensor:
    """It holds every score, so its memory is quadratic. It also raises the CPU's errors."""
    if mask is not None and is_causal:
        seen = torch.ones(
            query.shape[-2], key.shape[-2], dtype=torch.bool, device=mask.device
        ).tril()
        mask = mask & seen if mask.dtype == torch.bool else mask.where(seen, -torch.inf)
        is_causal = False
    return torch.ops.aten.scaled_dot_product_attention.default.decompose(
        query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def fused_batch(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool
) -> tuple[int, ...] | None:
    """The result's leading dimensions, if the kernels serve this call."""
    q, k, v = query.shape, key.shape, value.shape
    if not (
        query.dtype == key.dtype == value.dtype
        and query.dtype in FLOATS
        and query.device == key.device == value.device
        and 2 + enable_gqa <= len(q) == len(k) == len(v)
        and (q[-1], k[-2]) == (k[-1], v[-2])
        and 0 not in (*q, *k, *v)
        and max(q[-1], v[-1]) <= attention.WIDEST_HEAD
        and ambient.read("fused_attention")
        and not ambient.are_transforms_active()
    ):
        return None
    batch = q[:-2]
    if len(q) > 2 and (k[-3] != v[-3] or q[-3] % k[-3] or not (enable_gqa or k[-3] in (1, q[-3]))):
        return None
    if not (checks.expands_to(k[:-3], q[:-3]) and checks.expands_to(v[:-3], q[:-3])):
        return None
    if (
        mask is not None
        and not (
            mask.dtype in (torch.bool, torch.float32, query.dtype)
            and mask.device == query.device
            # Its gradient would be quadratic anyway.
            and not (mask.requires_grad and ambient.read("grad_mode"))
            and mask.dim() >= 2
            and checks.expands_to(mask.shape, (*q[:-1], k[-2]))
        )
    ):
        return None
    return tuple(batch)


def _as_4d(tensor: Tensor, outer: tuple[int, ...]) -> Tensor:
    if tensor.dim() == 4 and tensor.shape[:1] == outer:
        return tensor
    inner = (1, *tensor.shape)[-3:]
    return tensor.expand(*outer, *inner).reshape(-1, *inner)


@composite("scaled_dot_product_attention")
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if not 0 <= dropout_p <= 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {dropout_p}")
    if 2 <= key.dim() == value.dim() < query.dim():
        key, value = (tensor[(None,) * (query.dim() - tensor.dim())] for tensor in (key, value))
    batch = fused_batch(query, key, value, attn_mask, enable_gqa)
    if batch is None:
        return _composite(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    outer = batch[:-1]
    philox_state = _new_philox_state(query.detach()) if dropout_p else None
    arguments = (
        *(_as_4d(tensor, outer) for tensor in (query, key, value)),
        None if attn_mask is None else _as_4d(unexpanded(attn_mask), outer),
        query.shape[-1] ** -0.5 if scale is None else scale,
        is_causal,
        dropout_p,
        philox_state,
    )
    if ambient.read("grad_mode") and any(tensor.requires_grad for tensor in (query, key, value)):
        out = _Attention.apply(*arguments)
    else:
        out = _attention(*arguments)[0]
    return out if len(batch) == 2 else _reshaped(out.contiguous(), (*batch, *out.shape[2:]))
