"""Matmuls of float8 matrices, with a scale for each matrix or for each row and column."""

from collections.abc import Sequence

import torch
from torch import Tensor

from custom_backend.dtypes import FLOAT32
from custom_backend.kernels.matmul.matmul import matmul
from custom_backend.kernels.pointwise.pointwise import Formula, apply
from custom_backend.view import View, scratch
from torch_custom._compat import private
from torch_custom._compat.installed_cpu import dtype_refusal
from torch_custom._device.memory import view_of
from torch_custom._dispatch.outputs import output
from torch_custom._dispatch.placement import same_device, writable
from torch_custom._dispatch.registration import kernel

_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_TENSOR_WISE, _ROW_WISE = 0, 1  # of torch.nn.functional.ScalingType


def _scaling_of(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> int:
    if a.dim() != 2 or b.dim() != 2:
        raise RuntimeError("mat_a and mat_b must be matrices")
    (m, k), (inner, n) = a.shape, b.shape
    if k != inner:
        raise RuntimeError(f"mat_a and mat_b shapes cannot be multiplied ({m}x{k} and {inner}x{n})")
    if (
        a.dtype in _FLOAT8
        and b.dtype in _FLOAT8
        and scale_a.dtype == scale_b.dtype == torch.float32
    ):
        if scale_a.numel() == scale_b.numel() == 1:
            return _TENSOR_WISE
        if (scale_a.shape, scale_b.shape) == ((m, 1), (1, n)):
            return _ROW_WISE
    raise dtype_refusal(
        "Invalid scaling configuration. The matrices must be float8, and their float32 scales single "
        f"or of shapes ({m}, 1) and (1, {n}). Got {a.dtype} and {b.dtype}, with {scale_a.dtype} "
        f"{tuple(scale_a.shape)} and {scale_b.dtype} {tuple(scale_b.shape)}.",
        lambda ones: private.scaled_mm(ones[None], ones[None], ones, ones),
        torch.float32,
    )


def _as_batch(matrix: View) -> View:
    return matrix.shaped((1, *matrix.sizes), (0, *matrix.strides))


@kernel("_scaled_mm", "_scaled_mm.out")
def _scaled_mm(
    self: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """As on the CPU, `scale_result` is checked but not applied."""
    is_single = _scaling_of(self, mat2, scale_a, scale_b) == _TENSOR_WISE
    device = same_device(self, mat2, scale_a, scale_b, bias, scale_result, out)
    shape = (self.shape[0], mat2.shape[1])
    if scale_result is not None and (scale_result.numel(), scale_result.dtype) != (
        1,
        torch.float32,
    ):
        raise RuntimeError("scale_result must be a float scalar")
    if bias is not None and bias.numel() != shape[1]:
        raise RuntimeError(f"Bias must be size {shape[1]} but got {bias.numel()}")
    if out is not None:
        if out_dtype not in (None, out.dtype):
            raise ValueError("out_dtype must match output matrix type")
        writable(out, scale_a, scale_b, bias)

    a, b = view_of(self), view_of(mat2)
    unscaled = scratch(a.device, shape, FLOAT32)
    matmul(_as_batch(unscaled), _as_batch(a), _as_batch(b))
    terms = [
        unscaled,
        *(view_of(scale.reshape(()) if is_single else scale) for scale in (scale_a, scale_b)),
    ]
    if bias is not None:
        terms.append(view_of(bias.reshape(-1)))
    out = output(out, shape, out_dtype or self.dtype, device)
    expression = "a * b * c" if bias is None else "a * b * c + d"
    apply(Formula(expression, (FLOAT32,) * len(terms), FLOAT32, FLOAT32), view_of(out), terms)
    return out


@kernel("_scaled_mm_v2", "_scaled_mm_v2.out")
def _scaled_mm_v2(
    self: Tensor,
    mat2: Tensor,
    scale_a: Sequence[Tensor],
    recipe_a: Sequence[int],
    swizzle_a: Sequence[int],
    scale_b: Sequence[Tensor],
    recipe_b: Sequence[int],
    swizzle_b: Sequence[int],
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    if not len(scale_a) == len(scale_b) == 1 or list(contraction_dim) not in ([], [1, 0], [-1, -2]):
        raise ValueError("Invalid scaling configuration. Give one scale for each of mat_a @ mat_b.")
    allowed = [[_scaling_of(self, mat2, scale_a[0], scale_b[0])]]
    if self.shape[0] == mat2.shape[1] == 1:
        allowed.append([_ROW_WISE])
    if recipe_a != recipe_b or recipe_a not in allowed:
        raise ValueError("Invalid scaling configuration. Both must be TensorWise, or both RowWise.")
    if recipe_a == [_ROW_WISE] and not scale_a[0].stride(1) == scale_b[0].stride(1) == 1:
        raise ValueError("Row-wise scales must have stride 1 along their second dimension.")
    if not self.shape[1]:
        bias = None  # this form alone gives zeros on the CPU
    return _scaled_mm(self, mat2, scale_a[0], scale_b[0], bias, None, out_dtype, out=out)
