"""Describes attention to a kernel: the host's half of attention_operands.cl."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import pyopencl as cl

from custom_backend.kernels.core.library import Macros, kernel
from custom_backend.kernels.core.numbers import real_argument
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import ceil_div
from custom_backend.kernels.random.philox import threshold
from custom_backend.runtime.buffer import Argument, Buffer
from custom_backend.runtime.sizes import minimum
from custom_backend.runtime.variables import Packed
from custom_backend.view import View

_PARAMS = block("attention/attention_operands.cl", "AttentionParams")
_ROWS = block("attention/attention_operands.cl", "Rows")
_PAGES = block("attention/attention_keys.cl", "Pages")

Build = Callable[[str, str, Macros], cl.Kernel]  # from a file, a kernel's name and its macros


class Sequences(NamedTuple):
    """For a batch of one, whose rows these checked bounds cut into sequences that attend apart."""

    query_bounds: View
    key_bounds: View
    status: Buffer


class Pages(NamedTuple):
    """For one query a sequence, with a page of keys and values in place of each batch. See paged.py."""

    lengths: View
    block_table: View
    window: int
    status: Buffer


class Attention(NamedTuple):
    """Views are [batch, head, row, column] and not empty. All but the mask have contiguous rows.

    Keys and values may have fewer heads than the queries, which then share them in turn.
    """

    query: View
    key: View
    value: View
    mask: View | None
    out: View
    stats: View  # contiguous [batch, head, query, 2], in the widened dtype
    scale: float
    is_causal: bool
    dropout: float
    philox_state: View | None  # dropout's Philox state, which the backward pass reads again
    sequences: Sequences | None = None
    pages: Pages | None = None

    @property
    def most_keys(self) -> int:
        """That a query sees."""
        rows, pages = self.key.sizes[2], self.pages
        return minimum(rows * pages.block_table.sizes[1], pages.window) if pages else rows

    def blocks(self, operand: View, block_rows: int) -> int:
        """Of the operand's rows, over all its heads. See Note [Attention over sequences]."""
        batch, heads, rows, _ = operand.sizes
        if self.sequences:
            return heads * (rows // block_rows + self.sequences.query_bounds.numel - 1)
        return batch * heads * ceil_div(rows, block_rows)

    @property
    def width_class(self) -> int:
        """A power of two that holds a row of any operand."""
        return max(1 << (max(self.query.sizes[3], self.value.sizes[3]) - 1).bit_length(), 64)

    @property
    def macros(self) -> Macros:
        return {
            "T": self.query.dtype,
            "MASK": (self.mask or self.query).dtype,
            "HAS_MASK": self.mask is not None,
            "HAS_DROPOUT": self.dropout > 0,
            **({"JAGGED": True} if self.sequences else {}),
            **({"PAGED": True} if self.pages else {}),
        }

    def build(self, file: str, name: str, macros: Macros) -> cl.Kernel:
        return kernel(self.query.device, file, name, **macros)

    def params(self, grads: Sequence[View] = ()) -> Packed:
        """`grads` are those of the result, the queries, the keys and the values."""
        query, value, mask = self.query, self.value, self.mask or self.query
        (batch, heads, queries, width), (_, key_heads, keys, value_width) = query.sizes, value.sizes
        grad, grad_query, grad_key, grad_value = map(_rows, grads) if grads else [_rows(query)] * 4
        return _PARAMS.pack(
            query=_rows(query), key=_rows(self.key), value=_rows(value), out=_rows(self.out),
            mask=_rows(mask), mask_column=mask.strides[3],
            grad=grad, grad_query=grad_query, grad_key=grad_key, grad_value=grad_value,
            batch=self.sequences.query_bounds.numel - 1 if self.sequences else batch,
            first_query=0, first_key=0, all_keys=keys,
            heads=heads, heads_per_key=heads // key_heads, queries=queries, keys=keys,
            width=width, value_width=value_width,
            is_causal=self.is_causal, drop_below=threshold(self.dropout),
        )  # fmt: skip

    def arguments(self, grads: Sequence[View] = ()) -> list[Argument]:
        """The ATTENTION_PARAMETERS."""
        query, key, value, mask, out, stats, scale, _, dropout, philox_state, sequences, _ = self
        return [
            self.params(grads),
            real_argument(scale, query.dtype),
            real_argument(1 / (1 - dropout) if dropout < 1 else 0, query.dtype),
            *(view.buffer for view in (query, key, value, mask or query, out, stats)),
            philox_state.buffer if philox_state else query.device.placeholder,
            *([sequences[0].buffer, sequences[1].buffer, sequences.status] if sequences else []),
        ]

    def page_arguments(self) -> list[Argument]:
        """The PAGE_PARAMETERS."""
        if not self.pages:
            return []
        lengths, table, window, status = self.pages
        sizes = _PAGES.pack(rows=self.key.sizes[2], per_sequence=table.sizes[1], window=window)
        return [sizes, lengths.buffer, table.buffer, status]


def _rows(view: View) -> Packed:
    batch, head, row, _ = view.strides
    return _ROWS.pack(offset=view.offset, batch=batch, head=head, row=row)
