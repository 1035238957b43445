"""Matmuls with one or two sparse operands."""

from typing import Any

import torch
from torch import Tensor

from torch_custom._compat import private
from torch_custom._device.compressed import form_of, indices_of
from torch_custom._dispatch import ambient
from torch_custom._dispatch.outputs import deliver
from torch_custom._dispatch.placement import same_device
from torch_custom._dispatch.registration import AUTOGRAD, COMPRESSED, COO, kernel
from torch_custom._fallback.mirror import overwrite_sparse
from torch_custom.ops.core import checks
from torch_custom.ops.core.dtypes import COMPLEX, FLOATS, INEXACT, REALS, require_dtype
from torch_custom.ops.core.scalars import Number
from torch_custom.ops.sparse import _entries, _spgemm
from torch_custom.ops.sparse._indices import decompress
from torch_custom.ops.sparse._spmm import csr_matmul, spmv, times_dense
from torch_custom.ops.sparse.arithmetic import is_dense, sparse_sum


def _check_factors(op: str, mat1: Tensor, mat2: Tensor, rank: int = 2) -> None:
    same_device(mat1, mat2)
    sparse = [tensor for tensor in (mat1, mat2) if not is_dense(tensor)]
    if not mat1.dim() == mat2.dim() == rank or any(tensor.dense_dim() for tensor in sparse):
        raise RuntimeError(
            f"{op}: expected {rank}-D operands with scalar entries, but got {mat1.dim()}-D and {mat2.dim()}-D ones"
        )
    if (*mat1.shape[:-2], mat1.shape[-1]) != tuple(mat2.shape[:-1]):
        raise RuntimeError(
            f"{op}: shapes {list(mat1.shape)} and {list(mat2.shape)} cannot be multiplied"
        )
    if mat1.dtype != mat2.dtype:
        raise RuntimeError(
            f"{op}: expected operands of one dtype, but got {mat1.dtype} and {mat2.dtype}"
        )
    is_coo = any(tensor.is_sparse for tensor in sparse)
    if is_coo and not all(tensor.is_sparse for tensor in sparse):
        raise RuntimeError(
            f"{op}: a {mat1.layout} tensor cannot be multiplied by a {mat2.layout} one"
        )
    if not (mat1.numel() and mat2.numel() and all(tensor._nnz() for tensor in sparse)):
        return  # the CPU then takes any dtype
    require_dtype(
        op,
        mat1.dtype,
        _spgemm.DTYPES if len(sparse) == 2 else (*REALS, *COMPLEX) if is_coo else INEXACT,
    )


def _times_dense(sparse: Tensor, dense: Tensor) -> Tensor:
    if sparse.layout == torch.sparse_csc:  # its parts are those of its transpose in CSR layout
        pairs = decompress(*indices_of(sparse), form_of(sparse).sizes[1], 2)
        return times_dense(pairs, sparse.values(), dense, sparse.shape[0], True)
    if sparse.layout != torch.sparse_csr or dense.dtype not in FLOATS:
        return times_dense(*_entries.pairs_of(sparse), dense, sparse.shape[0])
    form_of(sparse)
    if dense.shape[1] == 1:
        return spmv(*indices_of(sparse), sparse.values(), dense[:, 0], dense.shape[0])[:, None]
    return csr_matmul(*indices_of(sparse), sparse.values(), dense, "sum")[0]


def _product(op: str, mat1: Tensor, mat2: Tensor) -> Tensor:
    _check_factors(op, mat1, mat2)
    if is_dense(mat2):
        return mat1 @ mat2 if is_dense(mat1) else _times_dense(mat1, mat2)
    if is_dense(mat1):
        return _times_dense(mat2.t(), mat1.T).T.contiguous()
    return _spgemm.multiply(mat1, mat2)


