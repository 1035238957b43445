"""From tensors to the backend's views, by way of the allocator's made-up addresses."""

import ctypes
from typing import Any

import torch

from custom_backend import dtypes
from custom_backend.dtypes import DType
from custom_backend.runtime import devices
from custom_backend.runtime.buffer import Buffer
from custom_backend.runtime.device import Device
from custom_backend.runtime.sizes import current
from custom_backend.runtime.variables import Offset
from custom_backend.view import View, span
from torch_custom._shim.library import OFFSET_BITS

OFFSET_MASK = (1 << OFFSET_BITS) - 1

blocks: dict[int, Buffer] = {}
devices.keep_in_forked_child(blocks)


def _backend_dtype(dtype: torch.dtype) -> DType:
    name = str(dtype).removeprefix("torch.")
    return dtypes.BY_NAME.get(name) or DType(name, dtype.itemsize, "opaque")


DTYPES = {
    dtype: _backend_dtype(dtype)
    for dtype in {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
}
TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}


def create_block(device: Device, address: int, nbytes: int) -> Buffer:
    buffer = blocks[address >> OFFSET_BITS] = device.allocate(nbytes)
    return buffer


def release_blocks(device: Device, addresses: list[int]) -> None:
    device.finish()  # queued kernels may still use them
    for address in addresses:
        blocks.pop(address >> OFFSET_BITS, None)


def borrow(index: int, nbytes: int) -> tuple[Buffer, object]:
    """Scratch memory for launchers, from the same cache and budget as tensors."""
    owner = torch.empty(nbytes, dtype=torch.uint8, device=torch.device("custom", index))
    return blocks[owner.data_ptr() >> OFFSET_BITS], owner


def bytes_at(address: int, nbytes: int) -> View:
    buffer = blocks[address >> OFFSET_BITS]
    return View(buffer, _offset_at(address, 1), (nbytes,), (1,), dtypes.UINT8)


def view_of(tensor: torch.Tensor) -> View:
    """The stored elements of a custom tensor. Its conjugate and negative bits are not applied."""
    address, dtype = tensor.data_ptr(), DTYPES[tensor.dtype]
    sizes, strides = tuple(tensor.shape), tensor.stride()
    offset, length = address & OFFSET_MASK, span(sizes, strides) * dtype.size
    buffer = blocks.get(address >> OFFSET_BITS)
    if buffer is None and tensor.device.type != "custom":
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found custom and {tensor.device}."
        )
    if not length:
        return View(devices.get(tensor.get_device()).placeholder, 0, sizes, strides, dtype)
    if (
        buffer is None or offset + current(length) > buffer.nbytes
    ):  # the shim checks a plan's operands
        raise RuntimeError(
            f"A tensor of shape {list(sizes)} reaches beyond its storage of "
            f"{tensor.untyped_storage().nbytes()} bytes, which has been resized or freed."
        )
    return View(buffer, offset and _offset_at(address, dtype.size), sizes, strides, dtype, tensor)


def _offset_at(address: int, unit: int) -> Any:
    """Any but 0 is a variable, so that one plan serves a slice wherever it moves."""
    offset = address & OFFSET_MASK
    return offset and Offset(offset // unit, address, unit)


def host_bytes(tensor: torch.Tensor) -> memoryview:
    """A CPU tensor's memory, from its first element to its last. Keep the tensor alive meanwhile."""
    length = current(span(tuple(tensor.shape), tensor.stride()) * tensor.element_size())
    held = tensor.untyped_storage().nbytes()
    if tensor.storage_offset() * tensor.element_size() + length > held:
        raise RuntimeError(
            f"A CPU tensor of shape {list(tensor.shape)} reaches beyond its storage of {held} bytes."
        )
    return memoryview(_ANY_LENGTH.from_address(tensor.data_ptr())).cast("B")[:length]


# ctypes keeps every array type that it makes, so one long type serves all lengths.
_ANY_LENGTH = ctypes.c_ubyte * (1 << 46)
