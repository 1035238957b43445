"""`x[indices]` and `x[indices] = values`."""

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor

from custom_backend.dtypes import INT64
from custom_backend.kernels.core.bounds import BoundsCheck, CheckedOp
from custom_backend.kernels.indexing.combine import Combine
from custom_backend.kernels.indexing.indices import Axis, Slots, resolve
from custom_backend.kernels.indexing.masks import Selection
from custom_backend.view import Ints, View, scratch, span
from torch_custom._device.memory import view_of
from torch_custom._dispatch.notices import warn
from torch_custom._dispatch.outputs import check_out, strides_following
from torch_custom._dispatch.placement import no_overlap, same_device, warn_if_expanded
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core import checks
from torch_custom.ops.core.scalars import element_on
from torch_custom.ops.indexing import _access, masks

_MASK_DTYPES = (torch.bool, torch.uint8)


class _Index(NamedTuple):
    tensor: Tensor
    dims: range  # those of the indexed tensor that it stands for

    @property
    def is_mask(self) -> bool:
        return self.tensor.dtype in _MASK_DTYPES


class _Indexing(NamedTuple):
    table: View  # has the result's shape
    axes: list[Axis]
    only_a_mask: bool  # then the one axis is in range and has no repeats

    def slots(self, check: CheckedOp) -> Slots:
        if self.only_a_mask:
            bounds_check, stride = self.axes[0]
            return Slots(bounds_check.values, bounds_check.size, stride)
        return resolve(check, self.axes)


def _parse(self: Tensor, indices: Sequence[Tensor | None]) -> list[_Index]:
    too_many = f"too many indices for tensor of dimension {self.dim()} (got {{}})"
    if len(indices) > self.dim():
        raise IndexError(too_many.format(len(indices)))
    parsed, dim = [], 0
    for tensor in indices:
        if tensor is None:
            dim += 1
            continue
        if tensor.dtype not in _MASK_DTYPES + checks.INDEX_DTYPES:
            raise IndexError("tensors used as indices must be long, int, byte or bool tensors")
        if not tensor.is_cpu and tensor.device != self.device:
            raise RuntimeError(
                f"indices should be either on cpu or on the same device as the indexed tensor ({self.device})"
            )
        index = _Index(
            tensor, range(dim, dim + (tensor.dim() if tensor.dtype in _MASK_DTYPES else 1))
        )
        dim = index.dims.stop
        if dim > self.dim():
            raise IndexError(too_many.format(dim))
        if index.is_mask:
            _check_mask(self, index)
        if index.dims:
            parsed.append(index._replace(tensor=tensor.to(self.device)))
    if not parsed:
        raise IndexError("at least one index must be provided")
    return parsed


def _check_mask(self: Tensor, mask: _Index) -> None:
    if mask.tensor.dtype == torch.uint8:
        warn(
            "indexing with dtype torch.uint8 is now deprecated, please use a dtype torch.bool instead."
        )
    for own, dim in enumerate(mask.dims):
        if mask.tensor.shape[own] != self.shape[dim]:
            raise IndexError(
                f"The shape of the mask {list(mask.tensor.shape)} at index {own} does not match "
                f"the shape of the indexed tensor {list(self.shape)} at index {dim}"
            )


