"""Attention within each sequence. Operands are heads x rows x width. See Note [Attention over sequences]."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from custom_backend.kernels.attention import attention
from custom_backend.kernels.attention.operands import Attention, Sequences
from custom_backend.kernels.core.bounds import CheckedOp
from torch_custom._device.memory import view_of
from torch_custom._dispatch import ambient
from torch_custom._dispatch.gradients import Tensors, differentiate
from torch_custom._dispatch.registration import define, implement, kernel
from torch_custom.ops.attention import attention as dense
from torch_custom.ops.core.dtypes import FLOATS, require_dtype
from torch_custom.ops.core.transforms import gradients_with_graph
from torch_custom.ops.jagged._offsets import COVERING, bounds_of
from torch_custom.ops.jagged.lengths import lengths_of

# As a batch of one.
_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor query_offsets, Tensor key_offsets, "
    "Tensor? philox_state, float scale, bool is_causal, float dropout"
)
_attention = define(f"_torch_custom::jagged_attention({_ARGUMENTS}) -> (Tensor, Tensor)")
_attention_backward = define(
    f"_torch_custom::jagged_attention_backward(Tensor grad, Tensor out, Tensor stats, {_ARGUMENTS}) "
    "-> (Tensor, Tensor, Tensor)"
)


def _run(launch: Callable[[Attention], None], out: Tensor, stats: Tensor, *arguments: Any) -> None:
    query, key, value, query_offsets, key_offsets, philox_state, *settings = arguments
    problem = dense.problem_of(out, stats, query, key, value, None, *settings, philox_state)
    device = problem.query.device
    with device.lock, CheckedOp(device, "attention over jagged tensors") as check:
        query_bounds = bounds_of(check, COVERING, query_offsets, query.shape[2])
        key_bounds = bounds_of(check, COVERING, key_offsets, key.shape[2])
        launch(problem._replace(sequences=Sequences(query_bounds, key_bounds, check.flag)))


@kernel(_attention.name())
def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    results = dense.results_for(*arguments)
    _run(attention.forward, *results, *arguments)
    return results


@kernel(_attention_backward.name())
def _backward(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    gradients = dense.gradients_for(grad, *arguments)
    views = [view_of(tensor) for tensor in (dense.with_contiguous_rows(grad), *gradients)]
    _run(lambda problem: attention.backward(problem, *views), *arguments)
    return gradients


def _one_by_one(
    query_offsets: Tensor, key_offsets: Tensor, options: dict[str, Any], *operands: Tensor
) -> Tensor:
    """It reads the lengths, and serves what the kernels do not."""
    parts = (
        operand.split(lengths_of(offsets, operand.shape[2]), 2)
        for operand, offsets in zip(
            operands, (query_offsets, key_offsets, key_offsets), strict=True
        )
    )
    attend = partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=True, **options)
    return torch.cat([attend(*sequence) for sequence in zip(*parts, strict=True)], 2)


def _differentiate(
    grads: Tensors, saved: Tensors, _: Any, scale: float, is_causal: bool, dropout: float
) -> Tensors:
    if not ambient.read("grad_mode"):
        return [*_attention_backward(grads[0], *saved, scale, is_causal, dropout), None, None, None]
    if dropout:
        raise RuntimeError("Fused attention with dropout has no second derivative.")
    again = partial(_one_by_one, saved[5], saved[6], {"scale": scale, "is_causal": is_causal})
    return [*gradients_with_graph(again, saved[2:5], grads[0]), None, None, None]


def attend(
    operands: list[Tensor],
    query_offsets: Tensor,
    key_offsets: Tensor,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    """`operands` are the queries, the keys and the values."""
    query, key, value = (operand[None] for operand in operands)
    require_dtype("scaled_dot_product_attention", query.dtype, FLOATS)
    heads, key_heads = query.shape[1], key.shape[1]
    shares_heads = key_heads == heads or (
        (enable_gqa or key_heads == 1) and key_heads > 0 and heads % key_heads == 0
    )
    if not (shares_heads and key.shape[:3] == value.shape[:3] and query.shape[3] == key.shape[3]):
        shapes = ", ".join(str(list(operand.shape)) for operand in operands)
        raise RuntimeError(
            f"Queries, keys and values whose values have shapes {shapes} do not fit."
        )
    if query_offsets.shape != key_offsets.shape:
        raise RuntimeError("Queries and keys must have the same number of sequences.")
    if not 0 <= dropout <= 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {dropout}")
    is_empty = 0 in (query.numel(), key.numel(), value.numel())
    if is_empty or max(query.shape[3], value.shape[3]) > attention.WIDEST_HEAD:
        options = {"scale": scale, "is_causal": is_causal, "dropout_p": dropout}
        return _one_by_one(query_offsets, key_offsets, options, query, key, value).squeeze(0)
    philox_state = dense.new_philox_state(query) if dropout else None
    settings = philox_state, dense.scale_for(query, scale), is_causal, dropout
    return _attention(query, key, value, query_offsets, key_offsets, *settings)[0].squeeze(0)


implement(_attention.name(), "Meta", dense.results_for)
implement(_attention_backward.name(), "Meta", dense.gradients_for)
differentiate(
    _attention.name(),
    _differentiate,
    [0, 1, "query", "key", "value", "query_offsets", "key_offsets", "philox_state"],
)
