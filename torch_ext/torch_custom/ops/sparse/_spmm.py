"""A sparse matrix, given by its parts, times a dense one. These are ops on dense tensors, so they have plans."""

from collections.abc import Iterator

from torch import Tensor

from custom_backend.kernels.core.bounds import BoundsCheck, CheckedOp
from custom_backend.kernels.core.walk import ceil_div
from custom_backend.kernels.indexing import embedding_bag as bags
from custom_backend.kernels.indexing.sampled_dots import sampled_dots
from custom_backend.kernels.sparse.spmv import spmv as launch_spmv
from torch_custom._device.memory import view_of
from torch_custom._dispatch import ambient
from torch_custom._dispatch.gradients import Tensors, differentiate
from torch_custom._dispatch.registration import define, internal_op, kernel
from torch_custom.ops.core.dtypes import FLOATS
from torch_custom.ops.indexing.embedding import results_for_bags
from torch_custom.ops.sparse._indices import (
    BAD_INDEX,
    by_rows,
    check_compressed,
    check_coordinates,
    checked_offsets,
    row_of,
)

_MAX_TERMS = 2**22
_PRODUCT = "a product with a sparse matrix"

# It checks the indices, which may be in any order. If it `transposes`, their second row has the result's rows.
coo_matmul = define(
    "_torch_custom::coo_matmul(Tensor indices, Tensor values, Tensor dense, Tensor like, bool transposes) -> Tensor"
)


def chunks(entries: int, width: int) -> Iterator[slice]:
    """Ranges of entries, which bound the memory of their terms."""
    chunk = ceil_div(_MAX_TERMS, max(width, 1))
    if 0 < entries <= chunk:
        return iter([slice(None)])
    return (slice(first, first + chunk) for first in range(0, entries, chunk))


@internal_op(
    "csr_matmul(Tensor starts, Tensor columns, Tensor values, Tensor dense, str reduction) -> (Tensor, Tensor)"
)
def csr_matmul(
    starts: Tensor, columns: Tensor, values: Tensor, dense: Tensor, reduction: str
) -> tuple[Tensor, Tensor]:
    """Each row is a bag of weighted ids. The second result has the first entry that reaches each extreme."""
    mode = bags.MODES.index(reduction.upper())
    out, sizes, winners = results_for_bags(dense, columns, starts.numel() - 1, mode)
    if out.numel():
        ids, weights = view_of(columns.contiguous()), view_of(values.to(dense.dtype).contiguous())
        with ids.device.lock, CheckedOp(ids.device, _PRODUCT) as check:
            given = bags.Bags(
                ids, check_compressed(check, starts, columns, dense.shape[0]), weights, -1, False
            )
            results = view_of(out), view_of(winners), view_of(sizes)
            bags.reduce_bags(*results, view_of(dense.contiguous()), given, mode, check.flag)
    return out, winners


@internal_op(
    "spmv(Tensor starts, Tensor columns, Tensor values, Tensor? vector, int width) -> Tensor",
    sizes=["width"],
)
def spmv(
    starts: Tensor, columns: Tensor, values: Tensor, vector: Tensor | None, width: int
) -> Tensor:
    """Without a vector, the sums of the rows."""
    out = values.new_empty(starts.numel() - 1)
    if out.numel():
        ids = BoundsCheck(view_of(columns.contiguous()), 0, width, BAD_INDEX)
        factors = None if vector is None or not width else view_of(vector.contiguous())
        with ids.values.device.lock, CheckedOp(ids.values.device, _PRODUCT) as check:
            ends = checked_offsets(check, starts, columns)
            launch_spmv(check, view_of(out), ends, ids, view_of(values.contiguous()), factors)
    return out


@kernel(coo_matmul.name())
def _coo_matmul(
    indices: Tensor, values: Tensor, dense: Tensor, like: Tensor, transposes: bool
) -> Tensor:
    height, (inner, width) = like.shape[0], dense.shape
    shape = (inner, height) if transposes else (height, inner)
    if width == 1:
        return spmv(*by_rows(indices, values, shape, transposes), dense[:, 0], inner)[:, None]
    if dense.dtype in FLOATS:
        return csr_matmul(*by_rows(indices, values, shape, transposes), dense, "sum")[0]
    check_coordinates(indices, list(shape))
    total, rows, columns = (
        dense.new_zeros(height, width),
        indices[int(transposes)],
        indices[int(not transposes)],
    )
    for at in chunks(values.shape[0], width):
        total.index_add_(0, rows[at], dense.index_select(0, columns[at]).mul_(values[at, None]))
    return total


def times_dense(
    indices: Tensor, values: Tensor, dense: Tensor, height: int, transposes: bool = False
) -> Tensor:
    """Differentiable. The height goes as an empty tensor's, so that the gradient's plans take it for a size."""
    return coo_matmul(indices, values, dense, indices.new_empty(height, 0), transposes)


@internal_op("dots_at_pairs(Tensor left, Tensor right, Tensor indices) -> Tensor")
def dots_at_pairs(left: Tensor, right: Tensor, indices: Tensor) -> Tensor:
    """For each of 2 x pairs indices, the product of a row of `left` and a row of `right` (SDDMM), or of batches."""
    dots = left.new_empty(*left.shape[:-2], indices.shape[1])
    if not (dots.numel() and left.shape[-1]):
        return dots.zero_()
    rows, columns = (row_of(indices, dim).expanded(tuple(dots.shape)) for dim in (0, 1))
    with rows.device.lock, CheckedOp(rows.device, _PRODUCT) as check:
        sampled_dots(check, BAD_INDEX, view_of(dots), view_of(left), rows, view_of(right), columns)
    return dots


def _conjugate(tensor: Tensor) -> Tensor:
    return tensor.conj_physical() if tensor.is_complex() else tensor


def _differentiate(grads: Tensors, saved: Tensors, needed: list[bool], transposes: bool) -> Tensors:
    grad, (indices, values, dense) = grads[0], saved
    grad_values = grad_dense = None
    if needed[1]:
        left, right = (_conjugate(dense), grad) if transposes else (grad, _conjugate(dense))
        if ambient.read("grad_mode"):
            grad_values = (
                left.index_select(0, indices[0]) * right.index_select(0, indices[1])
            ).sum(1)
        else:
            grad_values = dots_at_pairs(left, right, indices)
    if needed[2]:
        grad_dense = times_dense(indices, _conjugate(values), grad, dense.shape[0], not transposes)
    return [None, grad_values, grad_dense, None]


differentiate(coo_matmul.name(), _differentiate, ["indices", "values", "dense"])
