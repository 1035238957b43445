"""take and put_, whose index counts a tensor's elements in row-major order."""

from functools import partial

import torch
from torch import Tensor

from custom_backend.kernels.core.bounds import BoundsCheck, CheckedOp, ErrorSpec
from custom_backend.kernels.indexing.combine import Combine
from custom_backend.kernels.indexing.indices import Axis, resolve_flat
from custom_backend.view import View
from torch_custom._device.memory import view_of
from torch_custom._dispatch.outputs import check_out
from torch_custom._dispatch.placement import same_device, writable
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core import checks
from torch_custom.ops.indexing import _access

_ELEMENTS_AN_INDEX = 8
_OUT_OF_RANGE = ErrorSpec(
    IndexError, "out of range: tried to access index {value} on a tensor of {size} elements."
)


def _table_and_check(
    op: str, self: Tensor, index: Tensor, if_empty: str
) -> tuple[View, BoundsCheck]:
    same_device(self, index)
    if index.dtype != torch.int64:
        raise RuntimeError(
            f"{op}(): Expected a long tensor for index, but got {checks.type_name(index.dtype)}"
        )
    if self.numel() == 0 and index.numel():
        raise IndexError(f"{op}(): {if_empty}")
    positions = _access.at_least_1d(view_of(index))
    table = view_of(self).shaped(positions.sizes, (0,) * len(positions.sizes))
    return table, BoundsCheck(positions, -self.numel(), self.numel(), _OUT_OF_RANGE)


@kernel("take", "take.out")
def take(self: Tensor, index: Tensor, *, out: Tensor | None = None) -> Tensor:
    if out is None and self.numel() <= _ELEMENTS_AN_INDEX * index.numel():
        self = self.contiguous()  # cheaper than dividing each index by the sizes
    table, bounds_check = _table_and_check(
        "take", self, index, "tried to take from an empty tensor"
    )
    check_out(out, self.dtype, self, index)
    unravel = partial(
        resolve_flat, bounds_check=bounds_check, sizes=tuple(self.shape), strides=self.stride()
    )
    axes = [Axis(bounds_check, 1)] if self.is_contiguous() else unravel
    return _access.read("aten::take", self, table, axes, tuple(index.shape), out)


@kernel("put_")
def put_(self: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    table, bounds_check = _table_and_check(
        "put_", self, index, "Tried to put elements into an empty tensor"
    )
    same_device(self, source)
    if source.dtype != self.dtype:
        raise RuntimeError(
            "put_(): self and source expected to have the same dtype, but got self.dtype = "
            f"{checks.type_name(self.dtype)} and source.dtype = {checks.type_name(source.dtype)}"
        )
    if source.numel() != index.numel():
        raise IndexError(
            "put_(): Expected source and index to have the same number of elements, but got "
            f"source.numel() = {source.numel()}, index.numel() = {index.numel()}"
        )
    writable(self, index, source)
    if table.numel:
        combine = Combine("sum" if accumulate else "assign")
        _access.check_combinable("put_", combine, self.dtype)
        values = _access.values_for(self, source.reshape(table.sizes))
        with table.device.lock, CheckedOp(table.device, "aten::put_") as check:
            slots = resolve_flat(check, bounds_check, tuple(self.shape), self.stride())
            check.conclude()
            _access.write(self, table, slots, values, combine, check.flag)
    return self
