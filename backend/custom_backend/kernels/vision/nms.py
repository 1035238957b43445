"""Launches nms.cl."""

import numpy as np

from custom_backend.dtypes import INT64
from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.numbers import real_argument
from custom_backend.kernels.matmul.partition import serial_chunks
from custom_backend.view import View, scratch

_PAIR_COST = 16  # in multiplications


def suppress(survivors: View, boxes: View, order: View, threshold: float) -> View:
    """Fills the start of `survivors`, and returns their count. Arrays are contiguous, and all but the boxes fresh."""
    device, count = boxes.device, order.numel
    if not boxes.dtype.needs_float64:  # the CPU compares in float64, so this rounds down
        nearest = np.float32(threshold)
        below = np.nextafter(nearest, np.float32(-np.inf))
        threshold = float(below if float(nearest) > threshold else nearest)
    kept, total = scratch(device, [5, count], boxes.dtype), scratch(device, [1], INT64)
    for first, end in serial_chunks(device.schedule, count, _PAIR_COST * count):
        device.launch(
            kernel(device, "vision/nms.cl", "suppress", T=boxes.dtype),
            1,
            boxes.buffer,
            *longs(boxes.offset),
            order.buffer,
            *longs(count, first, end),
            real_argument(threshold, boxes.dtype),
            *(view.buffer for view in (kept, survivors, total)),
        )
    return total
