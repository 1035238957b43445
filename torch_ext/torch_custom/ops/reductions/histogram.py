"""Counting values into bins."""

import math

import torch
from torch import Tensor

from custom_backend.dtypes import UINT64
from custom_backend.kernels.copy.copy import apart_from
from custom_backend.kernels.core.transfers import read_sizes
from custom_backend.kernels.reductions import histogram as histogram_kernels
from custom_backend.kernels.reductions.reduce import ReductionSpec
from torch_custom._device.memory import view_of
from torch_custom._dispatch.outputs import result_for
from torch_custom._dispatch.placement import same_device
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core.dtypes import FLOATS, INTEGERS, REALS, require_dtype
from torch_custom.ops.reductions._reduction import axes_of, read_numbers, reduce_into


@kernel("bincount")
def bincount(self: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    same_device(self, weights)
    require_dtype("bincount", self.dtype, INTEGERS)
    if minlength < 0:
        raise RuntimeError("minlength should be >= 0")
    if self.shape == (0,):
        return self.new_zeros(minlength, dtype=torch.int64)
    # Without a sign, a negative value is the largest, so one pass finds both.
    source, largest = view_of(self), self.new_empty((), dtype=torch.int64)
    reduce_into(
        largest, ReductionSpec("amax", UINT64, (UINT64,)), [source], axes_of(self, None, False)
    )
    bins = read_sizes(view_of(largest))[0] + 1
    if self.dim() != 1 or bins <= 0:
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
    if bins == 2**63:
        raise RuntimeError("maximum value of input overflowed, it should be < 9223372036854775807")
    bins = max(bins, minlength)
    if weights is None:
        out = self.new_empty(bins, dtype=torch.int64)
        histogram_kernels.count_integers(view_of(out), source)
        return out
    if weights.shape != self.shape:
        raise RuntimeError("weights should be 1-d and have the same length as input")
    weights = weights if weights.dtype == torch.float32 else weights.double()
    return weights.new_zeros(bins).index_add_(0, self.long(), weights)


def _around(value: float, margin: float, dtype: torch.dtype) -> tuple[float, float]:
    """A range for a single value, which stays open where the margin would be rounded away."""
    if dtype.is_floating_point and math.isfinite(value):
        limits = torch.finfo(dtype)
        margin = max(margin, math.ldexp(limits.eps, math.frexp(value)[1] - 1))
        return max(value - margin, limits.min), min(value + margin, limits.max)
    return value - margin, value + margin


def _histc_range(self: Tensor, low: float, high: float) -> tuple[float, float]:
    if low == high and self.numel():
        low, high = read_numbers(torch.stack(self.aminmax()))
    if low == high:
        low, high = _around(low, 1, self.dtype)
    if not (math.isfinite(low) and math.isfinite(high)):
        raise RuntimeError(f"torch.histc: range of [{low}, {high}] is not finite")
    if low > high:
        raise RuntimeError("torch.histc: max must be larger than min")
    if not self.is_floating_point():
        return max(int(low), -(2**63)), min(int(high), 2**63 - 1)
    if self.element_size() == 2:
        low, high = torch.tensor([low, high], dtype=self.dtype, device="cpu").tolist()
    return low, high


@kernel("histc", "histc.out")
def histc(
    self: Tensor, bins: int = 100, min: float = 0, max: float = 0, *, out: Tensor | None = None
) -> Tensor:
    """Integers are accepted, as on CUDA: libraries pass them to every device but the CPU."""
    require_dtype("histc", self.dtype, REALS)
    if bins <= 0:
        raise RuntimeError(f"torch.histc: bins must be > 0, but got {bins}")
    low, high = _histc_range(self, min, max)
    source, out = view_of(self), result_for(self, (bins,), self.dtype, out)
    target = view_of(out)
    histogram_kernels.count_in_even_bins(target, apart_from(target, source), low, high)
    return out


def _check_points(self: Tensor, bins: int, weight: Tensor | None) -> None:
    same_device(self, weight)
    if self.dim() < 2 or self.shape[-1] != bins:
        raise RuntimeError(
            "torch.histogramdd: input needs at least 2 dimensions, and bins for each coordinate, "
            f"but got shape {list(self.shape)} and {bins} sets of bins"
        )
    if weight is not None and (weight.dtype, weight.shape) != (self.dtype, self.shape[:-1]):
        raise RuntimeError(
            "torch.histogramdd: weight must have the input's dtype, and its shape excluding the "
            "innermost dimension"
        )
    require_dtype("histogramdd", self.dtype, FLOATS)


@kernel("_histogramdd_bin_edges")
def even_edges(
    self: Tensor,
    bins: list[int],
    *,
    range: list[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> list[Tensor]:
    _check_points(self, len(bins), weight)
    if range is None and self.numel():
        range = read_numbers(torch.stack(self.reshape(-1, len(bins)).aminmax(dim=0), 1))
    limits = [0.0, 1.0] * len(bins) if range is None else range
    if len(limits) != 2 * len(bins):
        raise RuntimeError(f"torch.histogramdd: range should have {2 * len(bins)} elements")
    edges = []
    for count, low, high in zip(bins, limits[::2], limits[1::2], strict=True):
        if not (math.isfinite(low) and math.isfinite(high) and low <= high):
            raise RuntimeError(f"torch.histogramdd: range [{low}, {high}] must be finite and rise")
        if count <= 0:
            raise RuntimeError(f"torch.histogram(): bins must be > 0, but got {count}")
        if low == high:
            low, high = _around(low, 0.5, self.dtype)
        edges.append(torch.linspace(low, high, count + 1, dtype=self.dtype, device=self.device))
    return edges


@kernel("_histogramdd_from_bin_tensors")
def count_between_edges(
    self: Tensor, bins: list[Tensor], *, weight: Tensor | None = None, density: bool = False
) -> Tensor:
    _check_points(self, len(bins), weight)
    if any(edges.dtype != self.dtype or edges.dim() != 1 or len(edges) < 2 for edges in bins):
        raise RuntimeError(
            "torch.histogramdd: each bins tensor must have the input's dtype, one dimension and at "
            "least two edges"
        )
    shape = [len(edges) - 1 for edges in bins]
    points, cells = self.flatten(0, -2), math.prod(shape)
    cell = points.new_zeros(len(points), dtype=torch.int64)
    inside = torch.ones_like(cell, dtype=torch.bool)
    for values, edges, count in zip(points.unbind(1), bins, shape, strict=True):
        inside &= (values >= edges[0]) & (values <= edges[-1])
        cell = cell * count + (torch.searchsorted(edges, values, right=True) - 1).clamp_(
            0, count - 1
        )
    cell = cell.where(inside, cells)
    if weight is None:
        counts = self.new_empty(shape)
        histogram_kernels.count_integers(view_of(counts.view(-1)), view_of(cell))
    else:
        counts = (
            self.new_zeros(cells + 1)
            .index_add_(0, cell, weight.reshape(-1))[:-1]
            .view(shape)
            .clone()
        )
    if density:
        counts /= counts.sum()
        for dim, edges in enumerate(bins):
            counts.movedim(dim, -1).div_(edges.diff())
    return counts


@kernel("_histogramdd_from_bin_cts")
def count_in_even_cells(
    self: Tensor,
    bins: list[int],
    *,
    range: list[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> Tensor:
    return count_between_edges(
        self, even_edges(self, bins, range=range), weight=weight, density=density
    )


@kernel(
    *(f"histogram.{name}" for name in ("bins_tensor", "bins_tensor_out", "bin_ct", "bin_ct_out"))
)
def histogram(
    self: Tensor,
    bins: Tensor | int = 100,
    *,
    range: list[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> tuple[Tensor, Tensor]:
    points, weight = self.reshape(-1, 1), None if weight is None else weight.reshape(-1)
    edges = bins.clone() if isinstance(bins, Tensor) else even_edges(points, [bins], range=range)[0]
    counts = count_between_edges(points, [edges], weight=weight, density=density)
    return counts, edges
