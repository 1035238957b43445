"""Launches searchsorted.cl."""

from custom_backend.dtypes import INT32, INT64
from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.lines import items_for
from custom_backend.kernels.core.walk import ceil_div, in_memory_order
from custom_backend.view import View

# The sides treat NaN as the CPU's searchsorted does. `member` passes over NaNs at the end.
_GOES_RIGHT = {"left": "!(probe >= value)", "right": "!(probe > value)", "member": "probe < value"}
_CPU_TASK_SIZE = 256


def search(out: View, values: View, sequence: View, side: str) -> None:
    """Each value's place in a sorted line, or for the side `member` whether it is there.

    `sequence` is one line, or has one for each line of the values. Neither overlaps `out`.
    """
    if 0 in out.sizes:
        return
    device, length = out.device, sequence.sizes[-1]
    strides = (*sequence.strides[:-1], 0) if len(sequence.sizes) > 1 else (0,) * len(out.sizes)
    walk = in_memory_order(out, values, sequence.shaped(out.sizes, strides))
    task_size = _CPU_TASK_SIZE if device.schedule.is_cpu else 1
    program = kernel(
        device,
        "sorting/searchsorted.cl",
        "search",
        T=values.dtype,
        OUT=out.dtype,
        PLACE=INT32 if length < 2**31 else INT64,
        GOES_RIGHT=_GOES_RIGHT[side],
        TASK_SIZE=task_size,
        **walk.macros,
    )
    device.launch(
        program,
        items_for(
            device.schedule, ceil_div(walk.count, task_size), task_size * 4 * length.bit_length()
        ),
        walk.at(out.offset, values.offset, sequence.offset),
        out.buffer,
        values.buffer,
        sequence.buffer,
        *longs(length, sequence.strides[-1]),
    )
