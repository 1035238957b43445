"""Launches multinomial.cl."""

from custom_backend.dtypes import INT64, UINT8
from custom_backend.kernels.copy.copy import contiguous_copy
from custom_backend.kernels.core.bounds import BoundsCheck, CheckedOp, ErrorSpec
from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.lines import parts_of_rows
from custom_backend.kernels.core.walk import ceil_div, work_items
from custom_backend.kernels.random.philox import PhiloxState
from custom_backend.runtime.buffer import Argument
from custom_backend.view import View, scratch

MAX_CATEGORIES = 2**24  # so that a row's fixed-point sum fits in a long
_COLUMN_HEIGHT = 16
_STAGES = 3
_PICK_COST = 64  # in elements read, for sharing out the work
_BAD_WEIGHT = ErrorSpec(
    RuntimeError, "probability tensor contains either `inf`, `nan` or element < 0"
)
_NO_WEIGHT = ErrorSpec(RuntimeError, "invalid multinomial distribution (sum of probabilities <= 0)")


class Distributions:
    """The rows of a matrix of weights, which is not empty. Making this checks them."""

    def __init__(self, check: CheckedOp, weights: View) -> None:
        device, (rows, width) = weights.device, weights.sizes
        if weights.strides[1] != 1:
            weights = contiguous_copy(weights)
        columns = min(ceil_div(width, _COLUMN_HEIGHT * 16) * 16, width)
        largests = scratch(device, [rows], weights.dtype.widened)
        totals = scratch(device, [rows, columns], INT64)
        faults = scratch(device, [rows, 2], UINT8)
        for column, error_spec in enumerate((_BAD_WEIGHT, _NO_WEIGHT)):
            check.require(BoundsCheck(faults.shaped([rows], [2], column), 0, 1, error_spec))
        self._weights, self._scratch = weights, (largests, totals)
        self._arguments: list[Argument] = [
            weights.buffer,
            *longs(weights.offset, rows, weights.strides[0], width, columns),
            largests.buffer,
            totals.buffer,
        ]
        self._tally(*self._arguments, faults.buffer, check.flag)

    def _tally(self, *arguments: Argument) -> None:
        device, dtype, (rows, width) = (
            self._weights.device,
            self._weights.dtype,
            self._weights.sizes,
        )
        schedule, parts = device.schedule, parts_of_rows(device.schedule, rows, width)
        items = work_items(schedule, rows * (width if schedule.is_cpu else parts * schedule.group))
        if parts == 1:
            return device.launch(
                kernel(device, "random/multinomial.cl", "tally", T=dtype), items, *arguments
            )
        program = kernel(device, "random/multinomial.cl", "tally", T=dtype, SPLIT=True)
        tops, sums = (scratch(device, [rows, parts], element) for element in (dtype.widened, INT64))
        for stage in range(_STAGES):
            device.launch(
                program, items, *arguments, *longs(stage, parts), tops.buffer, sums.buffer
            )

    def pick(self, stream: PhiloxState, out: View) -> None:
        """Fill a contiguous int64 matrix with independent draws. An invalid row gives zeros."""
        device = out.device
        work = out.numel * (_PICK_COST if device.schedule.is_cpu else 1)
        device.launch(
            kernel(device, "random/multinomial.cl", "pick", T=self._weights.dtype),
            work_items(device.schedule, work),
            *self._arguments,
            stream.argument(),
            *longs(out.sizes[-1]),
            out.buffer,
            *longs(out.offset),
        )
