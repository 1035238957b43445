"""Launches first_error.cl, which does nothing unless the flag is raised."""

from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.walk import in_row_major_order
from custom_backend.runtime.buffer import Buffer
from custom_backend.view import View


def find(
    flag: Buffer, values: View, low: int, size: int, stage: int, site: int, is_last: bool
) -> None:
    device = values.device
    walk = in_row_major_order(device, values.sizes, values.strides)
    program = kernel(device, "core/first_error.cl", "find", INDEX=values.dtype, **walk.macros)
    check = longs(low, size, stage, site, is_last)
    device.launch(program, 1, walk.at(values.offset), values.buffer, *check, flag)
