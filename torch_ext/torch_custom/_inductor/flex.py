"""flex_attention while it is traced: our attention kernel forward, and plain ops backward."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.fx.experimental.symbolic_shapes import statically_known_true

from custom_backend.kernels.attention.attention import WIDEST_HEAD
from torch_custom._inductor.score_mods import source_of
from torch_custom.ops.core.dtypes import FLOATS
from torch_custom.ops.fusion.flex_attention import modified_attention

_NO_BLOCKS = 1 << 30  # the block size of a call without a mask
_PARTIAL, _FULL = 1, 2


class _Scoring(NamedTuple):
    function: Callable[..., Tensor]  # of a score, its four coordinates and the captured tensors
    scale: float
    source: str = ""


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: tuple[Any, ...],
    scale: float,
    kernel_options: object,
    score_mod_other_buffers: tuple[Any, ...] = (),
    mask_mod_other_buffers: tuple[Any, ...] = (),
) -> tuple[Tensor, ...]:
    """As PyTorch's higher-order op. Its second and third results are logarithms to base 2."""
    query_block, key_block, mask_mod = block_mask[-3:]
    blocks = (
        [] if query_block == key_block == _NO_BLOCKS else [_table_of_blocks(query, key, block_mask)]
    )
    captured = [
        _as_tensor(value, query)
        for value in (*blocks, *score_mod_other_buffers, *mask_mod_other_buffers)
    ]
    sizes, split = (int(query_block), int(key_block)), len(blocks) + len(score_mod_other_buffers)

    def function(
        score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor, *tensors: Tensor
    ) -> Tensor:
        with TransformGetItemToIndex():
            is_seen = mask_mod(b, h, q, k, *tensors[split:])
            if blocks:
                kind = tensors[0][b, h, q // sizes[0], k // sizes[1]]
                is_seen = (kind >= _FULL) | ((kind == _PARTIAL) & is_seen)
            changed = score_mod(score, b, h, q, k, *tensors[len(blocks) : split])
        return torch.where(is_seen, changed.to(score.dtype), -math.inf)

    key, value = (tensor.expand(query.shape[0], -1, -1, -1) for tensor in (key, value))
    scoring = _Scoring(function, scale)
    try:
        _require_kernel(query, key, value)
        source = source_of(function, _wide(query), captured, query.device)
    except NotImplementedError as reason:
        warnings.warn(
            f"This flex_attention holds all of its scores in memory, because {reason}.",
            stacklevel=1,
        )
        return _in_plain_ops(scoring, query, key, value, *captured)
    source += "\n#define QUERY_BLOCK {}\n#define KEY_BLOCK {}".format(*sizes) * len(blocks)
    return _Fused.apply(scoring._replace(source=source), query, key, value, *captured)


def _as_tensor(value: Any, query: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(query.device)
    if isinstance(value, torch.SymFloat):  # a product keeps it an input of the graph
        return query.new_ones((), dtype=_wide(query)).mul(value)
    return query.new_full((), value, dtype=torch.int64)


def _wide(query: Tensor) -> torch.dtype:
    return torch.promote_types(query.dtype, torch.float32)


def _require_kernel(query: Tensor, key: Tensor, value: Tensor) -> None:
    if query.dtype not in FLOATS or max(query.shape[3], value.shape[3]) > WIDEST_HEAD:
        raise NotImplementedError(
            f"the kernel takes only floats, in heads up to {WIDEST_HEAD} wide"
        )
    if not all(statically_known_true(tensor.numel() > 0) for tensor in (query, key, value)):
        raise NotImplementedError("an operand may be empty")


def _table_of_blocks(query: Tensor, key: Tensor, block_mask: Sequence[Any]) -> Tensor:
    """[batch, head, block of queries, block of keys], with 0 for a block that is left out."""
    query_block, key_block = block_mask[-3:-1]
    rows, columns = (
        (query.shape[2] + query_block - 1) // query_block,
        (key.shape[2] + key_block - 1) // key_block,
    )
    table = None
    for kind, (counts, listed) in ((_PARTIAL, block_mask[2:4]), (_FULL, block_mask[4:6])):
        if counts is None:
            continue
        if table is None:
            table = listed.new_zeros(
                *counts.shape, torch.sym_max(columns, listed.shape[-1]), dtype=torch.int32
            )
        counts = torch.arange(listed.shape[-1], device=listed.device) < counts.unsqueeze(-1)
        table = table.scatter_add(-1, torch.where(counts, listed, 0).long(), counts.int() * kind)
    assert table is not None
    return table.narrow(-2, 0, rows).expand(*query.shape[:2], rows, -1)


def _in_plain_ops(
    scoring: _Scoring, query: Tensor, key: Tensor, value: Tensor, *captured: Tensor
) -> tuple[Tensor, ...]:
    wide, shared = _wide(query), query.shape[1] // key.shape[1]
    key, value = (tensor.to(wide).repeat_interleave(shared, 1) for tensor in (key, value))
    scores = query.to(wide) @ key.transpose(2, 3) * scoring.scale
    function = scoring.function
    for dim in reversed(range(4)):
        coordinates = [0 if d == dim else None for d in range(4)]
        function = torch.vmap(function, (0, *coordinates, *[None] * len(captured)))
    positions = [
        torch.arange(size, dtype=torch.int32, device=query.device) for size in scores.shape
    ]
    scores = function(scores, *positions, *captured)
    row_max = scores.detach().amax(3, keepdim=True)
    is_empty = row_max == -math.inf
    weights = (scores - row_max.masked_fill(is_empty, 0)).exp()
    row_sum = weights.sum(3, keepdim=True).masked_fill(is_empty, 1)
    out = (weights @ value / row_sum).to(query.dtype)
    return out, *(
        (natural_log / math.log(2)).squeeze(3) for natural_log in (row_max + row_sum.log(), row_max)
    )


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, scoring: _Scoring, *operands: Tensor) -> tuple[Tensor, ...]:
        out, softmax_stats = modified_attention(
            *operands[:3], scoring.scale, scoring.source, operands[3:]
        )
        row_max, inv_sum = softmax_stats.unbind(3)
        logarithms = [
            (natural_log / math.log(2)).masked_fill(inv_sum == 0, -math.inf)
            for natural_log in (row_max - inv_sum.log(), row_max)
        ]
        context.scoring = scoring
        context.save_for_backward(*operands)
        context.mark_non_differentiable(logarithms[1])
        return out, *logarithms

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        needs = context.needs_input_grad[1:]
        operands = [
            tensor.detach().requires_grad_(need)
            for tensor, need in zip(context.saved_tensors, needs, strict=True)
        ]
        with torch.enable_grad():
            results = _in_plain_ops(context.scoring, *operands)
        pairs = [pair for pair in zip(results, grads, strict=True) if pair[0].requires_grad]
        wanted = [operand for operand in operands if operand.requires_grad]
        found = iter(
            torch.autograd.grad(
                [result for result, _ in pairs],
                wanted,
                [grad for _, grad in pairs],
                allow_unused=True,
            )
        )
        return None, *(next(found) if need else None for need in needs)
