"""Importing this makes a process keep, in a file, the name of the kernel that it is building or running.

So the name outlasts a crash. Each launch is waited for, and plans are off.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import wrapt

from custom_backend.errors import DeviceError
from custom_backend.runtime.device import Device
from torch_custom._diagnostics.supervisor import TRACES
from torch_custom._shim import library as shim

_file = os.open(Path(os.environ[TRACES], str(os.getpid())), os.O_WRONLY | os.O_CREAT)
_is_on = True


@contextmanager
def _noted(activity: str) -> Iterator[None]:
    os.pwrite(_file, activity.encode(), 0)
    try:
        yield
    finally:
        os.ftruncate(_file, 0)


def _build(build: Any, device: Device, args: Any, kwargs: Any) -> Any:
    with _noted(f"building the kernel {args[1]}"):
        return build(*args, **kwargs)


def _launch(launch: Any, device: Device, args: Any, kwargs: Any) -> None:
    if not _is_on:
        return launch(*args, **kwargs)
    name = args[0].function_name
    with _noted(f"running the kernel {name}"):
        try:
            launch(*args, **kwargs)
            device.finish()
        except DeviceError as error:
            raise DeviceError(f"The kernel {name} failed. {error}") from None


@contextmanager
def paused() -> Iterator[None]:
    global _is_on
    _is_on = False
    shim.exchange_replay_mode("1")
    try:
        yield
    finally:
        _is_on = True
        shim.exchange_replay_mode("0")


shim.exchange_replay_mode("0")
wrapt.wrap_function_wrapper(Device, "build", _build)
wrapt.wrap_function_wrapper(Device, "launch_grid", _launch)
