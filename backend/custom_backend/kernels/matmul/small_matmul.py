"""Launches small_matmul.cl, where setting up a tile would cost more than its arithmetic."""

from custom_backend.kernels.core.library import Macros, longs
from custom_backend.kernels.core.walk import GRAIN, Walk, ceil_div, dims_of
from custom_backend.kernels.matmul.epilogue import Epilogue
from custom_backend.view import View

_MANY = 512  # matrices or rows. Fewer take little time either way, and keep to the usual kernels
_SMALL_MATRIX_TERMS = 128
_LONGEST_DOT = 512
_SHORT_ROW = 16


def suits(out: View, a: View, b: View) -> bool:
    (batch, m, n), k = out.sizes, a.sizes[2]
    if not (
        out.device.schedule.is_cpu and a.dtype is b.dtype and out.dtype.widened is a.dtype.widened
    ):
        return False
    if batch >= _MANY:
        return m * n * k <= _SMALL_MATRIX_TERMS or (m * n == 1 and k <= _LONGEST_DOT)
    is_tall, is_wide = n == 1 and a.strides[2] == 1, m == 1 and b.strides[1] == 1
    return (is_tall or is_wide) and m * n >= _MANY and k < _SHORT_ROW


def small_matmul(out: View, a: View, b: View, epilogue: Epilogue) -> None:
    device, k, addend = out.device, a.sizes[2], epilogue.bias or out
    rows, columns = (*a.strides[:2], 0), (b.strides[0], 0, b.strides[2])
    dims = dims_of(out.sizes, out.strides, rows, columns, addend.strides)
    walk = Walk(device, dims, 4, grain=ceil_div(GRAIN, k + 4))
    if epilogue.bias:  # the walk finds its elements, so the kernel sees one long row
        epilogue = epilogue._replace(bias=addend.shaped((1, 1, 1), (0, 0, 1)))
    macros: Macros = {"T": a.dtype, "LINES_ARE_CONTIGUOUS": a.strides[2] == 1 and b.strides[1] == 1}
    device.launch(
        epilogue.kernel(out, "matmul/small_matmul.cl", "small_matmul", macros | walk.macros),
        walk.items,
        walk.at(out.offset, a.offset, b.offset, 0),
        *(view.buffer for view in (out, a, b)),
        *longs(k, a.strides[2], b.strides[1]),
        *epilogue.arguments(a.dtype),
    )
