"""DLPack's kDLOpenCL. PyTorch has no hook for it, and would hand out our made-up addresses.

PyTorch still makes and consumes the capsules: only the place of the data is rewritten in them.
"""

import ctypes
from collections.abc import Callable
from functools import wraps
from typing import Any

import pyopencl as cl
import torch
from torch import Tensor
from torch.utils import dlpack

from torch_custom._device import exchange
from torch_custom._device import module as custom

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


class _Described(ctypes.Structure):
    """dlpack.h's DLTensor. For OpenCL, `data` is a cl_mem."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("form", ctypes.c_byte * 24),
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
        return _ours(tensor.device) or theirs(tensor)

    Tensor.__dlpack_device__ = device_of  # type: ignore[method-assign, assignment]
    core._torchDeviceToDLDevice = lambda device: _ours(device) or their_device(device)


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


def _exporting(theirs: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(theirs)
    def export(data: Any, *more: Any, **options: Any) -> Any:
        if not isinstance(data, Tensor) or data.device.type != "custom":
            return theirs(data, *more, **options)
        options |= dict(zip(("dl_device", "copy"), more, strict=False))
        if options.get("dl_device") not in (None, _ours(data.device)):
            return theirs(data, **options)
        if data.is_neg():
            raise BufferError("Can't export tensors with the negative bit set")
        data = data.clone() if options.get("copy") else data
        buffer, offset = exchange.place_of(data)
        custom.synchronize(data.device)  # DLPack has no way to name an OpenCL queue
        capsule = theirs(data)
        described = _described(capsule)
        assert described and described.device_type == _EXTENSION
        described.data, described.device_type, described.byte_offset = (
            buffer.int_ptr,
            _OPENCL,
            offset,
        )
        return capsule

    return export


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
