"""Pinned host memory, and the copies that return before they have ended. csrc/pinned.cpp caches the blocks."""

import ctypes
from typing import Any

import torch

from custom_backend.errors import DeviceError
from custom_backend.kernels.core import bounds
from custom_backend.runtime import counters, devices, native
from custom_backend.view import View
from torch_custom._device.callbacks import callback
from torch_custom._device.memory import host_bytes
from torch_custom._shim import library as shim

_MOST_STAGED_BYTES = 256 << 20
_SMALL_BYTES = 64 << 10  # an idle device takes so few sooner than a copy can be queued
_BEFORE_EVERY_TAGGER = -1

_mappings: dict[int, Any] = {}
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_mappings))  # tensors may outlive this module


@callback("(int index, int nbytes) -> int")
def pin(index: int, nbytes: int) -> int:
    """The address, or 0 where no driver can help, as in a forked child."""
    try:
        mapping = devices.get(index).pinned(nbytes)
    except (DeviceError, torch.OutOfMemoryError):
        return 0
    _mappings[mapping.ctypes.data] = mapping
    return mapping.ctypes.data


@callback("(int[] addresses) -> ()")
def unpin(addresses: list[int]) -> None:
    for address in [] if devices.in_bad_fork() else addresses:
        del _mappings[address]


def start_upload(target: View, host: torch.Tensor) -> bool:
    """False if the caller should block instead. Ordinary memory is first copied to pinned memory."""
    native.mark_uncacheable("it may not wait")
    nbytes, is_pinned = host_bytes(host).nbytes, shim.is_pinned(host.data_ptr())
    if shim.is_capturing() or (
        (nbytes <= _SMALL_BYTES or not is_pinned) and target.device.is_idle()
    ):
        return False
    if not is_pinned:
        if shim.bytes_being_copied() + nbytes > _MOST_STAGED_BYTES:
            return False
        original, host = host, torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        host_bytes(host)[:] = host_bytes(original)
    _start(target, host, nbytes, writes_host=False)
    return True


def start_download(host: torch.Tensor, source: View) -> bool:
    """False if the caller should block instead."""
    native.mark_uncacheable("it may not wait")
    nbytes = host_bytes(host).nbytes
    if shim.is_capturing() or not shim.is_pinned(host.data_ptr()):
        return False
    if nbytes <= _SMALL_BYTES and source.device.is_idle():
        return False
    bounds.raise_pending(source.device)
    counters.announce_download("explicit", nbytes)
    _start(source, host, nbytes, writes_host=True)
    return True


def _start(view: View, host: torch.Tensor, nbytes: int, writes_host: bool) -> None:
    device, offset = view.device, view.first_byte
    code = shim.start_copy(
        device.queue, view.buffer.int_ptr, offset, nbytes, host.data_ptr(), writes_host
    )
    if code:
        raise device.failure(code)


def install() -> None:
    """`torch.save` and pickling read a storage through no op, but ask each tagger about it first."""

    def wait(storage: Any) -> None:
        if shim.bytes_being_copied() and storage.device.type == "cpu":
            shim.wait_for_copies(storage.data_ptr(), storage.nbytes(), False)

    torch.serialization.register_package(_BEFORE_EVERY_TAGGER, wait, lambda *_: None)
