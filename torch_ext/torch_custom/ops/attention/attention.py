"""Fused scaled_dot_product_attention. What it does not cover goes to PyTorch's composite."""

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
from torch_custom._dispatch.gradients import Tensors, differentiable_composite
from torch_custom._dispatch.placement import unexpanded
from torch_custom._dispatch.registration import define, implement, kernel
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
new_philox_state = define(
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


def gradients_for(grad: Tensor, out: Tensor, stats: Tensor, *operands: Any) -> tuple[Tensor, ...]:
    return tuple(_rows_like(operand, operand.shape[3]) for operand in operands[:3])


def with_contiguous_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()


def problem_of(out: Tensor, stats: Tensor, *arguments: Any) -> Attention:
    *operands, mask, scale, is_causal, dropout, philox_state = arguments
    query, key, value, result = (
        view_of(with_contiguous_rows(tensor)) for tensor in (*operands, out)
    )
    mask = None if mask is None else view_of(mask).expanded((*query.sizes[:3], key.sizes[2]))
    stats_view, philox_state = (
        view_of(stats.contiguous()),
        None if philox_state is None else view_of(philox_state),
    )
    return Attention(
        query, key, value, mask, result, stats_view, scale, is_causal, dropout, philox_state
    )


@kernel(new_philox_state.name())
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
    gradients = gradients_for(grad, *arguments)
    views = (view_of(tensor) for tensor in (with_contiguous_rows(grad), *gradients))
    attention.backward(problem_of(*arguments), *views)
    return gradients


implement(new_philox_state.name(), "Meta", lambda beside: beside.new_empty(2, dtype=torch.int64))
implement(_attention.name(), "Meta", results_for)
implement(_attention_backward.name(), "Meta", gradients_for)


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
    if mask is not None and not (
        mask.dtype in (torch.bool, torch.float32, query.dtype)
        and mask.device == query.device
        and not (mask.requires_grad and ambient.read("grad_mode"))
        and mask.dim() >= 2
        and checks.expands_to(mask.shape, (*q[:-1], k[-2]))
    ):
        return None
    return tuple(batch)


def _as_4d(tensor: Tensor, outer: tuple[int, ...]) -> Tensor:
    if tensor.dim() == 4 and tensor.shape[:1] == outer:
        return tensor
    inner = (1, *tensor.shape)[-3:]
    return tensor.expand(*outer, *inner).reshape(-1, *inner)


def _with_query_rank(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if 2 <= key.dim() == value.dim() < query.dim():
        key, value = (tensor[(None,) * (query.dim() - tensor.dim())] for tensor in (key, value))
    return query, key, value


def _kernel_operands(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensors:
    outer = tuple(query.shape[:-3])
    operands = [_as_4d(tensor, outer) for tensor in _with_query_rank(query, key, value)]
    return [*operands, None if mask is None else _as_4d(unexpanded(mask), outer)]


def scale_for(query: Tensor, scale: float | None) -> float:
    return query.shape[-1] ** -0.5 if scale is None else scale


def _fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensors:
    """The 4-D result, its statistics and the dropout's state. Empty if the kernels do not serve the call."""
    if not 0 <= dropout <= 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {dropout}")
    if fused_batch(*_with_query_rank(query, key, value), mask, enable_gqa) is None:
        return []
    philox_state = new_philox_state(query) if dropout else None
    settings = scale_for(query, scale), is_causal, dropout, philox_state
    return [*_attention(*_kernel_operands(query, key, value, mask), *settings), philox_state]


def _result_shape(query: Tensor, value: Tensor) -> tuple[int, ...]:
    return (*query.shape[:-1], value.shape[-1])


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
    """A call that needs a gradient comes here only if the kernels do not serve it."""
    arguments = (attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if not (fused := _fused(query, key, value, *arguments)):
        query, key, value = _with_query_rank(query, key, value)
        return _composite(query, key, value, *arguments)
    out = fused[0]
    return out if query.dim() == 4 else _reshaped(out.contiguous(), _result_shape(query, value))


def _saving(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *rest: Any) -> Tensors:
    if mask is not None and mask.requires_grad:  # its gradient would be quadratic anyway
        return []
    if not (fused := _fused(query, key, value, mask, *rest)):
        return []
    result = fused[0]
    if query.dim() != 4:  # a copy, since users may change it in place
        result = result.new_empty(_result_shape(query, value))
        result.view(fused[0].shape).copy_(fused[0])
    return [result, query, key, value, mask, *fused]


def _differentiate(
    grads: Tensors,
    saved: Tensors,
    _: list[bool],
    dropout: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensors:
    *inputs, mask, out, stats, philox_state = saved
    query = inputs[0]
    grad = grads[0] if query.dim() == 4 else grads[0].reshape(out.shape)
    if ambient.read(
        "grad_mode"
    ):  # for a second derivative, the composite is differentiated instead
        if dropout:
            raise RuntimeError("Fused attention with dropout has no second derivative.")

        def again(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            q, k, v, mask_4d = _kernel_operands(query, key, value, mask)
            return _composite(q, k, v, mask_4d, 0.0, is_causal, scale)

        return [*gradients_with_graph(again, inputs, grad), None]
    settings = scale_for(query, scale), is_causal, dropout, philox_state
    found = _attention_backward(grad, out, stats, *_kernel_operands(*saved[:4]), *settings)
    return [
        *(_summed_to(own, tensor, query) for own, tensor in zip(found, inputs, strict=True)),
        None,
    ]


def _summed_to(gradient: Tensor, operand: Tensor, query: Tensor) -> Tensor:
    """The reverse of `_as_4d`."""
    if tuple(gradient.shape) == tuple(operand.shape):
        return gradient
    if gradient.numel() == operand.numel():
        return gradient.reshape(operand.shape)
    return gradient.reshape(*query.shape[:-3], *gradient.shape[1:]).sum_to_size(operand.shape)


differentiable_composite(
    "aten::scaled_dot_product_attention", scaled_dot_product_attention, _saving, _differentiate
)
