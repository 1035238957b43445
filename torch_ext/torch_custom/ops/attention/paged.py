"""Attention of one query a sequence, over keys and values that lie in pages. See docs/generation.md.

The private ops trust a table and lengths from `check_pages`, so that a model's layers share one check.
"""

from typing import Any

import torch
from torch import Tensor

from custom_backend.kernels.attention import attention, paged
from custom_backend.kernels.attention.operands import Pages
from custom_backend.kernels.core.bounds import flag_of
from torch_custom._compat import private
from torch_custom._device.memory import view_of
from torch_custom._dispatch import ambient
from torch_custom._dispatch.placement import same_device
from torch_custom._dispatch.registration import define, implement, kernel
from torch_custom.ops.attention import attention as dense
from torch_custom.ops.core.dtypes import FLOATS

_MOST_KEYS = (1 << 31) - 1
_PAGES = "Tensor key_pages, Tensor value_pages, Tensor block_table, Tensor lengths"

paged_attention = define(
    f"torch_custom::paged_attention(Tensor query, {_PAGES}, float? scale=None, int? window=None) -> Tensor"
)
check_pages = define(
    "_torch_custom::check_pages(Tensor block_table, Tensor lengths, Tensor pages) -> (Tensor, Tensor)"
)
attend_to_pages = define(
    f"_torch_custom::attend_to_pages(Tensor query, {_PAGES}, Tensor? mask, float? scale, int? window) -> Tensor"
)
append_to_pages = define(
    "_torch_custom::append_to_pages(Tensor key, Tensor value, Tensor(a!) key_pages, Tensor(b!) value_pages, "
    "Tensor block_table, Tensor lengths, Tensor[] rotary) -> Tensor"
)


def check_operands(
    query: Tensor, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor
) -> None:
    same_device(query, keys, values, table, lengths)
    if not query.dtype == keys.dtype == values.dtype or query.dtype not in FLOATS:
        raise TypeError(
            "paged_attention needs floats of one dtype, "
            f"not {query.dtype}, {keys.dtype} and {values.dtype}."
        )
    if {table.dtype, lengths.dtype} - {torch.int32, torch.int64}:
        raise TypeError(
            f"block_table and lengths must be int32 or int64, not {table.dtype} and {lengths.dtype}."
        )
    shapes = [list(tensor.shape) for tensor in (query, keys, values, table, lengths)]
    if not (
        [len(shape) for shape in shapes] == [3, 4, 4, 2, 1]
        and keys.shape[:3] == values.shape[:3]
        and query.shape[0] == table.shape[0] == lengths.shape[0]
        and query.shape[2] == keys.shape[3]
        and all(size for shape in shapes[1:3] for size in shape)
        and query.shape[1] % keys.shape[1] == 0
        and table.shape[1]
    ):
        raise RuntimeError(
            "paged_attention takes query [sequences, heads, width], key_pages and value_pages "
            "[pages, a divisor of heads, rows, width], block_table [sequences, entries] and lengths "
            f"[sequences], with at least one page, row and entry. It got {shapes}."
        )
    if max(keys.shape[3], values.shape[3]) > attention.WIDEST_HEAD:
        raise RuntimeError(f"paged_attention takes heads up to {attention.WIDEST_HEAD} wide.")
    if table.shape[1] * keys.shape[2] > _MOST_KEYS:
        raise RuntimeError(f"The block table may have room for up to {_MOST_KEYS} keys a sequence.")


def _new_result(
    query: Tensor, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor,
    scale: float | None = None, window: int | None = None,
) -> Tensor:  # fmt: skip
    check_operands(query, keys, values, table, lengths)
    if window is not None and window < 1:
        raise ValueError(f"window must be at least 1, not {window}.")
    return query.new_empty(*query.shape[:2], values.shape[3])


@kernel(paged_attention.name())
def _paged_attention(
    query: Tensor, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor,
    scale: float | None = None, window: int | None = None,
) -> Tensor:  # fmt: skip
    out = _new_result(query, keys, values, table, lengths, scale, window)
    if not out.numel():
        return out
    return _attend(query, keys, values, *_check(table, lengths, keys), None, scale, window)


