"""Launches sequences.cl. Results are fresh, contiguous and not empty."""

from collections.abc import Sequence
from typing import NamedTuple

from custom_backend.kernels.copy.copy import contiguous_copy
from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.lines import items_for
from custom_backend.kernels.core.numbers import COMBINE_EXPRESSIONS
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import ceil_div
from custom_backend.runtime.buffer import Argument, Buffer
from custom_backend.view import View

_FILE = "jagged/sequences.cl"
_SEQUENCES = block(_FILE, "Sequences")
_CPU_LANES = 128
_EXP_COST = 8  # in elements read


class Sequences(NamedTuple):
    values: View  # rows x width
    bounds: View
    status: Buffer


def sum_rows(given: Sequences, out: View, averages: bool) -> None:
    _launch("sum_rows", given, [out.buffer], AVERAGES=averages)


def reduce_rows(
    given: Sequences, out: View, positions: View | None, reduction: str, if_empty: View
) -> None:
    buffers = [view.buffer for view in (out, positions or out, if_empty)]
    combine = COMBINE_EXPRESSIONS[reduction]
    _launch("reduce_rows", given, buffers, COMBINE=combine, HAS_POSITIONS=positions is not None)


def softmax(given: Sequences, out: View) -> None:
    _launch("softmax_rows", given, [out.buffer], _EXP_COST)


def softmax_backward(grad: Sequences, out: View, weights: View) -> None:
    """`weights`, the forward pass's result, is contiguous."""
    _launch("softmax_rows_backward", grad, [out.buffer, weights.buffer, *longs(weights.offset)], 2)


def _launch(
    name: str, given: Sequences, more: Sequence[Argument], cost: int = 1, **macros: int | str
) -> None:
    values, bounds, status = given
    device, (rows, width), count = bounds.device, values.sizes, bounds.numel - 1
    if rows and width > 1 and values.strides[1] != 1:
        values = contiguous_copy(values)
    lanes = _CPU_LANES if device.schedule.is_cpu and width > 1 else 1
    tasks = count * ceil_div(width, lanes)
    layout = _SEQUENCES.pack(
        count=count, rows=rows, width=width, offset=values.offset, row_stride=values.strides[0]
    )
    device.launch(
        kernel(device, _FILE, name, T=values.dtype, LANES=lanes, **macros),
        items_for(device.schedule, tasks, cost * values.numel // tasks),
        layout,
        bounds.buffer,
        status,
        values.buffer,
        *more,
    )
