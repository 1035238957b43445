"""Reductions over consecutive segments of a dimension, as scatters."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_custom._dispatch.placement import same_device
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core import checks
from torch_custom.ops.core.assertions import require_none
from torch_custom.ops.core.dtypes import FLOATS, require_dtype
from torch_custom.ops.core.scalars import identity_of
from torch_custom.ops.core.segments import ids_of_positions

_REDUCTION_TYPES = {
    "sum": "sum",
    "mean": "sum",
    "prod": "prod",
    "max": "amax",
    "amax": "amax",
    "min": "amin",
    "amin": "amin",
}


class _Segments(NamedTuple):
    axis: int
    ids: Tensor  # for each element of the data; one in no segment has the id after the last
    lengths: Tensor  # broadcasts to the result

    def reduction_type(self, values: Tensor, reduction_type: str, start: float) -> Tensor:
        shape = list(values.shape)
        shape[self.axis] = self.lengths.shape[self.axis] + 1
        totals = values.new_full(shape, start).scatter_reduce_(
            self.axis, self.ids, values, reduction_type
        )
        return totals.narrow(self.axis, 0, shape[self.axis] - 1).contiguous()

    def spread(self, totals: Tensor) -> Tensor:
        """For each element, its segment's result, or zero."""
        shape = list(totals.shape)
        shape[self.axis] = 1
        return torch.cat([totals, totals.new_zeros(shape)], self.axis).gather(self.axis, self.ids)


def _segments(
    data: Tensor,
    reduce: str,
    lengths: Tensor | None,
    offsets: Tensor | None,
    axis: int,
    checks_total: bool,
) -> _Segments:
    given, axis = lengths if offsets is None else offsets, checks.wrap_dim(axis, data.dim())
    if given is None:
        raise RuntimeError("segment_reduce(): Either lengths or offsets must be defined.")
    if reduce not in _REDUCTION_TYPES:
        raise RuntimeError(
            f"reduce argument must be either sum, prod, mean, amax or amin, got {reduce}"
        )
    same_device(data, given)
    if data.dim() < given.dim() or axis != given.dim() - 1 or given.shape[:-1] != data.shape[:axis]:
        raise RuntimeError(
            "segment_reduce(): axis must be the last dimension of lengths or offsets, and those "
            "before it must match the data's"
        )
    require_dtype("segment_reduce", data.dtype, FLOATS)
    require_dtype("segment_reduce", given.dtype, checks.INDEX_DTYPES)
    size, bounds = data.shape[axis], given.long()
    if offsets is None:
        bounds = torch.cat([bounds.new_zeros(*bounds.shape[:-1], 1), bounds.cumsum(-1)], -1)
    if not bounds.shape[-1]:
        raise RuntimeError("segment_reduce(): offsets must not be empty")
    lengths = bounds.diff()
    broken = (lengths < 0).any() | (bounds < 0).any() | (bounds > size).any()
    if checks_total and offsets is None:
        broken |= (bounds[..., -1] != size).any()
    text = "segment_reduce(): lengths must not be negative, and must add up to data.size(axis)"
    require_none("aten::segment_reduce", broken, RuntimeError, text)

    ids = ids_of_positions(bounds[..., 1:], size)
    if offsets is not None:
        is_early = torch.arange(size, device=data.device) < bounds[..., :1]
        ids.masked_fill_(is_early, lengths.shape[-1])
    inner = (1,) * (data.dim() - given.dim())
    ids = ids.view(*ids.shape, *inner).expand(data.shape)
    return _Segments(axis, ids, lengths.view(*lengths.shape, *inner))


@kernel("segment_reduce")
def segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Tensor:
    if indices is not None:
        raise RuntimeError("segment_reduce(): indices based reduction is not supported yet.")
    segments, reduction_type = (
        _segments(data, reduce, lengths, offsets, axis, not unsafe),
        _REDUCTION_TYPES[reduce],
    )
    start = identity_of(reduction_type, data.dtype).real if initial is None else initial
    totals = segments.reduction_type(data, reduction_type, start)
    if reduce != "mean":
        return totals
    empty = math.nan if initial is None else totals
    return (totals / segments.lengths).where(segments.lengths > 0, empty).contiguous()


@kernel("_segment_reduce_backward")
def segment_reduce_backward(
    grad: Tensor,
    output: Tensor,
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    initial: float | None = None,
) -> Tensor:
    segments, reduction_type = (
        _segments(data, reduce, lengths, offsets, axis, False),
        _REDUCTION_TYPES[reduce],
    )
    if reduction_type == "sum":
        return segments.spread(grad / segments.lengths if reduce == "mean" else grad)
    if reduction_type == "prod":
        # A zero or a NaN cannot be divided out, so it gets the product of the others.
        is_zero, is_nan = data == 0, data.isnan()
        plain = ~(is_zero | is_nan)
        others = segments.reduction_type(
            data.where(plain, 1), "prod", 1 if initial is None else initial
        )
        others = segments.spread(others * grad)
        for mask, value in ((is_zero, 0), (is_nan, math.nan)):
            count = segments.spread(segments.reduction_type(mask.long(), "sum", 0))
            others = others.masked_fill(count > mask, value)
        return (segments.spread(grad * output) / data).where(plain, others)
    wins = (data == segments.spread(output)) | data.isnan()
    shares, ties = (
        segments.spread(grad),
        segments.spread(segments.reduction_type(wins.long(), "sum", 0)),
    )
    # Like the CPU, this shares out only a positive gradient among ties.
    return (shares / ties).where(shares > 0, shares).where(wins, 0)
