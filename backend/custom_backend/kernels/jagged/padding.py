"""Launches padding.cl. Values are rows x width, and batches sequences x length x width. No result is empty."""

from custom_backend.dtypes import BITS, INT64
from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.walk import in_row_major_order
from custom_backend.kernels.indexing.segment_ids import segment_ids
from custom_backend.runtime.buffer import Buffer
from custom_backend.view import View, scratch

_FILE = "jagged/padding.cl"


def pad(padded: View, values: View, bounds: View, padding: View, status: Buffer) -> None:
    """`padded` is fresh. A sequence that is too long for it is cut."""
    device, (row_stride, column_stride) = padded.device, values.strides
    strides = padded.strides, (0, 0, column_stride), (1, 0, 0), (0, 1, 0)
    walk = in_row_major_order(device, padded.sizes, *strides)
    device.launch(
        kernel(device, _FILE, "pad", T=BITS[padded.dtype.size], **walk.macros),
        walk.items,
        walk.at(0, values.offset, 0, 0),
        padded.buffer,
        values.buffer,
        *longs(row_stride),
        bounds.buffer,
        padding.buffer,
        status,
    )


def unpad(values: View, padded: View, bounds: View, status: Buffer) -> None:
    """`values` is fresh. The bounds' check has shown that every sequence fits `padded`."""
    device, sequences = values.device, padded.sizes[0]
    ids = scratch(device, values.sizes[:1], INT64)
    segment_ids(ids, bounds.shaped([sequences], [1], 1))
    walk = in_row_major_order(device, values.sizes, values.strides, (0, padded.strides[2]), (1, 0))
    device.launch(
        kernel(device, _FILE, "unpad", T=BITS[values.dtype.size], **walk.macros),
        walk.items,
        walk.at(0, padded.offset, 0),
        values.buffer,
        padded.buffer,
        *longs(*padded.strides[:2]),
        bounds.buffer,
        ids.buffer,
        *longs(sequences),
        status,
    )
