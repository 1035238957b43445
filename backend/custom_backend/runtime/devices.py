"""The process's devices: found on first use, opened one by one, and closed to forked children."""

import ctypes
import os
import threading

from custom_backend.errors import DeviceError
from custom_backend.runtime import native, ranks, stacks
from custom_backend.runtime.device import BAD_FORK, Device
from custom_backend.runtime.discovery import DeviceInfo, discover

_lock = threading.RLock()
_found: list[DeviceInfo] = []
_opened: dict[int, Device] = {}
_in_bad_fork = False


def available() -> list[DeviceInfo]:
    """Raises DeviceError, with what to install, if there is none."""
    with _lock:
        if not _found:
            _found.extend(stacks.on_large_stack(discover))
    return _found


def describe(index: int) -> DeviceInfo:
    found = available()
    if not 0 <= index < len(found):
        raise DeviceError(
            f"There is no device custom:{index}; found {len(found)}. See `torch-custom info`."
        )
    return found[index]


def get(index: int) -> Device:
    if _in_bad_fork:
        raise DeviceError(BAD_FORK)
    if index not in _opened:
        with _lock:
            if index not in _opened:
                info = describe(index)
                with ranks.on_own_cores():
                    _opened[index] = stacks.on_large_stack(Device, index, info)
    return _opened[index]


def opened() -> list[Device]:
    return [] if _in_bad_fork else list(_opened.values())


def in_bad_fork() -> bool:
    return _in_bad_fork


def keep_in_forked_child(container: object) -> None:
    """Releasing an OpenCL object in a child waits for threads that the fork left behind."""
    os.register_at_fork(
        after_in_child=lambda: ctypes.pythonapi.Py_IncRef(ctypes.py_object(container))
    )


def _drain() -> None:
    """A child that inherits unfinished work waits for it at exit, for ever."""
    for device in opened():
        device.finish()


def _close_to_child() -> None:
    global _in_bad_fork, _lock
    _lock = threading.RLock()
    _in_bad_fork = bool(_found)
    for device in _opened.values():
        native.abandon(device.queue)


os.register_at_fork(before=_drain, after_in_child=_close_to_child)
keep_in_forked_child(_found)
keep_in_forked_child(_opened)
