"""Launches spmv.cl."""

from custom_backend.kernels.core.bounds import BoundsCheck, CheckedOp
from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.walk import GRAIN, Walk, ceil_div, dims_of
from custom_backend.view import View


def spmv(
    check: CheckedOp,
    out: View,
    bounds: View,
    columns: BoundsCheck,
    values: View,
    vector: View | None,
) -> None:
    """`out` is fresh and not empty. Nor is the vector, if there are entries."""
    check.require(columns)
    device, ids, factors = out.device, columns.values, vector or values
    grain = ceil_div(GRAIN, 1 + 2 * ids.numel // out.numel)
    walk = Walk(device, dims_of((out.numel,), (1,)), 1, grain=grain)
    macros = {"T": out.dtype, "INDEX": ids.dtype}
    device.launch(
        kernel(
            device, "sparse/spmv.cl", "spmv", HAS_VECTOR=vector is not None, **macros, **walk.macros
        ),
        walk.items,
        walk.at(0),
        out.buffer,
        bounds.buffer,
        *(each for view in (ids, values, factors) for each in (view.buffer, *longs(view.offset))),
        *longs(columns.size, ids.numel),
        check.flag,
    )
