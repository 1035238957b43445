"""mm, bmm, addmm and the other dense matmuls."""

from typing import Any

import torch
from torch import Tensor

from custom_backend.dtypes import FLOAT32
from custom_backend.kernels.copy.copy import apart_from
from custom_backend.kernels.matmul.epilogue import Epilogue
from custom_backend.kernels.matmul.matmul import linear, matmul
from custom_backend.kernels.pointwise.pointwise import Formula, apply
from custom_backend.kernels.reductions.reduce import ReductionSpec, run_reduction
from custom_backend.view import View
from torch_custom._compat import private
from torch_custom._compat.private import share_storage
from torch_custom._device.memory import DTYPES, TORCH_DTYPES, view_of
from torch_custom._dispatch import ambient
from torch_custom._dispatch.outputs import check_out, output
from torch_custom._dispatch.placement import no_overlap, same_device, writable
from torch_custom._dispatch.registration import kernel, op_named
from torch_custom.ops.core import checks
from torch_custom.ops.core.dtypes import HALVES
from torch_custom.ops.core.scalars import Number, element_bytes

_DTYPES = (
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16),
    *(torch.complex64, torch.complex128),
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
)
# The CPU rounds each product of narrow floats.
_CROSS = "add(DECODE(T, ENCODE(T, multiply(a, b))), negate(DECODE(T, ENCODE(T, multiply(c, d)))))"


def _resolved(tensor: Tensor) -> Tensor:
    """The dispatcher passes conjugate and negative views on to matmuls as they are."""
    return tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor


def as_batch(tensor: Tensor) -> View:
    view = view_of(_resolved(tensor))
    missing = 3 - len(view.sizes)
    return view.shaped((1,) * missing + view.sizes, (0,) * missing + view.strides)


def _is_left_by_autocast(first: Tensor, second: Tensor) -> bool:
    """Autocast widens some ops here that it leaves narrow on the CPU. A hand-written backward pass
    that has only met the CPU's then multiplies what it saved in both dtypes.
    """
    pair = {first.dtype, second.dtype}
    return ambient.read("backward_pass") and any(pair == {half, torch.float32} for half in HALVES)


