"""Launches compress.cl."""

from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.walk import in_row_major_order
from custom_backend.runtime.buffer import Buffer
from custom_backend.view import View


def line_starts(starts: View, lines: View, status: Buffer) -> None:
    """`starts` is fresh. `lines` is contiguous, and has been checked to be sorted and in range."""
    device = starts.device
    walk = in_row_major_order(device, (lines.numel + 1,), (1,))
    macros = {"T": starts.dtype, "INDEX": lines.dtype}
    device.launch(
        kernel(device, "sparse/compress.cl", "line_starts", **macros, **walk.macros),
        walk.items,
        walk.at(0),
        starts.buffer,
        *longs(starts.numel - 1),
        lines.buffer,
        *longs(lines.offset, lines.numel),
        status,
    )
