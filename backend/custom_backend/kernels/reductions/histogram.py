"""Launches histogram.cl."""

from custom_backend.dtypes import INT64, UINT32, DType
from custom_backend.kernels.copy.copy import fill_zero
from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.numbers import real_argument
from custom_backend.kernels.core.walk import GRAIN, ceil_div, in_memory_order
from custom_backend.kernels.reductions.reduce import ReductionSpec, run_reduction
from custom_backend.runtime.variables import Packed
from custom_backend.view import View, scratch

_MAX_SPLIT_LENGTH = 2**31  # tallies have 32 bits
_GPU_SPLITS = 64  # eases the contention for a few bins


def count_integers(out: View, values: View) -> None:
    """How often each position of the 1-D `out` occurs among the values."""
    _count_bins(out, values, INT64, "a", longs(0, 0))


def count_in_even_bins(out: View, values: View, low: float, high: float) -> None:
    """A histogram whose last bin includes `high`, which is above `low`."""
    dtype = values.dtype
    if dtype.is_integer:
        dtype, limits = INT64, longs(int(low), int(high))
    else:
        limits = [real_argument(limit, dtype) for limit in (low, high)]
    _count_bins(out, values, dtype, "even_bin(a, low, high, bins)", limits)


def _count_bins(out: View, values: View, compute: DType, bin_of: str, limits: list[Packed]) -> None:
    device, count, bins = out.device, values.numel, out.numel
    if not (count and bins):
        fill_zero(out)
        return
    schedule, walk = device.schedule, in_memory_order(values)
    splits = min(
        schedule.units if schedule.is_cpu else _GPU_SPLITS, ceil_div(count, max(bins, GRAIN))
    )
    splits = max(splits, ceil_div(count, _MAX_SPLIT_LENGTH))
    counts = scratch(device, (splits, bins), UINT32)
    fill_zero(counts)
    device.launch(
        kernel(
            device,
            "reductions/histogram.cl",
            "count_bins",
            T=compute,
            INPUT=values.dtype,
            BIN=bin_of,
            **walk.macros,
        ),
        splits if schedule.is_cpu else walk.items,
        walk.at(values.offset),
        values.buffer,
        counts.buffer,
        *longs(bins, ceil_div(count, splits)),
        *limits,
    )
    run_reduction(ReductionSpec("sum", INT64, (INT64,)), out, [counts], (0,))
