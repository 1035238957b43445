"""Copies of a case's arguments, with their strides, offsets and shared storages."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_CPU = torch.device("cpu")
_OFFSET = 3


class Operands:
    def __init__(
        self,
        arguments: tuple[Any, ...],
        device: torch.device,
        convert: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """`convert` is applied to each whole storage, as a 1-D tensor, and dtype arguments follow it."""
        self._device, self._convert = device, convert
        self._memory: dict[tuple[int, torch.dtype], Tensor] = {}
        self._tensors: dict[int, Tensor] = {}
        self.arguments = _map_leaves(self._place, arguments)

    @property
    def memory(self) -> list[Tensor]:
        """Every storage, so also what lies between and around the views."""
        return list(self._memory.values())

    def alias_of(self, result: Tensor) -> int | None:
        """Which storage a result shares, if any."""
        if result.layout != torch.strided or result.numel() == 0:
            return None
        return next(
            (
                n
                for n, storage in enumerate(self.memory)
                if _storage_id(storage) == _storage_id(result)
            ),
            None,
        )

    def gaps(self, number: int) -> Tensor:
        """A mask of the elements of a storage that lie in none of the arguments."""
        mask = torch.ones(len(self.memory[number]), dtype=torch.bool)
        for tensor in self._tensors.values():
            if self.alias_of(tensor) == number and tensor.dtype == self.memory[number].dtype:
                mask.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).fill_(False)
        return mask

    def _place(self, value: Any) -> Any:
        if isinstance(value, torch.device | str) and str(value) == "cpu":
            return type(value)(self._device)
        if isinstance(value, torch.dtype) and self._convert:
            return self._convert(torch.empty(0, dtype=value)).dtype
        if not isinstance(value, Tensor) or value.device != _CPU:
            return value
        if id(value) not in self._tensors:
            placed = self._place_tensor(value.detach())
            self._tensors[id(value)] = placed.requires_grad_(value.requires_grad)
        return self._tensors[id(value)]

    def _place_tensor(self, tensor: Tensor) -> Tensor:
        if tensor.is_quantized:
            return tensor.to(self._device, copy=True)
        if tensor.layout != torch.strided:
            return tensor.to(self._device, self._place(tensor.dtype), copy=True)
        key = (_storage_id(tensor), tensor.dtype)
        if key not in self._memory:
            whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
            whole = self._convert(whole) if self._convert else whole
            self._memory[key] = whole.to(self._device, copy=True)
        view = self._memory[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        view = view.conj() if tensor.is_conj() else view
        return (torch._neg_view(view) if tensor.is_neg() else view).detach()


def _storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Not torch's pytrees: they take a tenth of a run's time, and turn a Size into a tuple."""
    if isinstance(value, dict):
        return {key: _map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        items = [_map_leaves(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value)


def leaves_of(value: Any) -> list[Any]:
    leaves: list[Any] = []
    _map_leaves(leaves.append, value)
    return leaves


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    return _map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, value)


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, Tensor)]


def scattered(tensor: Tensor) -> Tensor:
    """The same values, last dimension outermost, with a sentinel between every two and around all."""
    if tensor.layout != torch.strided:
        return tensor
    strides, extent = [], 2
    for size in tensor.shape:
        strides.append(extent)
        extent *= max(size, 1)
    memory = torch.full((extent + 2 * _OFFSET,), 7.0).to(tensor.dtype)
    return memory.as_strided(tensor.shape, strides, _OFFSET).copy_(tensor)


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def real_values(tensor: Tensor) -> Tensor:
    """A CPU tensor's numbers as a flat float64 vector; a complex one gives two each."""
    wide = widened(tensor).resolve_conj().resolve_neg()
    return (torch.view_as_real(wide) if wide.is_complex() else wide).reshape(-1)
