"""What the C++ shim asks of the device. Each function is a private op that it calls by name."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

import torch

from custom_backend.errors import DeviceError
from custom_backend.kernels.copy.copy import copy
from custom_backend.kernels.core import bounds, transfers
from custom_backend.runtime import counters, devices
from custom_backend.runtime.device import Device
from torch_custom._compat import private
from torch_custom._device import capturable, memory, op_watch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_library = torch.library.Library("_torch_custom", "FRAGMENT")
_events: dict[int, tuple[Device, Any]] = {}
devices.keep_in_forked_child(_events)


def callback(signature: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        _library.define(function.__name__ + signature)
        _library.impl(function.__name__, private.hidden_from_dynamo(function), "CPU")
        return function

    return register


@callback("() -> int")
@cache
def count_devices() -> int:
    try:
        return len(devices.available())
    except DeviceError as error:
        warnings.warn(f"The custom device is unavailable. {error}", stacklevel=2)
        return 0


@callback("(int index) -> (int, int, bool, int)")
def open_device(index: int) -> tuple[int, int, bool, int]:
    device = devices.get(index)
    device.borrow = partial(memory.borrow, index)
    op_watch.start()
    info = device.info
    return info.total_memory, info.largest_buffer, info.has_float64, device.queue


@callback("(int index, int address, int nbytes, bool may_retry) -> int")
def create_block(index: int, address: int, nbytes: int, may_retry: bool) -> int:
    """The buffer's handle, or 0 to have the cache released first."""
    try:
        return memory.create_block(devices.get(index), address, nbytes).int_ptr
    except torch.OutOfMemoryError:
        if may_retry:
            return 0
        raise


@callback("(int index, int[] addresses) -> ()")
def release_blocks(index: int, addresses: list[int]) -> None:
    memory.release_blocks(devices.get(index), addresses)


@callback("(int target, int source, int nbytes) -> ()")
def copy_bytes(target: int, source: int, nbytes: int) -> None:
    to, origin = memory.bytes_at(target, nbytes), memory.bytes_at(source, nbytes)
    if to.device is not origin.device:
        raise RuntimeError("A storage can be cloned only while its own device is the current one.")
    copy(to, origin)


@callback("(int index) -> ()")
def synchronize(index: int) -> None:
    transfers.synchronize(devices.get(index))


@callback("(int index) -> bool")
def is_idle(index: int) -> bool:
    return devices.get(index).is_idle()


@callback("(int event, int index) -> ()")
def record_event(event: int, index: int) -> None:
    device = devices.get(index)
    _events[event] = device, device.mark()


@callback("(int event) -> bool")
def query_event(event: int) -> bool:
    device, marker = _events[event]
    return device.has_reached(marker)


@callback("(int event) -> ()")
def wait_for_event(event: int) -> None:
    device, marker = _events[event]
    device.wait_for(marker)
    bounds.raise_pending(device)


@callback("(int start, int end) -> float")
def milliseconds_between(start: int, end: int) -> float:
    (device, first), (other, last) = _events[start], _events[end]
    if device is not other:
        raise RuntimeError("Both events must be recorded on the same device.")
    return (device.nanoseconds_at(last) - device.nanoseconds_at(first)) / 1e6


@callback("(int index, int code) -> ()")
def raise_failure(index: int, code: int) -> None:
    raise devices.get(index).failure(code)


@callback("(str purpose, int nbytes) -> ()")
def announce_download(purpose: counters.Purpose, nbytes: int) -> None:
    counters.announce_download(purpose, nbytes)


@callback("(int index) -> ()")
def prepare_replay(index: int) -> None:
    bounds.make_ready(devices.get(index))


@callback("(int index) -> ()")
def prepare_capture(index: int) -> None:
    bounds.raise_pending(devices.get(index))
    prepare_replay(index)
    capturable.watch_optimizers()
