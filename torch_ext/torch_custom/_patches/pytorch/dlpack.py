"""DLPack's kDLOpenCL. PyTorch has no hook for it, and would hand out our made-up addresses.

PyTorch still makes and consumes the capsules: only the place of the data is rewritten in them. The shim's
dlpack.cpp sends the C exchange API through the same functions.
"""

import ctypes
from collections.abc import Callable
from functools import wraps
from typing import Any

import pyopencl as cl
import torch
from torch import Tensor
from torch.utils import dlpack

from custom_backend.runtime import devices
from custom_backend.view import span
from torch_custom._device import exchange, memory
from torch_custom._device import module as custom
from torch_custom._device.callbacks import callback
from torch_custom._patches import _factories
from torch_custom._shim import library as shim

_CPU, _OPENCL, _EXTENSION = (
    int(dlpack.DLDeviceType[name]) for name in ("kDLCPU", "kDLOpenCL", "kDLExtDev")
)
_TENSOR_AT = {b"dltensor": 0, b"dltensor_versioned": 32}  # by the capsule's name
_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))
# A capsule keeps only a pointer to its name, so the name must outlive it.
_VERSIONED, _EXCHANGE_API = b"dltensor_versioned", b"dlpack_exchange_api"
_Capsule = type(_new_capsule(1, None, None))


class _Described(ctypes.Structure):
    """dlpack.h's DLTensor. For OpenCL, `data` is a cl_mem."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def install() -> None:
    core: Any = torch._C
    for name in ("_to_dlpack", "_to_dlpack_versioned"):
        setattr(core, name, _exporting(getattr(core, name)))
    vars(torch)["to_dlpack"] = vars(dlpack)["to_dlpack"] = core._to_dlpack
    core._from_dlpack = _importing(core._from_dlpack)
    theirs, their_device = Tensor.__dlpack_device__, core._torchDeviceToDLDevice

    @wraps(theirs)
    def device_of(tensor: Tensor) -> Any:
        if tensor.is_cpu and tensor.is_pinned():  # PyTorch takes all pinned memory for CUDA's
            return dlpack.DLDeviceType.kDLCPU, 0
        return _ours(tensor.device) or theirs(tensor)

    Tensor.__dlpack_device__ = device_of  # type: ignore[method-assign, assignment]
    core._torchDeviceToDLDevice = lambda device: _ours(device) or their_device(device)
    _factories.replace(torch, "asarray", _taking_our_capsules(torch.asarray))
    table = shim.wrap_dlpack_api(_contents(Tensor.__dlpack_c_exchange_api__, _EXCHANGE_API))
    Tensor.__dlpack_c_exchange_api__ = _new_capsule(table, _EXCHANGE_API, None)


def _ours(device: torch.device) -> tuple[Any, int] | None:
    if device.type != "custom":
        return None
    return (
        dlpack.DLDeviceType.kDLOpenCL,
        custom.current_device() if device.index is None else device.index,
    )


def _described(capsule: object) -> _Described | None:
    found = (
        _contents(capsule, name) + at
        for name, at in _TENSOR_AT.items()
        if _is_capsule(capsule, name)
    )
    return next(map(_Described.from_address, found), None)


@callback("(int address) -> ()")
def prepare_dlpack_export(address: int) -> None:
    """Waits until the memory of the DLTensor there is ready, and gives it our buffer if it is on the device."""
    described = _Described.from_address(address)
    start = (described.data or 0) + described.byte_offset
    if described.device_type == _CPU and shim.bytes_being_copied():
        sizes, strides = (
            tuple(array[: described.ndim]) for array in (described.shape, described.strides)
        )
        shim.wait_for_copies(
            start, span(sizes, strides) * described.bits * described.lanes // 8, True
        )
    elif described.device_type == _EXTENSION:
        custom.synchronize(described.device_id)  # DLPack has no way to name an OpenCL queue
        buffer = memory.blocks.get(start >> memory.OFFSET_BITS)  # an empty tensor may have none
        exported = buffer or devices.get(described.device_id).placeholder
        exported.device.note_sharing(exported.memory)
        described.data = exported.int_ptr
        described.device_type = _OPENCL
        described.byte_offset = start & memory.OFFSET_MASK if buffer else 0


@callback("(int address) -> int")
def import_from_dlpack(address: int) -> int:
    """From a DLManagedTensorVersioned to a new reference."""
    tensor = torch._C._from_dlpack(_new_capsule(address, _VERSIONED, None))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(tensor))
    return id(tensor)


def _exporting(theirs: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(theirs)
    def export(data: Any, *more: Any, **options: Any) -> Any:
        options |= dict(zip(("dl_device", "copy"), more, strict=False))
        ours = isinstance(data, Tensor) and _ours(data.device)
        if ours and options.get("dl_device") in (None, ours):
            if data.is_neg():
                raise BufferError("Can't export tensors with the negative bit set")
            memory.view_of(data)  # which refuses a tensor that reaches beyond its storage
            options["dl_device"] = None
        elif (options.get("dl_device") or [None])[0] == _OPENCL:
            if options.get("copy") is False:
                raise BufferError(
                    f"A tensor on {data.device} must be copied to reach the custom device."
                )
            data, options = data.to(f"custom:{options['dl_device'][1]}"), {}
        capsule = theirs(data, **options)
        described = _described(capsule)
        assert described is not None
        prepare_dlpack_export(ctypes.addressof(described))
        return capsule

    return export


def _taking_our_capsules(asarray: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """It reads a capsule in C++, and crashes on a device type that PyTorch has no tensors for."""

    @wraps(asarray)
    def convert(obj: Any, *args: Any, **kwargs: Any) -> Tensor:
        if (
            type(obj) is _Capsule
            and (described := _described(obj))
            and described.device_type == _OPENCL
        ):
            obj = torch._C._from_dlpack(obj)
        return asarray(obj, *args, **kwargs)

    return convert


def _importing(theirs: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(theirs)
    def consume(capsule: object) -> Tensor:
        described = _described(capsule)
        if described is None or described.device_type != _OPENCL:
            return theirs(capsule)
        before = bytes(described)
        handle, offset = described.data, described.byte_offset
        described.device_type = _CPU
        described.device_id = described.byte_offset = 0
        try:
            owner = theirs(capsule)  # never read: it has the form, and calls the producer's deleter
        finally:
            ctypes.memmove(ctypes.addressof(described), before, len(before))
        if not handle:
            return torch.empty(owner.shape, dtype=owner.dtype, device="custom")
        return exchange.tensor_over(cl.Buffer.from_int_ptr(handle), offset, owner, owner)

    return consume
