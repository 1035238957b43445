"""CPU stand-ins for the tensors of one op call."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Literal, NamedTuple

import torch

from custom_backend.dtypes import UINT8
from custom_backend.kernels.core import transfers
from custom_backend.view import View
from torch_custom._compat import private
from torch_custom._device.memory import host_bytes, view_of
from torch_custom._device.transfer import move
from torch_custom._fallback import sparse_indices

_ALIGNMENT = 16  # of the widest element


class Operand(NamedTuple):
    tensor: torch.Tensor
    use: Literal["read", "updated", "out"]


class Mirror:
    """Downloads operands with their strides and aliasing, so the CPU's own checks see the truth."""

    def __init__(self, operands: Iterable[Operand]) -> None:
        self._hosts: dict[int, torch.Tensor] = {}
        self._written: dict[int, torch.Tensor] = {}
        by_storage: defaultdict[int, list[Operand]] = defaultdict(list)
        for operand in operands:
            if operand.tensor.layout == torch.strided:
                by_storage[private.storage_identity(operand.tensor)].append(operand)
            elif id(operand.tensor) not in self._hosts:
                self._hosts[id(operand.tensor)] = operand.tensor.cpu()
            if operand.tensor.layout != torch.strided and operand.use != "out":
                sparse_indices.check(self.host(operand.tensor))
            if operand.use != "read":
                self._written[id(operand.tensor)] = operand.tensor
        for group in by_storage.values():
            if any(operand.use != "read" for operand in group):
                self._mirror(group)
            else:
                for operand in group:
                    self._mirror([operand])

    def host(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._hosts[id(tensor)]

    def original(self, host: torch.Tensor) -> torch.Tensor | None:
        """The written operand that `host` stands in for, if it is one."""
        return next(
            (member for member in self._written.values() if self.host(member) is host), None
        )

    def write_back(self) -> None:
        for tensor in self._written.values():
            host = self.host(tensor)
            if tensor.layout != torch.strided:
                overwrite_sparse(tensor, host.to(tensor.device))
                continue
            if host.shape != tensor.shape:
                tensor.resize_(host.shape)
                tensor.as_strided_(host.shape, torch.empty_like(host).stride())
            move(tensor, host)

    def _mirror(self, group: list[Operand]) -> None:
        tensors = {
            id(member.tensor): member.tensor
            for member in group
            if id(member.tensor) not in self._hosts
        }
        needs_values = any(operand.use != "out" for operand in group)
        for key, tensor in list(tensors.items()):
            if tensor.numel() == 0 or private.is_zero_tensor(tensor):
                host = torch.empty_strided(
                    tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu"
                )
                self._hosts[key] = host.zero_()
                del tensors[key]
        views = [view_of(tensor) for tensor in tensors.values()]
        # Some CPU kernels go wrong on an `out` with gaps, so they are not given one.
        if len(views) == 1 and _has_gaps(views[0], large_only=needs_values):
            ((key, tensor),) = tensors.items()
            self._hosts[key] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            if needs_values:
                move(self._hosts[key], tensor)
        elif views:
            start = min(view.first_byte for view in views) // _ALIGNMENT * _ALIGNMENT
            length = max(view.first_byte + view.nbytes for view in views) - start
            memory = torch.empty(length, dtype=torch.uint8, device="cpu")
            if needs_values:
                source = View(views[0].buffer, start, (length,), (1,), UINT8)
                transfers.download(host_bytes(memory), source, "operand")
            for (key, tensor), view in zip(tensors.items(), views, strict=True):
                self._hosts[key] = _alias(memory, view.offset - start // view.dtype.size, tensor)


def overwrite_sparse(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """`target` takes the shape and the pattern of `source` too."""
    if target.is_sparse:
        target.sparse_resize_and_clear_(source.shape, source.sparse_dim(), source.dense_dim())
    else:
        target.resize_as_sparse_(source)
    return target.copy_(source)


def _has_gaps(view: View, large_only: bool) -> bool:
    """Large gaps are those that would cost more to download than to close on the device."""
    wanted = view.numel * view.dtype.size
    limit = max(4 * wanted, 1 << 16) if large_only else wanted
    return 0 not in view.strides and view.nbytes > limit


def _alias(memory: torch.Tensor, offset: int, like: torch.Tensor) -> torch.Tensor:
    host = torch.empty(0, dtype=like.dtype, device="cpu")
    host.set_(memory.untyped_storage(), offset, like.shape, like.stride())
    private.copy_lazy_bits(host, like)
    return host
