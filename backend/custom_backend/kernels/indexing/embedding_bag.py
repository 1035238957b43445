"""Launches embedding_bag.cl. Every array but the weight is contiguous, and the results are fresh."""

from typing import NamedTuple

from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.walk import GRAIN, Walk, ceil_div, dims_of
from custom_backend.kernels.indexing.indices import Slots
from custom_backend.runtime.buffer import Buffer
from custom_backend.runtime.sizes import maximum
from custom_backend.view import View

MODES = ("SUM", "MEAN", "MAX", "AMAX", "AMIN")


class Bags(NamedTuple):
    ids: View
    bounds: View  # int64, one more than there are bags
    per_sample_weights: View | None  # a weight for each id
    padding: int  # an id that is left out, or -1
    ties_away: bool  # round bfloat16 sums half away from zero, as the CPU's fast path does


def reduce_bags(
    out: View, max_indices: View, sizes: View, weight: View, bags: Bags, mode: int, status: Buffer
) -> None:
    """Fill `out`, each bag's size and, for MAX, the id behind each element. Zeros on an error."""
    device, width = out.device, out.sizes[1]
    dims = dims_of(out.sizes, out.strides, (0, weight.strides[1]), (1, 0))
    ids_in_a_bag = maximum(bags.ids.numel // out.sizes[0], 1)
    walk = Walk(device, dims, 3, grain=ceil_div(2 * GRAIN, ids_in_a_bag))
    sample_weights = bags.per_sample_weights or out
    program = kernel(
        device,
        "indexing/embedding_bag.cl",
        "reduce_bags",
        T=out.dtype,
        INDEX=bags.ids.dtype,
        MODE=MODES[mode],
        MOST_LANES=128 if device.info.native_floats >= 16 and width >= 128 else 64,
        PREFETCHES_ROWS=not Slots(bags.ids, weight.sizes[0], width).stay_in_cache(weight.dtype),
        HAS_PARTIAL_VECTOR=width % 16 != 0,
        HAS_PADDING=bags.padding >= 0,
        TIES_AWAY=bags.ties_away,
        HAS_PER_SAMPLE_WEIGHTS=bags.per_sample_weights is not None,
        **walk.macros,
    )
    device.launch(
        program,
        walk.items,
        walk.at(0, weight.offset, 0),
        *(
            view.buffer
            for view in (out, max_indices if max_indices.numel else sizes, sizes, weight)
        ),
        *longs(weight.strides[0]),
        bags.ids.buffer,
        *longs(bags.ids.numel),
        bags.bounds.buffer,
        sample_weights.buffer,
        *longs(bags.padding, width, bags.ids.offset, sample_weights.offset),
        status,
    )
