"""The product of two sparse matrices, and the sum of two in CSR layout."""

import torch
from torch import Tensor

from custom_backend.kernels.core.transfers import read_sizes
from custom_backend.kernels.sparse import spgemm
from custom_backend.runtime import devices
from torch_custom._device.compressed import Form, form_of, indices_of
from torch_custom._device.memory import view_of
from torch_custom._dispatch.registration import internal_op
from torch_custom.ops.core.dtypes import COMPLEX
from torch_custom.ops.core.segments import ids_of_positions
from torch_custom.ops.sparse import _entries
from torch_custom.ops.sparse._indices import by_rows, decompress, distinct_keys
from torch_custom.ops.sparse._spmm import chunks
from torch_custom.ops.sparse.conversions import from_coordinates

DTYPES = (torch.float32, torch.float64, *COMPLEX)
# Of a CSR matrix, checked: int64 starts and columns, and values.
_Parts = tuple[Tensor, Tensor, Tensor]


@internal_op(
    "row_by_row(Tensor[] a, Tensor[] b, int width, bool adds) -> (Tensor, Tensor, Tensor)",
    sizes=["width"],
)
def _row_by_row(a: _Parts, b: _Parts, width: int, adds: bool) -> _Parts:
    left, right = (spgemm.Csr(*(view_of(part.contiguous()) for part in each)) for each in (a, b))
    starts = a[0].new_empty(a[0].shape)
    rows = spgemm.RowByRow(view_of(starts), left, right, width, adds)
    (count,) = read_sizes(view_of(starts).shaped([1], [1], starts.numel() - 1))
    columns, values = a[1].new_empty(count), a[2].new_empty(count)
    rows.fill(view_of(columns), view_of(values))
    return starts, columns, values


def _suits_kernels(mat1: Tensor, mat2: Tensor) -> bool:
    counts = mat1._nnz(), mat2._nnz()
    return all(counts) and spgemm.suits(devices.get(mat1.get_device()), sum(counts), mat2.shape[1])


def _multiply_by_sorting(a: _Parts, b: _Parts, form: Form) -> Tensor:
    """Lists every term, a chunk at a time, and adds up those of one place."""
    (_, inner, factors), (starts, columns, values), (height, width) = a, b, form.shape
    rows, stops = ids_of_positions(a[0][1:], len(inner)), starts.index_select(0, inner + 1)
    ends = (stops - starts.index_select(0, inner)).cumsum(0)
    total = read_sizes(view_of(ends[-1:]))[0] if len(ends) else 0
    keys, sums = [rows[:0]], [values[:0]]
    for chunk in chunks(total, 1):
        first, stop, _ = chunk.indices(total)
        own = ids_of_positions(ends - first, stop - first)
        other = torch.arange(first, stop, device=own.device) + (stops - ends)[own]
        distinct, slots = distinct_keys(
            torch.add(columns[other], rows[own], alpha=width), height * width
        )
        keys.append(distinct)
        sums.append(
            values.new_zeros(len(distinct)).index_add_(0, slots, factors[own] * values[other])
        )
    return from_coordinates(_entries.unravelled(torch.cat(keys), form.shape), torch.cat(sums), form)


def _parts_of(matrix: Tensor) -> _Parts:
    if matrix.layout != torch.sparse_csr:
        return by_rows(*_entries.pairs_of(matrix), matrix.shape)
    starts, columns = indices_of(matrix)
    decompress(starts, columns, form_of(matrix).sizes[1], 0)
    return starts.long(), columns.long(), matrix.values()


def multiply(mat1: Tensor, mat2: Tensor) -> Tensor:
    """In CSR layout, with sorted columns. An entry whose terms cancel is kept."""
    a, b, form = (
        _parts_of(mat1),
        _parts_of(mat2),
        Form(torch.sparse_csr, (mat1.shape[0], mat2.shape[1])),
    )
    if not _suits_kernels(mat1, mat2):
        return _multiply_by_sorting(a, b, form)
    return _entries.over_parts(*_row_by_row(a, b, mat2.shape[1], False), form)


def can_add(self: Tensor, other: Tensor) -> bool:
    is_csr = self.layout == other.layout == torch.sparse_csr and self.dim() == 2
    return is_csr and self.dtype in DTYPES and _suits_kernels(self, other)


def add(self: Tensor, other: Tensor, terms: Tensor) -> Tensor:
    """`terms` stand for the values of `other`."""
    parts = _row_by_row(_parts_of(self), (*_parts_of(other)[:2], terms), self.shape[1], True)
    return _entries.over_parts(*parts, Form(torch.sparse_csr, tuple(self.shape)))