def _finished(product: Tensor, self: Tensor, beta: Number, alpha: Number) -> Tensor:
    """With a `beta` of 0, a NaN in `self` is left out."""
    same_device(product, self)
    if self.dtype != product.dtype or not checks.expands_to(self.shape, product.shape):
        raise RuntimeError(
            f"addmm: a {self.dtype} tensor of shape {list(self.shape)} cannot be added to a {product.dtype} "
            f"product of shape {list(product.shape)}"
        )
    if is_dense(self):
        product = product.to_dense()
    elif is_dense(product) or self.is_sparse or self.shape != product.shape:
        raise RuntimeError(
            f"addmm: a {self.layout} tensor cannot be added to a {product.layout} product"
        )
    product = product if alpha == 1 else product.mul_(alpha)
    if is_dense(self):
        return product.add_(self, alpha=beta) if beta else product
    return (sparse_sum(product, self, beta) if beta else product).to_sparse(layout=self.layout)


def _delivered(result: Tensor, out: Tensor | None) -> Tensor:
    if out is None or is_dense(out):
        return deliver(result if out is None else result.to_dense(), out)
    if is_dense(result) or out.dtype != result.dtype:
        raise RuntimeError(
            f"A {result.dtype} {result.layout} product cannot go to a {out.dtype} {out.layout} tensor"
        )
    return overwrite_sparse(out, result.to_sparse(layout=out.layout))


@kernel("addmm", "addmm.out", in_place=["addmm_"], on=(COO, COMPRESSED), planned=False)
def addmm(
    self: Tensor,
    mat1: Tensor,
    mat2: Tensor,
    *,
    beta: Number = 1,
    alpha: Number = 1,
    out: Tensor | None = None,
) -> Tensor:
    return _delivered(_finished(_product("addmm", mat1, mat2), self, beta, alpha), out)


@kernel("mm", "mm.out", on=(COMPRESSED,))
def mm(self: Tensor, mat2: Tensor, *, out: Tensor | None = None) -> Tensor:
    return _delivered(_product("mm", self, mat2), out)


@kernel("_sparse_sparse_matmul", on=(COO,), planned=False)
def coo_times_coo(self: Tensor, other: Tensor) -> Tensor:
    return _product("sparse_matmul", self, other).to_sparse()


@kernel("mv", on=(COMPRESSED,))
def mv(self: Tensor, vec: Tensor) -> Tensor:
    if vec.dim() != 1 or not is_dense(vec):
        raise RuntimeError(
            f"mv: Expected vec to be strided and 1-D, but got {vec.dim()} dimensions"
        )
    return _product("mv", self, vec.unsqueeze(1)).squeeze(1)


@kernel("addmv.out", on=(COMPRESSED,))
def addmv(
    self: Tensor, mat: Tensor, vec: Tensor, *, beta: Number = 1, alpha: Number = 1, out: Tensor
) -> Tensor:
    return deliver(_finished(mv(mat, vec), self, beta, alpha), out)


@kernel("bmm", "bmm.out", on=(COO,), planned=False)
def bmm(self: Tensor, mat2: Tensor, *, out: Tensor | None = None) -> Tensor:
    """As one matrix, with the batch's along its diagonal."""
    if not is_dense(mat2):
        raise RuntimeError("bmm_sparse: Tensor 'mat2' must be dense")
    _check_factors("bmm", self, mat2, 3)
    (count, height, inner), ((matrices, rows, columns), values) = (
        self.shape,
        _entries.coordinates(self),
    )
    places = torch.stack(
        [torch.add(rows, matrices, alpha=height), torch.add(columns, matrices, alpha=inner)]
    )
    result = times_dense(places, values, mat2.flatten(0, 1), count * height)
    return deliver(result.view(count, height, mat2.shape[2]), out)


@kernel("_sparse_addmm", on=(AUTOGRAD,), planned=False)
def addmm_with_sparse_gradient(self: Tensor, mat1: Tensor, mat2: Tensor, **scales: Any) -> Tensor:
    """PyTorch's gradient for a COO matrix passes through a dense one of its size."""
    is_learned = mat1.is_sparse and mat1.requires_grad and ambient.read("grad_mode")
    if not (is_learned and is_dense(self) and is_dense(mat2)):
        return private.call_autograd(
            torch.ops.aten._sparse_addmm.default, self, mat1, mat2, **scales
        )
    _check_factors("addmm", mat1, mat2)
    mat1 = mat1.coalesce()
    product = times_dense(mat1._indices(), mat1.values(), mat2, len(mat1))
    return _finished(product, self, scales.get("beta", 1), scales.get("alpha", 1))
