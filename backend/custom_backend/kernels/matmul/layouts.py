"""How a batch of matrices lies in memory. It is a 3-D view, whose first dimension is the batch."""

from custom_backend.kernels.core.parameters import block
from custom_backend.runtime.variables import Packed
from custom_backend.view import View

ALL = slice(None)
BY_ROW, BY_COLUMN, NEITHER = range(3)  # as in strided_gemm.cl
_MATRIX = block("matmul/matrix.cl", "Matrix")


def submatrix(view: View, *ranges: slice) -> View:
    """`view[:, *ranges]`."""
    sizes, shift = list(view.sizes), 0
    for dim, wanted in enumerate(ranges, 1):
        start, stop, _ = wanted.indices(sizes[dim])
        sizes[dim] = max(stop - start, 0)
        shift += start * view.strides[dim]
    return view.shaped(sizes, view.strides, shift)


def transposed(matrices: View) -> View:
    (batch, m, n), (batch_stride, row, column) = matrices.sizes, matrices.strides
    return matrices.shaped((batch, n, m), (batch_stride, column, row))


def unit_stride(matrices: View) -> int:
    """Which stride a kernel may take to be 1."""
    (_, m, n), (_, row, column) = matrices.sizes, matrices.strides
    if column == 1 and n > 1:
        return BY_COLUMN
    if row == 1 and m > 1:
        return BY_ROW
    return BY_COLUMN if n == 1 else BY_ROW if m == 1 else NEITHER


def matrix(view: View) -> Packed:
    """The Matrix of matrix.cl."""
    batch, row, column = view.strides
    return _MATRIX.pack(offset=view.offset, batch=batch, row=row, column=column)


NO_MATRIX = bytes(_MATRIX.size)
