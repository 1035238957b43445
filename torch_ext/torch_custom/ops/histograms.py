"""Counting values into bins."""

import math

import torch
from torch import Tensor

from custom_backend.dtypes import UINT64
from custom_backend.kernels import tally
from custom_backend.kernels.copy import apart_from
from custom_backend.kernels.reduce import Fold
from torch_custom._memory import view_of
from torch_custom.ops import _checks
from torch_custom.ops._reductions import (
    FLOATS,
    INTEGERS,
    axes_of,
    fold_into,
    read_numbers,
    require_dtype,
    result_for,
)
from torch_custom.ops._registry import kernel


@kernel("bincount")
def bincount(self: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    _checks.same_device(self, weights)
    require_dtype("bincount", self.dtype, INTEGERS)
    if minlength < 0:
        raise RuntimeError("minlength should be >= 0")
    if self.shape == (0,):
        return self.new_zeros(minlength, dtype=torch.int64)
    # Without a sign, a negative value is the largest, so one pass finds both.
    source, largest = view_of(self), self.new_empty((), dtype=torch.int64)
    fold_into(largest, Fold("amax", UINT64, (UINT64,)), [source], axes_of(self, None, False))
    bins = int(read_numbers(largest)[0]) + 1
    if self.dim() != 1 or bins <= 0:
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
    if bins == 2**63:
        raise RuntimeError("maximum value of input overflowed, it should be < 9223372036854775807")
    bins = max(bins, minlength)
    if weights is None:
        out = self.new_empty(bins, dtype=torch.int64)
        tally.count_integers(view_of(out), source)
        return out
    if weights.shape != self.shape:
        raise RuntimeError("weights should be 1-d and have the same length as input")
    weights = weights if weights.dtype == torch.float32 else weights.double()
    return weights.new_zeros(bins).index_add_(0, self.long(), weights)


def _histc_range(self: Tensor, low: float, high: float) -> tuple[float, float]:
    if low == high and self.numel():
        low, high = read_numbers(*self.aminmax())
    if low == high:
        low, high = low - 1, high + 1
    if not (math.isfinite(low) and math.isfinite(high)):
        raise RuntimeError(f"torch.histc: range of [{low}, {high}] is not finite")
    if low > high:
        raise RuntimeError("torch.histc: max must be larger than min")
    if not self.is_floating_point():
        return max(int(low), -(2**63)), min(int(high), 2**63 - 1)
    if self.element_size() == 2:
        low, high = torch.tensor([low, high], dtype=self.dtype, device="cpu").tolist()
    return low, high


@kernel("histc", "histc.out", replay=True)
def histc(
    self: Tensor, bins: int = 100, min: float = 0, max: float = 0, *, out: Tensor | None = None
) -> Tensor:
    """Integers are accepted, as on CUDA: libraries pass them to every device but the CPU."""
    require_dtype("histc", self.dtype, (*FLOATS, *INTEGERS))
    if bins <= 0:
        raise RuntimeError(f"torch.histc: bins must be > 0, but got {bins}")
    low, high = _histc_range(self, min, max)
    source, out = view_of(self), result_for(self, (bins,), self.dtype, out)
    target = view_of(out)
    tally.count_in_even_bins(target, apart_from(target, source), low, high)
    return out
