"""From sequences to a padded batch, and back."""

import math

import torch
from torch import Tensor

from custom_backend.kernels.core.bounds import CheckedOp
from custom_backend.kernels.core.transfers import read_sizes
from custom_backend.kernels.indexing.offsets import OffsetRules
from custom_backend.kernels.jagged import padding
from torch_custom._device.memory import view_of
from torch_custom._dispatch.placement import same_device
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core.dtypes import INTEGERS
from torch_custom.ops.core.scalars import element_on
from torch_custom.ops.jagged._offsets import WITHIN, bounds_of, sequence_count


def _only_offsets(op: str, offsets: list[Tensor], tensor: Tensor, least_rank: int) -> Tensor:
    if len(offsets) != 1:
        raise RuntimeError(f"{op}(): only a single jagged dim is supported")
    if tensor.dim() < least_rank:
        raise RuntimeError(f"{op}(): expected at least {least_rank} dimensions, not {tensor.dim()}")
    same_device(tensor, offsets[0])
    return offsets[0]


def _saturated(value: float, dtype: torch.dtype) -> float:
    """PyTorch pads integers with an infinity, to mean their extreme."""
    if dtype not in INTEGERS or math.isnan(value):
        return value
    return min(max(value, torch.iinfo(dtype).min), torch.iinfo(dtype).max)


@kernel("_jagged_to_padded_dense_forward", sizes=["max_lengths"])
def pad(
    values: Tensor, offsets: list[Tensor], max_lengths: list[int], padding_value: float = 0.0
) -> Tensor:
    op = "aten::_jagged_to_padded_dense_forward"
    given = _only_offsets(op, offsets, values, 1)
    if len(max_lengths) != 1:
        raise RuntimeError(f"{op}(): only a single jagged dim is supported")
    rows, *inner = values.shape
    padded = values.new_empty(sequence_count(given), max_lengths[0], *inner)
    if padded.numel():
        target, width = view_of(padded.view(*padded.shape[:2], -1)), math.prod(inner)
        source = view_of(values.reshape(rows, width))
        element = element_on(target.device, _saturated(padding_value, values.dtype), values.dtype)
        with target.device.lock, CheckedOp(target.device, op) as check:
            bounds = bounds_of(check, WITHIN, given, rows)
            padding.pad(target, source, bounds, element, check.flag)
    return padded


@kernel("_padded_dense_to_jagged_forward", sizes=["total_L"])
def unpad(dense: Tensor, offsets: list[Tensor], total_L: int | None = None) -> Tensor:
    op = "aten::_padded_dense_to_jagged_forward"
    given = _only_offsets(op, offsets, dense, 2)
    rows = (
        read_sizes(view_of(given[-1:].to(torch.int64).clone()))[0] if total_L is None else total_L
    )
    return rows_of(op, WITHIN._replace(ends_at_total=True), dense, given, rows)


def rows_of(op: str, rules: OffsetRules, padded: Tensor, offsets: Tensor, rows: int) -> Tensor:
    count, length, *inner = padded.shape
    if sequence_count(offsets) != count:
        raise RuntimeError(f"{op}(): {offsets.numel()} offsets do not make {count} sequences")
    values = padded.new_empty(rows, *inner)
    if values.numel():
        target = view_of(values.view(rows, -1))
        source = view_of(padded.reshape(count, length, math.prod(inner)))
        with target.device.lock, CheckedOp(target.device, op) as check:
            padding.unpad(
                target, source, bounds_of(check, rules, offsets, rows, length), check.flag
            )
    return values
