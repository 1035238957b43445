"""Launches segment_ids.cl: the bag of each id, the row of each CSR entry, the source of each repeat."""

from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.walk import in_memory_order
from custom_backend.view import View


def segment_ids(ids: View, ends: View) -> None:
    """`ids` is fresh and contiguous, and `ends` is 1-D. A position in no segment gets their number."""
    if not ids.numel:
        return
    device, walk = ids.device, in_memory_order(ids)
    macros = {"T": ids.dtype, "END": ends.dtype}
    device.launch(
        kernel(device, "indexing/segment_ids.cl", "segment_ids", **macros, **walk.macros),
        walk.items,
        walk.at(0),
        ids.buffer,
        ends.buffer if ends.numel else device.placeholder,
        *longs(ends.offset, ends.strides[0], ends.numel),
    )