@kernel(check_pages.name())
def _check(table: Tensor, lengths: Tensor, pages: Tensor) -> tuple[Tensor, Tensor]:
    own_table, own_lengths = (x.new_empty(x.shape, dtype=torch.int64) for x in (table, lengths))
    paged.check_pages(
        view_of(own_lengths), view_of(own_table), view_of(lengths), view_of(table),
        pages.shape[0], pages.shape[2],
    )  # fmt: skip
    return own_table, own_lengths


@kernel(attend_to_pages.name())
def _attend(
    query: Tensor, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor,
    mask: Tensor | None, scale: float | None, window: int | None,
) -> Tensor:  # fmt: skip
    """`mask` is [sequences, the keys that the table has room for]."""
    check_operands(query, keys, values, table, lengths)
    scale = dense.scale_for(query, scale)
    out, stats = dense.results_for(query[:, :, None], keys, values)
    problem = dense.problem_of(
        out, stats, query[:, :, None], keys, values, None, scale, False, 0, None
    )
    if mask is not None:
        seen = view_of(mask[:, None, None]).expanded((*problem.query.sizes[:3], mask.shape[1]))
        problem = problem._replace(mask=seen)
    window = min(window or _MOST_KEYS, _MOST_KEYS)
    pages = Pages(view_of(lengths), view_of(table), window, flag_of(problem.query.device))
    attention.forward(problem._replace(pages=pages))
    return out.view(*query.shape[:2], values.shape[3])


@kernel(append_to_pages.name())
def _append(
    key: Tensor, value: Tensor, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor,
    rotary: list[Tensor],
) -> Tensor:  # fmt: skip
    """Stores each sequence's last key and value. Given the queries, cos and sin, it rotates keys and queries."""
    check_operands(key, keys, values, table, lengths)
    wanted = (*key.shape[:2], values.shape[3]), keys.dtype, keys.shape[1], 1, 1
    if (value.shape, value.dtype, key.shape[1], keys.stride(3), values.stride(3)) != wanted:
        raise RuntimeError("The new keys and values do not fit their pages.")
    rotated = key.new_empty(rotary[0].shape if rotary else 0)
    rows = [
        view_of(new if new.stride(2) == 1 else new.contiguous()) for new in (key, value, *rotary)
    ]
    rotation = paged.Rotary(view_of(rotated), *rows[2:]) if rotary else None
    paged.append(
        view_of(keys), view_of(values), rows[0], rows[1], view_of(lengths), view_of(table), rotation
    )
    return rotated


def _on_cpu(
    query: Tensor, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor,
    scale: float | None = None, window: int | None = None,
) -> Tensor:  # fmt: skip
    out, (pages, _, rows, _) = (
        _new_result(query, keys, values, table, lengths, scale, window),
        keys.shape,
    )
    room = table.shape[1] * rows
    for length in lengths[(lengths < 0) | (lengths > room)][:1].tolist():
        raise IndexError(paged.BAD_LENGTH.text.format(value=length, largest=room))
    for b, length in enumerate(lengths.tolist()):
        used = table[b, : -(-length // rows)].long()
        for page in used[(used < 0) | (used >= pages)][:1].tolist():
            raise IndexError(paged.BAD_PAGE.text.format(value=page, size=pages))
        seen = slice(max(length - (window or length), 0), length)
        key, value = (part[used].transpose(0, 1).flatten(1, 2)[:, seen] for part in (keys, values))
        out[b] = torch.nn.functional.scaled_dot_product_attention(
            query[b, :, None], key, value, scale=scale, enable_gqa=True
        )[:, 0]
    return out


def _without_gradient(*arguments: Any) -> Tensor:
    if ambient.read("grad_mode") and any(tensor.requires_grad for tensor in arguments[:3]):
        raise RuntimeError("paged_attention has no gradient. Call it under torch.no_grad().")
    out: Tensor = private.call_below_autograd(paged_attention, *arguments)
    return out


implement(paged_attention.name(), "Autograd", _without_gradient)
implement(paged_attention.name(), "CPU", _on_cpu)
implement(paged_attention.name(), "Meta", _new_result)
