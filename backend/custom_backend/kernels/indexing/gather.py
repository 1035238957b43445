"""Launches gather.cl.

`table` has the shape of `out`, with a stride of 0 along the dimensions that the index supplies.
"""

from custom_backend.dtypes import BITS
from custom_backend.kernels.copy.copy import fill_zero
from custom_backend.kernels.core.bounds import CheckedOp
from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.walk import GRAIN, in_memory_order
from custom_backend.kernels.indexing.indices import Axis, Slots, run_bounds_check
from custom_backend.runtime.buffer import Buffer
from custom_backend.view import View

_SHORT_RUN = 8  # as in gather.cl
_NARROW_ROW_BYTES = 32  # a core has many such rows in flight without being asked


def gather_checking(out: View, table: View, axis: Axis, check: CheckedOp) -> None:
    """Read into fresh memory, checking as it goes. A bad index yields zeros."""
    bounds_check = axis.bounds_check
    if bounds_check.size == 0:  # not even element 0 may be read
        run_bounds_check(check, bounds_check)
        fill_zero(out)
        return
    check.require(bounds_check)
    positions = Slots(bounds_check.values, bounds_check.size, axis.stride)
    _launch(out, table, positions, bounds_check.low, check.flag, checking=True)


def gather(
    out: View, table: View, slots: Slots, status: Buffer, keep_on_error: bool = False
) -> None:
    """Read through checked slots. If the status flag is raised, `out` is zeroed or kept."""
    _launch(out, table, slots, 0, status, checking=False, keep_on_error=keep_on_error)


def _launch(
    out: View,
    table: View,
    slots: Slots,
    low: int,
    flag: Buffer,
    checking: bool,
    keep_on_error: bool = False,
) -> None:
    device, index = out.device, slots.view
    walk = in_memory_order(out, table, index)
    takes_points = device.schedule.is_cpu and walk.inner.strides[2] != 0
    is_near = slots.stay_in_cache(out.dtype)
    program = kernel(
        device,
        "indexing/gather.cl",
        "gather",
        T=BITS[out.dtype.size],
        INDEX=index.dtype,
        CHECKING=checking,
        PREFETCHES_ROWS=not is_near and walk.inner.size * out.dtype.size > _NARROW_ROW_BYTES,
        NEAR=takes_points and is_near,
        SHORT_RUNS=takes_points and walk.inner.size <= _SHORT_RUN and walk.count >= GRAIN,
        UNIT_STRIDE=takes_points and slots.stride == 1,
        WRAPS=not takes_points or low < 0,
        **walk.macros,
    )
    arguments = longs(low, slots.limit, slots.stride, keep_on_error)
    layout = walk.at(out.offset, table.offset, index.offset)
    device.launch(
        program, walk.items, layout, out.buffer, table.buffer, index.buffer, *arguments, flag
    )
