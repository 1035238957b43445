"""Launches gather.cl.

`table` has the shape of `out`, with a stride of 0 along the dimensions that the index supplies.
"""

from custom_backend.bounds import Check
from custom_backend.dtypes import BITS
from custom_backend.kernels.copy import fill_zero
from custom_backend.kernels.indices import Axis, Slots, check_rule
from custom_backend.kernels.library import kernel, longs
from custom_backend.kernels.walk import in_memory_order
from custom_backend.runtime.device import Buffer
from custom_backend.view import View


def gather_checking(out: View, table: View, axis: Axis, check: Check) -> None:
    """Read into fresh memory, checking as it goes. A bad index yields zeros."""
    rule = axis.rule
    if rule.size == 0:  # not even element 0 may be read
        check_rule(check, rule)
        fill_zero(out)
        return
    check.require(rule)
    arguments = longs(rule.low, rule.size, axis.stride, False)
    _launch(out, table, rule.values, arguments, check.flag, checking=True)


def gather(out: View, table: View, slots: Slots, guard: Buffer, keep_on_error: bool = False) -> None:
    """Read through checked slots. If the guard is raised, `out` is zeroed or kept."""
    arguments = longs(0, slots.count, slots.stride, keep_on_error)
    _launch(out, table, slots.view, arguments, guard, checking=False)


def _launch(
    out: View, table: View, index: View, arguments: list[bytes], flag: Buffer, checking: bool
) -> None:
    device = out.device
    walk = in_memory_order(out, table, index)
    program = kernel(
        device,
        "gather.cl",
        "gather",
        T=BITS[out.dtype.size],
        INDEX=index.dtype,
        CHECKING=checking,
        **walk.macros,
    )
    layout = walk.at(out.offset, table.offset, index.offset)
    device.launch(program, walk.items, layout, out.buffer, table.buffer, index.buffer, *arguments, flag)
