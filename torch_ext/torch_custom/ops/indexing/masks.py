"""Ops that a boolean mask drives."""

import torch
from torch import Tensor

from custom_backend.dtypes import BITS, BOOL
from custom_backend.kernels.copy.copy import apart_from, contiguous_copy
from custom_backend.kernels.core.bounds import BoundsCheck, CheckedOp, ErrorSpec
from custom_backend.kernels.indexing.indices import run_bounds_check
from custom_backend.kernels.indexing.masks import Selection
from custom_backend.kernels.pointwise.pointwise import Formula, apply
from custom_backend.view import Constant, View
from torch_custom._compat.private import share_storage
from torch_custom._device.memory import view_of
from torch_custom._dispatch.outputs import check_out, output
from torch_custom._dispatch.placement import (
    is_expanded,
    no_overlap,
    same_device,
    warn_if_expanded,
    writable,
)
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core import checks
from torch_custom.ops.core.scalars import Number, element_bytes, element_on

_SHORT_SOURCE = ErrorSpec(
    RuntimeError, "Number of elements of source < number of ones in mask", "number of ones"
)


def _check_mask(op: str, self: Tensor, mask: Tensor) -> None:
    if mask.dtype != torch.bool:
        name = "unsigned char" if mask.dtype == torch.uint8 else checks.type_name(mask.dtype)
        raise RuntimeError(f"{op} only supports boolean masks, but got mask with dtype {name}")
    checks.broadcasts_into(self, mask)


def _apart_from_out(tensor: Tensor, out: Tensor | None) -> View:
    """The final size of `out` is not known yet, so any shared storage calls for a copy."""
    view = view_of(tensor)
    return contiguous_copy(view) if out is not None and share_storage(out, tensor) else view


def select(self: Tensor, mask: Tensor, out: Tensor | None) -> Tensor:
    shape = checks.broadcast_shapes(tuple(mask.shape), tuple(self.shape))
    data, selection = (
        _apart_from_out(self, out),
        Selection(_apart_from_out(mask, out).expanded(shape)),
    )
    result = output(out, (selection.read_total(),), self.dtype, self.device)
    selection.select(view_of(result), data.expanded(shape))
    return result


@kernel("masked_select", "masked_select.out")
def masked_select(self: Tensor, mask: Tensor, *, out: Tensor | None = None) -> Tensor:
    same_device(self, mask)
    if mask.dtype != torch.bool:
        raise RuntimeError("masked_select: expected BoolTensor for mask")
    check_out(out, self.dtype, self, mask)
    return select(self, mask, out)


@kernel("nonzero", "nonzero.out")
def nonzero(self: Tensor, *, out: Tensor | None = None) -> Tensor:
    if out is not None and out.dtype != torch.int64:
        name = checks.type_name(out.dtype)
        raise RuntimeError(f"nonzero: Expected out tensor to have scalar type Long but got {name}")
    check_out(out, torch.int64, self)
    mask = (
        _apart_from_out(self, out)
        if self.dtype == torch.bool
        else contiguous_copy(view_of(self), BOOL)
    )
    selection, rank = Selection(mask), self.dim()
    count = selection.read_total()
    result = output(out, (count, rank), torch.int64, self.device, strides=(1, max(count, 1)))
    coordinates = view_of(result)
    row_stride, column_stride = coordinates.strides
    for dim in range(rank):
        column = coordinates.shaped([count], [row_stride], dim * column_stride)
        selection.addresses(column, tuple(int(d == dim) for d in range(rank)))
    return result


@kernel("masked_fill_.Scalar", "masked_fill_.Tensor", parameters=["value"])
def masked_fill_(self: Tensor, mask: Tensor, value: Number | Tensor) -> Tensor:
    if isinstance(value, Tensor) and value.dim():
        raise RuntimeError(
            f"masked_fill_ only supports a 0-dimensional value tensor, but got tensor with {value.dim()} dimension(s)."
        )
    if mask.is_cpu and mask.dim() == 0:
        mask = mask.to(self.device)
    on_device = value if isinstance(value, Tensor) and not value.is_cpu else None
    same_device(self, mask, on_device)
    _check_mask("masked_fill_", self, mask)
    warn_if_expanded("masked_fill_", self)
    no_overlap(self, mask, in_step=True)

    target, bits = view_of(self).bits(), BITS[self.element_size()]
    filler: View | Constant
    if on_device is not None:
        filler = element_on(target.device, on_device, self.dtype).bits()
    else:
        filler = Constant(
            element_bytes(value.item() if isinstance(value, Tensor) else value, self.dtype), bits
        )
    chosen = view_of(mask)
    if is_expanded(self):  # an element is filled if any position that shares it is set
        shared = [dim for dim, stride in enumerate(target.strides) if not stride]
        target, chosen = (
            target.unexpanded(),
            view_of(mask.expand(self.shape).any(shared, keepdim=True)),
        )
    formula = Formula("a ? b : c", (BOOL, bits, bits), bits, bits)
    apply(formula, target, [apart_from(target, chosen, in_step=True), filler, target])
    return self


@kernel("masked_scatter_")
def masked_scatter_(self: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    same_device(self, mask, source)
    writable(self)
    if self.dtype != source.dtype:
        raise RuntimeError(
            "masked_scatter: expected self and source to have same dtypes but got "
            f"{checks.type_name(self.dtype)} and {checks.type_name(source.dtype)}"
        )
    _check_mask("masked_scatter_", self, mask)
    target = view_of(self)
    if target.numel:
        packed = apart_from(target, view_of(source.reshape(-1)))
        with target.device.lock, CheckedOp(target.device, "aten::masked_scatter_") as check:
            selection = Selection(apart_from(target, view_of(mask)).expanded(target.sizes))
            run_bounds_check(
                check, BoundsCheck(selection.total, 0, packed.numel + 1, _SHORT_SOURCE)
            )
            check.conclude()
            selection.spread(target, packed, check.flag)
    return self
