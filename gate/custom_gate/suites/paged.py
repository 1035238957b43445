"""Paged attention, against SDPA over the keys that the block table names."""

import sys
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from custom_gate.suite import Case, Unit

# Lengths, a page's rows, the heads of queries and of keys, their width, and the window.
_SHAPES = (
    ([1, 5, 16, 17], 16, 4, 4, 32, None),
    ([700, 3, 257], 256, 9, 3, 64, None),
    ([300, 40], 7, 8, 1, 80, 50),
)


def units() -> Iterator[Unit]:
    if "torch_custom" in sys.modules:  # no other device has this op
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            yield Unit(
                "paged_attention",
                dtype,
                "attention",
                partial(_cases, dtype),
                in_ci=dtype == torch.float32,
            )


def _attend(
    window: int | None, query: Tensor, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor
) -> Tensor:
    """The CPU's kernel is that SDPA. It takes float32 for narrow floats, as the device accumulates."""
    dtype = torch.promote_types(query.dtype, torch.float32) if query.is_cpu else query.dtype
    operands = (part.to(dtype) for part in (query, keys, values))
    out: Tensor = torch.ops.torch_custom.paged_attention(*operands, table, lengths, None, window)
    return out.to(query.dtype)


def _cases(dtype: torch.dtype) -> Iterator[Case]:
    for lengths, rows, heads, key_heads, width, window in _SHAPES:
        pages = len(lengths) * -(-max(lengths) // rows)
        table = torch.randperm(pages).view(len(lengths), -1)
        query = torch.randn(len(lengths), heads, width).to(dtype)
        keys, values = (torch.randn(pages, key_heads, rows, width).to(dtype) for _ in range(2))
        yield Case(partial(_attend, window), (query, keys, values, table, torch.tensor(lengths)))
