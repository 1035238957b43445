"""Copies, fills, concatenation and reading one element."""

import torch
from torch import Tensor

from custom_backend.kernels.copy.copy import fill, fill_zero
from custom_backend.kernels.core import transfers
from torch_custom._compat import private
from torch_custom._device.memory import host_bytes, view_of
from torch_custom._device.transfer import move
from torch_custom._dispatch.notices import warn
from torch_custom._dispatch.placement import is_same_view, writable
from torch_custom._dispatch.registration import kernel
from torch_custom._shim import library as shim
from torch_custom.ops.core import checks
from torch_custom.ops.core.scalars import Number, element_bytes, plain


@kernel("copy_", transfers=["self", "src"])
def copy_(self: Tensor, src: Tensor | Number, non_blocking: bool = False) -> Tensor:
    if not isinstance(src, Tensor):
        src = shim.wrapped_number(src)
    if private.is_zero_tensor(self):
        raise RuntimeError(
            "ZeroTensors are immutable. Please materialize the tensor using `.clone()`."
        )
    if is_same_view(self, src):
        return self
    checks.broadcasts_into(self, src)
    writable(self, src, in_step=True)
    if src.is_complex() and not self.is_complex() and self.dtype != torch.bool:
        warn("Casting complex values to real discards the imaginary part")
    move(self, src, non_blocking)
    return self


@kernel("_copy_from", transfers=["self"])
def _copy_from(self: Tensor, dst: Tensor, non_blocking: bool = False) -> Tensor:
    return copy_(dst, self, non_blocking)


@kernel("_copy_from_and_resize")
def _copy_from_and_resize(self: Tensor, dst: Tensor) -> Tensor:
    return copy_(dst.resize_(self.shape), self)


@kernel("_local_scalar_dense")
def _local_scalar_dense(self: Tensor) -> Number:
    if self.numel() == 0:
        raise RuntimeError("a Tensor with 0 elements cannot be converted to Scalar")
    host = torch.empty((), dtype=self.dtype, device="cpu")
    host_bytes(host)[:] = transfers.read_element(view_of(self), "scalar")
    return host.item()


@kernel("fill_.Scalar", parameters=["value"])
def fill_(self: Tensor, value: Number) -> Tensor:
    if self.numel() == 1 and self.dtype in (torch.float16, torch.bfloat16):
        # Only here does the CPU let a value overflow, to infinity.
        value = torch.scalar_tensor(plain(value), dtype=self.dtype, device="cpu").item()
    fill(view_of(self), element_bytes(value, self.dtype))
    return self


@kernel("fill_.Tensor")
def fill_tensor_(self: Tensor, value: Tensor) -> Tensor:
    if value.dim():
        raise RuntimeError(
            f"fill_ only supports 0-dimension value tensor but got tensor with {value.dim()} dimensions."
        )
    if value.is_cpu:
        return fill_(self, value.item())
    move(self, value)
    return self


@kernel("zero_")
def zero_(self: Tensor) -> Tensor:
    fill_zero(view_of(self))
    return self
