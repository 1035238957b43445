"""Launches multinomial.cl."""

from custom_backend.dtypes import INT64, UINT8
from custom_backend.kernels.copy.copy import contiguous_copy
from custom_backend.kernels.core.bounds import BoundsCheck, CheckedOp, ErrorSpec
from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.lines import splits_per_row
from custom_backend.kernels.core.walk import ceil_div, work_items
from custom_backend.kernels.random.philox import PhiloxState
from custom_backend.runtime.buffer import Argument
from custom_backend.view import View, scratch

MAX_CATEGORIES = 2**24  # so that a row's fixed-point sum fits in a long
_COLUMN_HEIGHT = 16
_STAGES = 3
_SAMPLE_COST = 64  # in elements read, for sharing out the work
_BAD_WEIGHT = ErrorSpec(
    RuntimeError, "probability tensor contains either `inf`, `nan` or element < 0", ""
)
_NO_WEIGHT = ErrorSpec(
    RuntimeError, "invalid multinomial distribution (sum of probabilities <= 0)", ""
)


class Distributions:
    """The rows of a matrix of weights, which is not empty. Making this checks them."""

    def __init__(self, check: CheckedOp, weights: View) -> None:
        device, (rows, width) = weights.device, weights.sizes
        if weights.strides[1] != 1:
            weights = contiguous_copy(weights)
        columns = min(ceil_div(width, _COLUMN_HEIGHT * 16) * 16, width)
        row_maxima = scratch(device, [rows], weights.dtype.widened)
        prefix_sums = scratch(device, [rows, columns], INT64)
        faults = scratch(device, [rows, 2], UINT8)
        for column, error_spec in enumerate((_BAD_WEIGHT, _NO_WEIGHT)):
            check.require(BoundsCheck(faults.shaped([rows], [2], column), 0, 1, error_spec))
        self._weights, self._scratch = weights, (row_maxima, prefix_sums)
        self._arguments: list[Argument] = [
            weights.buffer,
            *longs(weights.offset, rows, weights.strides[0], width, columns),
            row_maxima.buffer,
            prefix_sums.buffer,
        ]
        self._sum_weights(*self._arguments, faults.buffer, check.flag)

    def _sum_weights(self, *arguments: Argument) -> None:
        device, dtype, (rows, width) = (
            self._weights.device,
            self._weights.dtype,
            self._weights.sizes,
        )
        schedule, splits = device.schedule, splits_per_row(device.schedule, rows, width)
        items = work_items(schedule, rows * (width if schedule.is_cpu else splits * schedule.group))
        if splits == 1:
            return device.launch(
                kernel(device, "random/multinomial.cl", "cumulative_weights", T=dtype),
                items,
                *arguments,
            )
        program = kernel(device, "random/multinomial.cl", "cumulative_weights", T=dtype, SPLIT=True)
        maxima, sums = (
            scratch(device, [rows, splits], element) for element in (dtype.widened, INT64)
        )
        for stage in range(_STAGES):
            device.launch(
                program, items, *arguments, *longs(stage, splits), maxima.buffer, sums.buffer
            )

    def sample(self, rng_state: PhiloxState, out: View) -> None:
        """Fill a contiguous int64 matrix with independent draws. An invalid row gives zeros."""
        device = out.device
        work = out.numel * (_SAMPLE_COST if device.schedule.is_cpu else 1)
        device.launch(
            kernel(device, "random/multinomial.cl", "sample", T=self._weights.dtype),
            work_items(device.schedule, work),
            *self._arguments,
            rng_state.argument(),
            *longs(out.sizes[-1]),
            out.buffer,
            *longs(out.offset),
        )
