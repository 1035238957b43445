"""Fourier transforms, one dimension after another."""

import math

import torch
from torch import Tensor

from custom_backend.kernels.core.lines import with_last
from custom_backend.kernels.fft.fft import transform
from custom_backend.view import Ints, strides_in_order
from torch_custom._device.memory import view_of
from torch_custom._dispatch.outputs import check_out, output
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core import checks
from torch_custom.ops.core.dtypes import COMPLEX, require_dtype

_SCALE_POWERS = (0, -0.5, -1)  # of the length, for each of PyTorch's normalisations


def _wrapped(signal: Tensor, dims: list[int], least: int = 0) -> list[int]:
    wrapped = [checks.wrap_dim(dim, signal.dim()) for dim in dims]
    if len(set(wrapped)) < max(len(dims), least) or len(dims) > signal.dim():
        raise RuntimeError(f"fft: {dims} are not distinct dimensions of shape {list(signal.shape)}")
    return wrapped


def _scale(signal: Tensor, dims: list[int], normalization: int) -> float:
    if not 0 <= normalization < len(_SCALE_POWERS):
        raise RuntimeError(f"fft: Unsupported normalization type {normalization}")
    return max(math.prod(signal.shape[dim] for dim in dims), 1) ** _SCALE_POWERS[normalization]


def _transform(
    out: Tensor, source: Tensor, dims: list[int], is_forward: bool, scale: float
) -> None:
    """The last of `dims` leads from `source` to `out`, and the others follow in place."""
    if not (out.numel() and source.numel()):
        out.zero_()
        return
    for dim in reversed(dims):
        lines = with_last(view_of(out), dim)
        before = with_last(view_of(source), dim) if dim == dims[-1] else lines
        transform(lines, before, is_forward, scale if dim == dims[0] else 1)


def _laid_out(shape: Ints, strides: Ints, dims: list[int], keeps_last: bool = False) -> Ints:
    """The CPU's strides: the batch outermost, and both it and `dims` in the order of the input's."""
    batch = [dim for dim in range(len(shape)) if dim not in dims]
    free, last = (dims[:-1], dims[-1:]) if keeps_last else (dims, [])
    order = [dim for group in (batch, free) for dim in sorted(group, key=lambda d: -strides[d])]
    return strides_in_order(shape, order + last)


def _delivered(result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    check_out(out, result.dtype)
    return output(out, tuple(result.shape), out.dtype, out.device).copy_(result)


@kernel("_fft_c2c", "_fft_c2c.out")
def complex_to_complex(
    self: Tensor, dim: list[int], normalization: int, forward: bool, *, out: Tensor | None = None
) -> Tensor:
    require_dtype("fft", self.dtype, COMPLEX)
    dims = _wrapped(self, dim)
    if not dims:
        return _delivered(self.clone(), out)
    result = self.new_empty_strided(self.shape, _laid_out(tuple(self.shape), self.stride(), dims))
    _transform(result, self, dims, forward, _scale(self, dims, normalization))
    return _delivered(result, out)


@kernel("_fft_r2c", "_fft_r2c.out")
def real_to_complex(
    self: Tensor, dim: list[int], normalization: int, onesided: bool, *, out: Tensor | None = None
) -> Tensor:
    require_dtype("fft", self.dtype, (torch.float32, torch.float64))
    *outer, last = dims = _wrapped(self, dim, least=1)
    length, kept = self.shape[last], self.shape[last] // 2 + 1
    shape = (*self.shape[:last], kept if onesided else length, *self.shape[last + 1 :])
    strides = _laid_out(shape, self.stride(), dims, keeps_last=True)
    result = self.new_empty_strided(shape, strides, dtype=self.dtype.to_complex())
    half = result.narrow(last, 0, min(kept, shape[last]))
    _transform(half, self, dims, True, _scale(self, dims, normalization))
    if shape[last] > kept:
        # The other frequencies are the conjugates of their mirror images, in every dimension.
        mirrored = half.narrow(last, 1, length - kept).flip(dims)
        mirrored = mirrored.roll([1] * len(outer), outer) if outer else mirrored
        torch.conj_physical(mirrored, out=result.narrow(last, kept, length - kept))
    return _delivered(result, out)


@kernel("_fft_c2r", "_fft_c2r.out")
def complex_to_real(
    self: Tensor,
    dim: list[int],
    normalization: int,
    last_dim_size: int,
    *,
    out: Tensor | None = None,
) -> Tensor:
    require_dtype("fft", self.dtype, COMPLEX)
    *outer, last = dims = _wrapped(self, dim, least=1)
    half = self.narrow(last, 0, last_dim_size // 2 + 1)
    half = complex_to_complex(half, outer, 0, forward=False) if outer else half
    shape = (*self.shape[:last], last_dim_size, *self.shape[last + 1 :])
    strides = _laid_out(shape, half.stride(), [last])
    result = self.new_empty_strided(shape, strides, dtype=self.dtype.to_real())
    _transform(result, half, [last], False, _scale(result, dims, normalization))
    return _delivered(result, out)
