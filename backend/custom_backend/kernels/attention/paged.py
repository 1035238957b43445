"""Launches paged.cl. See Note [Paged attention] in attention_keys.cl."""

from typing import NamedTuple

from custom_backend.kernels.core.bounds import BoundsCheck, CheckedOp, ErrorSpec, flag_of
from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import work_items
from custom_backend.runtime.variables import Packed
from custom_backend.view import View

_FILE = "attention/paged.cl"
_LAYOUT, _APPEND = block(_FILE, "Layout"), block(_FILE, "AppendParams")
BAD_LENGTH = ErrorSpec(
    IndexError,
    "The length {value} is not between 0 and the {largest} keys that the block table has room for",
    "length",
)
BAD_PAGE = ErrorSpec(IndexError, "The block table names page {value}, and there are {size} pages")
_GPU_ITEMS_PER_ROW = 32


class Rotary(NamedTuple):
    """Views of [sequence, head, column]. `cos` and `sin` have one head, and `rotated` is contiguous."""

    rotated: View
    query: View
    cos: View
    sin: View


def _layout(view: View) -> Packed:
    first, second, third, *_ = (*view.strides, 0, 0)
    return _LAYOUT.pack(offset=view.offset, first=first, second=second, third=third)


def check_pages(
    lengths: View, table: View, given_lengths: View, given_table: View, pages: int, page_rows: int
) -> None:
    """Fills the first two, which are fresh, contiguous and not empty, for later kernels to trust."""
    device, (sequences, per_sequence) = table.device, table.sizes
    with device.lock, CheckedOp(device, "paged_attention") as check:
        check.require(BoundsCheck(lengths, 0, per_sequence * page_rows + 1, BAD_LENGTH))
        check.require(BoundsCheck(table, 0, pages, BAD_PAGE))
        device.launch(
            kernel(
                device, _FILE, "check_pages", LENGTH=given_lengths.dtype, INDEX=given_table.dtype
            ),
            work_items(device.schedule, table.numel),
            *(view.buffer for view in (lengths, table, given_lengths, given_table)),
            _layout(given_lengths),
            _layout(given_table),
            *longs(sequences, per_sequence, page_rows, pages),
            check.flag,
        )


def append(
    key_pages: View, value_pages: View, key: View, value: View, lengths: View, table: View,
    rotary: Rotary | None,
) -> None:  # fmt: skip
    """Pages are [page, head, row, column], and what is new is [sequence, head, column]. Rows are contiguous."""
    device, (sequences, key_heads, width) = key.device, key.sizes
    rotated, query, cos, sin = rotary or (key_pages, key, key, key)
    heads = query.sizes[1] if rotary else 0
    per_row = 1 if device.schedule.is_cpu else _GPU_ITEMS_PER_ROW
    params = _APPEND.pack(
        key_pages=_layout(key_pages), value_pages=_layout(value_pages), key=_layout(key),
        value=_layout(value), query=_layout(query), cos=_layout(cos), sin=_layout(sin),
        sequences=sequences, key_heads=key_heads, heads=heads, width=width, value_width=value.sizes[2],
        per_sequence=table.sizes[1], page_rows=key_pages.sizes[2],
    )  # fmt: skip
    views = (key_pages, value_pages, rotated, key, value, query, cos, sin, lengths, table)
    device.launch(
        kernel(device, _FILE, "append", T=key.dtype, ROTARY=bool(rotary), ITEMS_PER_ROW=per_row),
        work_items(device.schedule, sequences * (key_heads + heads) * per_row),
        params,
        *(view.buffer for view in views),
        flag_of(device),
    )
