"""Memory that other OpenCL code sees too, without a copy."""

import weakref
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy
import pyopencl as cl
import torch
from torch import Tensor

from custom_backend.runtime import devices
from custom_backend.runtime.device import Device
from custom_backend.runtime.variables import current_offset
from custom_backend.view import span
from torch_custom._compat import private
from torch_custom._device import memory, module
from torch_custom._device.callbacks import callback
from torch_custom._device.memory import OFFSET_BITS, view_of
from torch_custom._shim import library as shim

if TYPE_CHECKING:
    from pyopencl.array import Array

# The storages over other code's buffers, by block.
_adoptions: dict[int, list[weakref.ref[torch.UntypedStorage]]] = {}


def opencl_queue(device: torch.device | str | int | None = None) -> cl.CommandQueue:
    """The device's own queue. What you enqueue there runs in order with PyTorch's ops."""
    return devices.get(module.index_of(device)).shared_queue()


def _exported(tensor: Tensor) -> tuple[cl.Buffer, int]:
    """Its buffer, and the byte at which its first element lies."""
    view = view_of(tensor)
    view.device.note_sharing(view.buffer.memory)
    return view.buffer.memory, current_offset(view.offset) * view.dtype.size


def tensor_over(buffer: Any, offset: int, form: Tensor, owner: object) -> Tensor:
    """With the dtype, sizes and strides of `form`. It keeps `owner` until the device is done with the memory."""
    device, unit = _device_of(buffer), form.element_size()
    if offset % unit:
        raise BufferError(
            f"Elements of {unit} bytes cannot start at byte {offset} of their buffer."
        )
    if form.numel() and offset + span(tuple(form.shape), form.stride()) * unit > buffer.size:
        raise BufferError(
            f"An array of shape {list(form.shape)} reaches beyond its buffer of {buffer.size} bytes."
        )
    place = torch.device("custom", device.index)
    result = torch.empty(0, dtype=form.dtype, device=place)
    with device.lock:
        address = shim.adopt(device.index, buffer.int_ptr)
        device.note_sharing(buffer)
        storage = private.storage_at(address, place, buffer.size)
        if (block := address >> OFFSET_BITS) not in memory.blocks or block in _adoptions:
            memory.blocks.setdefault(block, device.wrap_buffer(buffer))
            _adoptions.setdefault(block, []).append(weakref.ref(storage))
        weakref.finalize(storage, _give_back, device, address, owner).atexit = False
    return result.set_(storage, offset // unit, form.shape, form.stride())


@callback("(int address) -> Tensor[]")
def tensors_over(address: int) -> list[Tensor]:
    """For a graph to hold, since each storage keeps an owner of the memory."""
    storages = [ref() for ref in _adoptions[address >> OFFSET_BITS]]
    return [
        torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        for storage in storages
        if storage is not None
    ]


def _device_of(buffer: Any) -> Device:
    for device in devices.opened():
        if device.context == buffer.context:
            return device
    raise BufferError(
        "This OpenCL buffer is of another context, and OpenCL cannot share memory between those. "
        "Make it in torch.custom.opencl_queue().context."
    )


def _give_back(device: Device, address: int, _: object) -> None:
    if device.state.is_forked:
        return
    with device.lock:
        device.finish()
        if (block := address >> OFFSET_BITS) in _adoptions:
            _adoptions[block].remove(next(ref for ref in _adoptions[block] if ref() is None))
            if not _adoptions[block]:
                del _adoptions[block], memory.blocks[block]
        shim.disown(address)


def to_pyopencl(tensor: Tensor) -> "Array":
    """An array over the tensor's memory, on the device's queue."""
    from pyopencl.array import Array

    if tensor.device.type != "custom" or tensor.layout != torch.strided:
        raise ValueError(
            f"to_pyopencl takes a dense tensor on the custom device, but got one on {tensor.device}."
        )
    if tensor.requires_grad or tensor.is_conj() or tensor.is_neg():
        raise BufferError(
            "An array holds only stored values: call detach(), resolve_conj() or resolve_neg() first."
        )
    dtype, (buffer, offset) = (
        torch.empty(0, dtype=tensor.dtype, device="cpu").numpy().dtype,
        _exported(tensor),
    )
    queue, strides = (
        opencl_queue(tensor.device),
        tuple(stride * dtype.itemsize for stride in tensor.stride()),
    )
    allocator = partial(_allocate, queue.context, tensor.untyped_storage())
    return Array(
        queue,
        tuple(tensor.shape),
        dtype,
        allocator=allocator,
        strides=strides,
        data=buffer,
        offset=offset,
    )


def _allocate(context: cl.Context, _: object, nbytes: int) -> cl.Buffer:
    """An array's views inherit its allocator, so that is what keeps the tensor's storage for them."""
    return cl.Buffer(context, cl.mem_flags.READ_WRITE, nbytes)


def from_pyopencl(array: "Array") -> Tensor:
    """A tensor over the array's memory. It first waits for the array's own queue, if that is another."""
    unit, dtype = array.dtype.itemsize, torch.from_numpy(numpy.empty(0, array.dtype)).dtype
    if any(stride < 0 or stride % unit for stride in array.strides):
        raise BufferError(f"A tensor cannot have the strides {array.strides}, in bytes.")
    form = torch.empty_strided(
        array.shape, [stride // unit for stride in array.strides], dtype=dtype, device="meta"
    )
    if array.base_data is None:
        return torch.empty_like(form, device="custom")
    if array.queue not in (None, _device_of(array.base_data).shared_queue()):
        array.queue.finish()
    array.finish()
    return tensor_over(array.base_data, array.offset, form, array)