def _gemm(
    name: str,
    first: Tensor,
    second: Tensor,
    out: Tensor | None,
    bias: Tensor | None = None,
    alpha: Number = 1,
    beta: Number = 1,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """beta bias + alpha first second, of two matrices or two batches whose shapes fit."""
    device, dtype = same_device(first, second, bias, out), first.dtype
    if dtype != second.dtype and bias is out is None and _is_left_by_autocast(first, second):
        first, second, dtype = first.float(), second.float(), torch.float32
    for other in (second, bias):
        if other is not None and other.dtype != dtype:
            raise RuntimeError(
                f"{name}: expected the operands to have the same dtype, but got {dtype} and {other.dtype}"
            )
    wide, out_dtype = TORCH_DTYPES[DTYPES[dtype].widened], out_dtype or dtype
    if out_dtype not in (dtype, wide):
        raise RuntimeError(f"{name}: out_dtype must be {dtype} or {wide}, not {out_dtype}")
    if out is not None and out.dtype != out_dtype:
        raise RuntimeError(
            f"Expected out tensor to have dtype {out_dtype}, but got {out.dtype} instead"
        )
    if dtype not in _DTYPES:
        raise checks.unsupported(name, dtype)
    shape = (*first.shape[:-1], second.shape[-1])
    if bias is not None:
        _check_bias(name, bias, shape, out)
    alpha = alpha if first.shape[-1] else 0  # an empty sum stays zero
    scales = [element_bytes(scale, wide) for scale in (alpha, beta)]
    a, b = as_batch(first), as_batch(second)
    if alpha == 0:  # as in BLAS, the operands are then not read, so their NaNs do not spread
        a = a.shaped((*a.sizes[:2], 0), a.strides)
    addend = None if bias is None or beta == 0 else as_batch(bias)
    out = output(out, shape, out_dtype, device)
    writable(out, bias, in_step=True)
    result = torch.empty_like(out) if out.is_conj() or out.is_neg() else out
    target = as_batch(result)
    addend = addend and apart_from(target, addend.expanded(target.sizes), in_step=True)
    a, b = apart_from(target, a), apart_from(target, b)
    linear(target, a, [b], Epilogue(addend, scales[0], scales[1]), ambient.read("bfloat16_matmul"))
    return out if result is out else out.copy_(result)


def _check_bias(name: str, bias: Tensor, shape: tuple[int, ...], out: Tensor | None) -> None:
    if not checks.expands_to(bias.shape, shape) or (bias is out and bias.shape != shape):
        raise RuntimeError(
            f"{name}: the input of shape {list(bias.shape)} does not fit the result's {list(shape)}"
        )


def _check_matrices(first: Tensor, second: Tensor) -> None:
    for name, matrix in (("mat1", first), ("mat2", second)):
        if matrix.dim() != 2:
            raise RuntimeError(f"{name} must be a matrix, got {matrix.dim()}-D tensor")
    if first.shape[1] != second.shape[0]:
        shapes = ("x".join(map(str, matrix.shape)) for matrix in (first, second))
        raise RuntimeError(f"mat1 and mat2 shapes cannot be multiplied ({' and '.join(shapes)})")


def _check_batches(first: Tensor, second: Tensor) -> None:
    for name, batch in (("batch1", first), ("batch2", second)):
        if batch.dim() != 3:
            raise RuntimeError(f"{name} must be a 3D tensor")
    if second.shape[:2] != first.shape[::2]:
        raise RuntimeError(
            "Expected size for first two dimensions of batch2 tensor to be: "
            f"{list(first.shape[::2])} but got: {list(second.shape[:2])}."
        )


@kernel("mm", "mm.out", "mm.dtype", "mm.dtype_out")
def mm(
    self: Tensor, mat2: Tensor, out_dtype: torch.dtype | None = None, *, out: Tensor | None = None
) -> Tensor:
    _check_matrices(self, mat2)
    return _gemm("mm", self, mat2, out, out_dtype=out_dtype)


@kernel("addmm", "addmm.out", in_place=("addmm_",))
def addmm(
    self: Tensor, mat1: Tensor, mat2: Tensor, *, out: Tensor | None = None, **scales: Any
) -> Tensor:
    _check_matrices(mat1, mat2)
    return _gemm("addmm", mat1, mat2, out, self, **scales)


@kernel("_addmm_activation.out")
def addmm_activation(
    self: Tensor,
    mat1: Tensor,
    mat2: Tensor,
    *,
    use_gelu: bool = False,
    out: Tensor,
    **scales: Number,
) -> Tensor:
    addmm(self, mat1, mat2, **scales, out=out)
    return torch.ops.aten.gelu_(out) if use_gelu else out.relu_()


@kernel("bmm", "bmm.out", "bmm.dtype", "bmm.dtype_out")
def bmm(
    self: Tensor, mat2: Tensor, out_dtype: torch.dtype | None = None, *, out: Tensor | None = None
) -> Tensor:
    _check_batches(self, mat2)
    return _gemm("bmm", self, mat2, out, out_dtype=out_dtype)


@kernel("baddbmm", "baddbmm.out", in_place=("baddbmm_",))
def baddbmm(
    self: Tensor, batch1: Tensor, batch2: Tensor, *, out: Tensor | None = None, **scales: Any
) -> Tensor:
    _check_batches(batch1, batch2)
    return _gemm("baddbmm", batch1, batch2, out, self, **scales)


@kernel("addbmm", "addbmm.out", in_place=("addbmm_",))
def addbmm(
    self: Tensor, batch1: Tensor, batch2: Tensor, *, out: Tensor | None = None, **scales: Any
) -> Tensor:
    _check_batches(batch1, batch2)
    side_by_side = batch1.transpose(0, 1).flatten(1)
    bias = self.clone() if out is self else self  # this in-place form may resize its tensor
    return _gemm("addbmm", side_by_side, batch2.flatten(0, 1), out, bias, **scales)


@kernel("addmv.out")
def addmv(
    self: Tensor, mat: Tensor, vec: Tensor, *, beta: Number = 1, alpha: Number = 1, out: Tensor
) -> Tensor:
    if (mat.dim(), vec.dim()) != (2, 1) or self.dim() > 1:
        raise RuntimeError(
            f"vector + matrix @ vector expected, got {self.dim()}, {mat.dim()}, {vec.dim()}"
        )
    if mat.shape[1] != vec.shape[0] or self.numel() not in (1, mat.shape[0]):
        raise RuntimeError(
            f"size mismatch, got input ({self.numel()}), mat ({len(mat)}x{mat.shape[1]}), vec ({len(vec)})"
        )
    same_device(mat, out)
    for scale in (alpha, beta):
        element_bytes(scale, out.dtype)  # refuses one that it cannot hold
    row = output(out, (mat.shape[0],), out.dtype, out.device)[None]
    bias = row if self is out or (share_storage(self, out) and self.is_set_to(out)) else self
    _gemm("addmv", vec[None], mat.t(), row, bias, alpha, beta)
    return out


_LONG_DOT = 1 << 16
_SUM_OF_PRODUCTS = ReductionSpec("sum", FLOAT32, (FLOAT32, FLOAT32), "a * b")


@kernel("dot")
def dot(self: Tensor, tensor: Tensor) -> Tensor:
    if (self.dim(), tensor.dim()) != (1, 1):
        raise RuntimeError(
            f"1D tensors expected, but got {self.dim()}D and {tensor.dim()}D tensors"
        )
    if self.shape != tensor.shape:
        raise RuntimeError(
            f"inconsistent tensor size, expected tensor [{len(self)}] and src [{len(tensor)}] to "
            "have the same number of elements"
        )
    result = self.new_empty(())
    if len(self) >= _LONG_DOT and self.dtype == tensor.dtype == torch.float32:
        same_device(self, tensor)
        run_reduction(_SUM_OF_PRODUCTS, view_of(result), [view_of(self), view_of(tensor)], (0,))
    else:
        _gemm("dot", self[None], tensor[:, None], result.view(1, 1))
    return result


@kernel("vdot")
def vdot(self: Tensor, other: Tensor) -> Tensor:
    return dot(self.conj(), other)


@kernel("_int_mm", "_int_mm.out")
def int_mm(self: Tensor, mat2: Tensor, *, out: Tensor | None = None) -> Tensor:
    _check_matrices(self, mat2)
    if self.dtype not in (torch.int8, torch.uint8) or mat2.dtype != torch.int8:
        raise RuntimeError(
            f"_int_mm: expected 8-bit integers, but got {self.dtype} and {mat2.dtype}"
        )
    device = same_device(self, mat2, out)
    if out is not None and out.dtype != torch.int32:
        raise RuntimeError(f"_int_mm: expected out to be int32, but got {out.dtype}")
    out = output(out, (len(self), mat2.shape[1]), torch.int32, device)
    writable(out)
    target = as_batch(out)
    matmul(target, apart_from(target, as_batch(self)), apart_from(target, as_batch(mat2)))
    return out


@kernel("addr", "addr.out")
def addr(
    self: Tensor, vec1: Tensor, vec2: Tensor, *, out: Tensor | None = None, **scales: Number
) -> Tensor:
    """PyTorch's generic form, after the checks that only its CPU kernel makes."""
    dtype = torch.promote_types(self.dtype, torch.promote_types(vec1.dtype, vec2.dtype))
    for scale in scales.values():
        if isinstance(scale, int) or dtype.is_floating_point:
            element_bytes(scale, dtype)  # refuses one that it cannot hold
    if out is None:
        return private.call_generic(op_named("addr"), self, vec1, vec2, **scales)
    no_overlap(out, self, vec1, vec2, in_step=True)
    return private.call_generic(op_named("addr.out"), self, vec1, vec2, **scales, out=out)


@kernel("addr_")
def addr_(self: Tensor, vec1: Tensor, vec2: Tensor, **scales: Number) -> Tensor:
    """PyTorch's generic form would resize `self`."""
    _check_bias("addr_", self, (vec1.numel(), vec2.numel()), self)
    return torch.addr(self, vec1, vec2, **scales, out=self)


@kernel("linalg_cross.out")
def cross(self: Tensor, other: Tensor, *, dim: int = -1, out: Tensor) -> Tensor:
    if self.dim() != other.dim() or (self.size(dim), other.size(dim)) != (3, 3):
        raise RuntimeError(f"linalg.cross: inputs need one rank, and length 3 in dimension {dim}")
    if self.dtype != other.dtype:
        raise RuntimeError(f"linalg.cross: expected one dtype, got {self.dtype} and {other.dtype}")
    check_out(out, self.dtype, self, other)
    if self.dtype not in _DTYPES:
        raise checks.unsupported("cross", self.dtype)
    shape = checks.broadcast_shapes(tuple(self.shape), tuple(other.shape))
    out = output(out, shape, self.dtype, same_device(self, other))
    target, dtype = view_of(out), DTYPES[self.dtype]
    a, b = (apart_from(target, view_of(operand)) for operand in (self, other))
    dim = checks.wrap_dim(dim, self.dim())

    def part(view: View, position: int) -> View:
        sizes = [1 if d == dim else size for d, size in enumerate(view.sizes)]
        return view.shaped(sizes, view.strides, position % 3 * view.strides[dim])

    for n in range(3):
        factors = [part(a, n + 1), part(b, n + 2), part(a, n + 2), part(b, n + 1)]
        apply(Formula(_CROSS, (dtype,) * 4, dtype, dtype), part(target, n), factors)
    return out
