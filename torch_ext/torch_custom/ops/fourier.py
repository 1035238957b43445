"""Fourier transforms. Those of real signals go through complex ones."""

import math

import torch
from torch import Tensor

from custom_backend.kernels.fourier import radices, transform
from torch_custom._memory import view_of
from torch_custom.ops import _checks
from torch_custom.ops._outputs import check_out, output
from torch_custom.ops._registry import kernel

_SCALE_POWERS = (0, -0.5, -1)  # of the length, for each of PyTorch's normalisations


def _planes(signal: Tensor, dim: int) -> Tensor:
    return torch.view_as_real(signal).movedim((-1, dim), (0, 1))


def _along(signal: Tensor, dim: int, is_forward: bool) -> Tensor:
    if radices(signal.shape[dim]) is None:
        return _by_convolution(signal.movedim(dim, -1), is_forward).movedim(-1, dim)
    out = signal.new_empty(signal.shape)
    transform(view_of(_planes(out, dim)), view_of(_planes(signal, dim)), is_forward)
    return out


def _by_convolution(signal: Tensor, is_forward: bool) -> Tensor:
    """Bluestein's method: any length, from transforms whose length is a power of two."""
    length, last = signal.shape[-1], signal.dim() - 1
    padded = 1 << (2 * length - 2).bit_length()
    squares = torch.arange(length, device=signal.device).square() % (2 * length)
    angles = (squares - length).to(signal.real.dtype) * (
        math.pi / length * (-1 if is_forward else 1)
    )
    chirp = -torch.polar(
        torch.ones_like(angles), angles
    )  # small angles round less; the sign undoes the shift
    gap = chirp.new_zeros(padded - 2 * length + 1)
    response = _along(torch.cat([chirp, gap, chirp[1:].flip(0)]).conj_physical(), 0, True)
    spectrum = _along(torch.nn.functional.pad(signal * chirp, (0, padded - length)), last, True)
    return _along(spectrum * response, last, False)[..., :length] * (chirp / padded)


def _transformed(signal: Tensor, dims: list[int], normalization: int, is_forward: bool) -> Tensor:
    if signal.dtype not in (torch.complex64, torch.complex128):
        raise _checks.unsupported("fft", signal.dtype)
    for dim in dims if signal.numel() else ():
        signal = _along(signal, _checks.wrap_dim(dim, signal.dim()), is_forward)
    scale = max(math.prod(signal.shape[dim] for dim in dims), 1) ** _SCALE_POWERS[normalization]
    return signal * scale if scale != 1 or not dims else signal


def _delivered(result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result.contiguous()
    check_out(out, result.dtype)
    return output(out, tuple(result.shape), out.dtype, out.device).copy_(result)


@kernel("_fft_c2c", "_fft_c2c.out")
def complex_to_complex(
    self: Tensor, dim: list[int], normalization: int, forward: bool, *, out: Tensor | None = None
) -> Tensor:
    result = _transformed(self, dim, normalization, forward)
    return _delivered(result.clone() if result is self else result, out)


@kernel("_fft_r2c", "_fft_r2c.out")
def real_to_complex(
    self: Tensor, dim: list[int], normalization: int, onesided: bool, *, out: Tensor | None = None
) -> Tensor:
    if self.dtype not in (torch.float32, torch.float64):
        raise _checks.unsupported("fft", self.dtype)
    result = _transformed(self.to(self.dtype.to_complex()), dim, normalization, True)
    return _delivered(
        result.narrow(dim[-1], 0, self.shape[dim[-1]] // 2 + 1) if onesided else result, out
    )


@kernel("_fft_c2r", "_fft_c2r.out")
def complex_to_real(
    self: Tensor,
    dim: list[int],
    normalization: int,
    last_dim_size: int,
    *,
    out: Tensor | None = None,
) -> Tensor:
    *outer, last = dim
    half = _transformed(self, outer, normalization, False).narrow(last, 0, last_dim_size // 2 + 1)
    mirrored = half.narrow(last, 1, (last_dim_size - 1) // 2).flip(last).conj()
    whole = _transformed(torch.cat([half, mirrored], last), [last], normalization, False)
    return _delivered(whole.real.clone(memory_format=torch.contiguous_format), out)
