"""Launches sampled_dots.cl: the products of chosen pairs of rows (SDDMM), without gathering them first."""

from custom_backend.kernels.copy.copy import contiguous_copy
from custom_backend.kernels.core.bounds import BoundsCheck, CheckedOp, ErrorSpec
from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.walk import GRAIN, Walk, ceil_div, dims_of
from custom_backend.kernels.indexing.indices import run_bounds_check
from custom_backend.view import View


def sampled_dots(
    check: CheckedOp,
    error: ErrorSpec,
    out: View,
    left: View,
    rows: View,
    right: View,
    columns: View,
) -> None:
    """`out`, which is not empty, and the indices are batch x pairs. The tables are batch x rows x width."""
    for index, table in ((rows, left), (columns, right)):
        run_bounds_check(check, BoundsCheck(index, 0, table.sizes[-2], error))
    left, right = (
        table if table.strides[-1] == 1 else contiguous_copy(table) for table in (left, right)
    )
    device, width = out.device, left.sizes[-1]
    starts = [(*table.strides[:-2], 0) for table in (left, right)]
    dims = dims_of(out.sizes, out.strides, rows.strides, columns.strides, *starts)
    walk = Walk(device, dims, 5, grain=ceil_div(2 * GRAIN, width + 8))
    macros = {"T": out.dtype, "ROW": rows.dtype, "COLUMN": columns.dtype}
    operands = (out, rows, columns, left, right)
    device.launch(
        kernel(device, "indexing/sampled_dots.cl", "sampled_dots", **macros, **walk.macros),
        walk.items,
        walk.at(*(view.offset for view in operands)),
        *(view.buffer for view in operands),
        *longs(left.strides[-2], right.strides[-2], width),
        check.flag,
    )
