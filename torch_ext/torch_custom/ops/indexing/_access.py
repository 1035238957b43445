"""Reading and writing through checked indices: what every indexing op comes down to."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from custom_backend.kernels.copy.copy import apart_from, copy
from custom_backend.kernels.core.bounds import BoundsCheck, CheckedOp, ErrorSpec
from custom_backend.kernels.indexing import whole_table
from custom_backend.kernels.indexing.combine import Combine
from custom_backend.kernels.indexing.gather import gather, gather_checking
from custom_backend.kernels.indexing.indices import Axis, Slots, resolve
from custom_backend.kernels.indexing.scatter import scatter, scatter_serially
from custom_backend.runtime.buffer import Buffer
from custom_backend.view import Ints, View, may_overlap_itself
from torch_custom._compat.private import share_storage
from torch_custom._device.memory import DTYPES, view_of
from torch_custom._dispatch.outputs import check_out, output
from torch_custom._dispatch.placement import no_overlap, same_device
from torch_custom.ops.core import checks
from torch_custom.ops.core.scalars import element_on, identity_of

OUT_OF_RANGE = ErrorSpec(IndexError, "index out of range in self")


def out_of_bounds(exception: type[Exception], dim: int, prefix: str = "") -> ErrorSpec:
    return ErrorSpec(
        exception,
        f"{prefix}index {{value}} is out of bounds for dimension {dim} with size {{size}}",
    )


def size_along(tensor: Tensor, dim: int) -> int:
    """A 0-dim tensor is indexed as if it had one element along dimension 0."""
    return tensor.shape[dim] if tensor.dim() else 1


def at_least_1d(view: View) -> View:
    return view if view.sizes else view.shaped((1,), (1,))


def spread_along(index: Tensor, shape: Ints, dim: int) -> View:
    """A 1-D index, broadcast to `shape` so that it changes only along `dim`."""
    view = at_least_1d(view_of(index))
    return view.shaped(shape, [view.strides[0] if d == dim else 0 for d in range(len(shape))])


def check_along(
    index: Tensor, shape: Ints, dim: int, size: int, error_spec: ErrorSpec
) -> BoundsCheck:
    return BoundsCheck(spread_along(index, shape, dim), 0, size, error_spec, slice(dim, dim + 1))


def table_along(tensor: Tensor, shape: Ints, dim: int) -> tuple[View, int]:
    """The tensor as gather and scatter take it, and the stride that the index multiplies."""
    view = at_least_1d(view_of(tensor))
    strides = [0 if d == dim else stride for d, stride in enumerate(view.strides)]
    return view.shaped(shape, strides), view.strides[dim]


def read(
    op: str,
    self: Tensor,
    table: View,
    axes: Sequence[Axis] | Callable[[CheckedOp], Slots],
    shape: Ints,
    out: Tensor | None,
    strides: Ints | None = None,
) -> Tensor:
    """Gather `table`, a view of `self`, into a result of `shape`, or its 1-D form if that is ().

    `axes` may be a function that checks the indices and makes the slots itself.
    """
    if not table.numel:
        return output(out, shape, self.dtype, self.device, strides)
    with table.device.lock, CheckedOp(table.device, op) as check:
        if out is None and not callable(axes) and len(axes) == 1:
            result = output(None, shape, self.dtype, self.device, strides)
            gather_checking(at_least_1d(view_of(result)), table, axes[0], check)
            return result
        slots = axes(check) if callable(axes) else resolve(check, axes)
        check.conclude()
        if out is not None and share_storage(out, self):  # read it all before writing any
            staged = torch.empty(shape, dtype=self.dtype, device=self.device)
            gather(at_least_1d(view_of(staged)), table, slots, check.flag)
            copy(view_of(output(out, shape, self.dtype, self.device)), view_of(staged), check.flag)
            return out
        result = output(out, shape, self.dtype, self.device, strides)
        gather(
            at_least_1d(view_of(result)), table, slots, check.flag, keep_on_error=out is not None
        )
        return result


def write(
    target: Tensor,
    table: View,
    slots: Slots,
    values: View,
    combine: Combine,
    status: Buffer,
    distinct: bool = False,
) -> None:
    """Scatter `values`, which must not overlap it, into `table`, a view of `target`."""
    if not may_overlap_itself(tuple(target.shape), target.stride()):
        scatter(table, slots, values, combine, status, distinct)
    elif combine.name == "mean":
        raise RuntimeError("A mean cannot be written to a tensor whose elements share memory.")
    else:
        scatter_serially(table, slots, values, combine, status)


def values_for(target: Tensor, values: Tensor | View) -> View:
    """`values`, safe to read while `target` is written."""
    return apart_from(view_of(target), values if isinstance(values, View) else view_of(values))


def check_combinable(op: str, combine: Combine, dtype: torch.dtype) -> None:
    refused = {"amax": ("complex",), "amin": ("complex",), "mean": ("bool",)}.get(combine.name, ())
    if combine.name != "assign" and DTYPES[dtype].kind in ("opaque", *refused):
        raise checks.unsupported(op, dtype)


class Update(NamedTuple):
    """A write along one dimension. `positions` and `values` have one shape, of at least one dimension."""

    op: str
    dim: int
    positions: View
    values: View
    error_spec: ErrorSpec
    combine: Combine = Combine()
    include_self: bool = True
    wraps: bool = False
    first_check: BoundsCheck | None = None  # a looser check whose error takes precedence
    is_local: bool = False  # neighbouring positions write to nearby elements
    has_vector: bool = False  # `positions` is a 1-D index, spread along `dim`


def update(self: Tensor, change: Update, out: Tensor | None) -> Tensor:
    """`self` with the change, as a new tensor, in `out`, or in place if `out` is `self`."""
    device, shape = change.positions.device, change.positions.sizes
    if out is not self:
        check_out(out, self.dtype)
        if out is not None:
            same_device(self, out)
            no_overlap(out, self, in_step=True)
    with device.lock, CheckedOp(device, change.op) as check:
        slots = None
        if change.positions.numel:
            check_combinable(change.op, change.combine, self.dtype)
            if change.first_check:
                check.require(change.first_check)
            size = size_along(self, change.dim)
            dims = slice(change.dim, change.dim + 1) if change.has_vector else slice(None)
            bounds_check = BoundsCheck(
                change.positions, -size if change.wraps else 0, size, change.error_spec, dims
            )
            slots = resolve(check, [Axis(bounds_check, 1)])
            check.conclude()

        target = output(out, tuple(self.shape), self.dtype, self.device)
        values = values_for(target, change.values)
        if target is not self:
            status = check.flag if slots and out is not None else None
            copy(view_of(target), apart_from(view_of(target), view_of(self), in_step=True), status)
        if slots:
            table, stride = table_along(target, shape, change.dim)
            slots = slots._replace(stride=stride, are_local=change.is_local)
            if not change.include_self:
                identity = element_on(
                    device, identity_of(change.combine.name, self.dtype), self.dtype
                )
                write(target, table, slots, identity.expanded(shape), Combine(), check.flag)
            combine = change.combine._replace(counts_old=change.include_self)
            whole = at_least_1d(view_of(target))
            if whole_table.suits(whole, values, combine):
                whole_table.scatter_in_passes(whole, change.dim, slots, values, combine, check.flag)
            else:
                write(target, table, slots, values, combine, check.flag)
    return target
