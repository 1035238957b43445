"""Launches cumulative.cl."""

from functools import lru_cache

from custom_backend.dtypes import COMPLEX64, COMPLEX128, FLOAT32, FLOAT64, UINT8, DType
from custom_backend.kernels.core.casts import converted, rounded
from custom_backend.kernels.core.library import Macros, kernel, longs
from custom_backend.kernels.core.lines import items_for, over_lines, with_last
from custom_backend.kernels.core.numbers import COMBINE_EXPRESSIONS, identity
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import ceil_div
from custom_backend.view import View, scratch

_COMBINE = {
    "sum": COMBINE_EXPRESSIONS["sum"],
    "prod": COMBINE_EXPRESSIONS["prod"],
    "logsumexp": "log_add_exp(a, b)",
    "amax": "b != b || b >= a",
    "amin": "b != b || b <= a",
}
_DOUBLED = {FLOAT32: FLOAT64, COMPLEX64: COMPLEX128}
_LANES = 128
_SHORT_LINE = 32
_MANY_LINES = 2048
_MAX_SPLITS = 256
_MIN_SPLIT_LENGTH = 2048
_LINE_PARAMS = block("reductions/cumulative.cl", "LineParams")
_STATE_BYTES = 24


def cumulate(
    reduction_type: str, out: View, source: View, dim: int, indices: View | None = None
) -> None:
    """An inclusive scan of `source`, converted to the dtype of `out`. Extremes need `indices`.

    `source` overlaps `out` exactly or not at all.
    """
    if 0 in out.sizes:
        return
    device, schedule = out.device, out.device.schedule
    views = [with_last(view, dim) for view in (out, source, indices or out)]
    walk, length = over_lines(views), views[0].sizes[-1]
    side_by_side = walk.count > 1 and walk.inner.strides[1] < views[1].strides[-1]
    shared = not schedule.is_cpu and length > _SHORT_LINE
    shared = shared and not (side_by_side and walk.count >= _MANY_LINES)
    lanes = _LANES if schedule.is_cpu and side_by_side and walk.inner.size >= 8 else 1

    split_length, split_carries = length, out
    items = items_for(schedule, ceil_div(walk.count, lanes), lanes * length)
    if shared:
        wanted = ceil_div(length, ceil_div(_MAX_SPLITS, walk.count))
        split_length = ceil_div(wanted, _MIN_SPLIT_LENGTH) * _MIN_SPLIT_LENGTH
    splits = ceil_div(length, split_length)
    if shared:
        items = items_for(schedule, walk.count * splits * schedule.group, 1)
    if splits > 1:
        split_carries = scratch(device, [walk.count * splits * _STATE_BYTES], UINT8)

    widens = device.has_fast_float64 if reduction_type == "sum" else device.info.has_float64
    macros = _arithmetic(reduction_type, out.dtype, source.dtype, widens)
    program = kernel(
        device,
        "reductions/cumulative.cl",
        "cumulate",
        SHARED=shared,
        LANES=lanes,
        SELDOM_CHANGES=schedule.is_cpu
        and lanes == 1
        and indices is not None
        and length > _SHORT_LINE,
        **macros,
        **walk.macros,
    )
    steps = [view.strides[-1] for view in views]
    line = _LINE_PARAMS.pack(length=length, split_length=split_length, splits=splits, step=steps)
    for only_carries in (1, 0) if splits > 1 else (0,):
        device.launch(
            program,
            items,
            walk.at(*[view.offset for view in views]),
            line,
            *[view.buffer for view in (*views, split_carries)],
            *longs(only_carries),
        )


@lru_cache(maxsize=256)
def _arithmetic(reduction_type: str, out: DType, source: DType, widens: bool) -> Macros:
    indexed, compute = reduction_type in ("amax", "amin"), out.widened
    if widens and not indexed:  # as on the CPU: a long sum would drift otherwise
        compute = _DOUBLED.get(out, compute)
    start = (
        converted("-INFINITY", FLOAT32, compute)
        if reduction_type == "logsumexp"
        else identity(reduction_type, compute)
    )
    return {
        "T": compute,
        "INPUT": source,
        "OUT": out,
        "INDEXED": indexed,
        "IN_PAIRS": reduction_type == "sum" and compute in _DOUBLED and out in _DOUBLED,
        "COMBINE": f"({_COMBINE[reduction_type]})",
        "IDENTITY": start,
        "LOADED(loaded)": converted(rounded("loaded", source, out), out, compute),
        "STORED(total)": converted("total", compute, out),
    }