def _axis(whole: View, index: _Index, number: int) -> Axis:
    """A mask becomes one index: the offsets of its set positions."""
    sizes, strides = (
        tuple(layout[dim] for dim in index.dims) for layout in (whole.sizes, whole.strides)
    )
    error_spec = _access.out_of_bounds(IndexError, number)
    if not index.is_mask:
        return Axis(BoundsCheck(view_of(index.tensor), -sizes[0], sizes[0], error_spec), strides[0])
    unit = gcd(*strides) or 1
    steps = tuple(stride // unit for stride in strides)
    selection = Selection(view_of(index.tensor))
    offsets = scratch(whole.device, [selection.read_total()], INT64)
    selection.addresses(offsets, steps)
    return Axis(BoundsCheck(offsets, 0, span(sizes, steps), error_spec), unit)


def _resolve_indexing(self: Tensor, indices: list[_Index]) -> _Indexing:
    whole = view_of(self)
    indexed = [dim for index in indices for dim in index.dims]
    # The CPU's messages number the indexed dimensions, not the tensor's.
    axes = [_axis(whole, index, indexed.index(index.dims[0])) for index in indices]
    shapes = [axis.bounds_check.values.sizes for axis in axes]
    try:
        picked = checks.broadcast_shapes(*shapes)
    except RuntimeError:
        listed = (
            str(list(shape))
            for shape, index in zip(shapes, indices, strict=True)
            for _ in index.dims
        )
        raise IndexError(
            "shape mismatch: indexing tensors could not be broadcast together with shapes "
            + ", ".join(listed)
        ) from None
    if 0 not in picked and any(self.shape[dim] == 0 for dim in indexed):
        raise IndexError("index is out of bounds for dimension with size 0")

    # The picked dimensions replace adjacent indexed ones where they stood, and separated ones in front.
    place = indexed[0] if indexed[-1] - indexed[0] == len(indexed) - 1 else 0
    others = [dim for dim in range(self.dim()) if dim not in indexed]

    def around(middle: Ints, outside: Ints) -> Ints:
        kept = tuple(outside[dim] for dim in others)
        return kept[:place] + middle + kept[place:]

    shape = around(picked, whole.sizes)
    for number, (bounds_check, stride) in enumerate(axes):
        strides = around(bounds_check.values.expanded(picked).strides, (0,) * self.dim())
        values = _access.at_least_1d(bounds_check.values.shaped(shape, strides))
        end = place + len(picked)
        own_dims = slice(end - len(bounds_check.values.sizes), end)
        axes[number] = Axis(bounds_check._replace(values=values, index_dims=own_dims), stride)
    table = whole.shaped(shape, around((0,) * len(picked), whole.strides))
    return _Indexing(table, axes, only_a_mask=len(indices) == 1 and indices[0].is_mask)


@kernel("index.Tensor", "index.Tensor_out", transfers=["indices"])
def index(self: Tensor, indices: list[Tensor | None], *, out: Tensor | None = None) -> Tensor:
    parsed = _parse(self, indices)
    check_out(out, self.dtype, self, *(index.tensor for index in parsed))
    if parsed[0].is_mask and len(parsed[0].dims) == self.dim():
        return masks.select(self, parsed[0].tensor, out)
    indexing = _resolve_indexing(self, parsed)
    shape = indexing.table.sizes
    layouts = (axis.bounds_check.values.strides[: len(shape)] for axis in indexing.axes)
    strides = strides_following(shape, indexing.table.strides, *layouts)
    axes = indexing.slots if indexing.only_a_mask else indexing.axes
    return _access.read(
        "aten::index", self, _access.at_least_1d(indexing.table), axes, shape, out, strides
    )


@kernel("_index_put_impl_", transfers=["indices"])
def index_put_(
    self: Tensor,
    indices: list[Tensor | None],
    values: Tensor,
    accumulate: bool = False,
    unsafe: bool = False,
) -> Tensor:
    """Indices are checked even when `unsafe` offers to skip that."""
    if all(entry is None for entry in indices):
        raise RuntimeError("index_put: at least one index must be provided")
    parsed = _parse(self, indices)
    is_cpu_scalar = values.is_cpu and values.dim() == 0
    if not is_cpu_scalar:
        same_device(self, values)
    if len(parsed) == 1 and parsed[0].is_mask and values.numel() == 1 and not accumulate:
        mask, dims = parsed[0]
        mask = mask.view(mask.shape + (1,) * (self.dim() - dims.stop))
        return masks.masked_fill_(self, mask, values.reshape(()))

    warn_if_expanded("index_put_", self)
    no_overlap(self, values, *(index.tensor for index in parsed))
    indexing = _resolve_indexing(self, parsed)
    if not checks.expands_to(values.shape, indexing.table.sizes):
        raise RuntimeError(
            f"shape mismatch: value tensor of shape {list(values.shape)} cannot be broadcast to "
            f"indexing result of shape {list(indexing.table.sizes)}"
        )
    if values.dtype != self.dtype:
        raise RuntimeError(
            f"Index put requires the source and destination dtypes match, got "
            f"{checks.type_name(self.dtype)} for the destination and "
            f"{checks.type_name(values.dtype)} for the source."
        )
    table = _access.at_least_1d(indexing.table)
    if table.numel:
        combine = Combine("sum" if accumulate else "assign")
        _access.check_combinable("index_put", combine, self.dtype)
        source = element_on(table.device, values, self.dtype) if is_cpu_scalar else view_of(values)
        source = _access.values_for(self, source).expanded(table.sizes)
        with table.device.lock, CheckedOp(table.device, "aten::index_put_") as check:
            slots = indexing.slots(check)
            check.conclude()
            _access.write(
                self, table, slots, source, combine, check.flag, distinct=indexing.only_a_mask
            )
    return self
