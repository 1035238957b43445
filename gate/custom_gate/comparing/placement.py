"""Measures where an op ran. The only part of the gate that imports torch_custom."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch

from custom_gate.files import UsageError


def load_backend(device: str) -> None:
    if device.partition(":")[0] == "custom":
        if not find_spec("torch_custom"):
            raise UsageError("torch-custom is not installed; name your own device with --device")
        os.environ["TORCH_CUSTOM_FALLBACK"] = "allow"  # the gate counts fallbacks itself
        import torch_custom  # noqa: F401


def can_measure(device: torch.device) -> bool:
    return device.type == "custom"


def runtime_of(device: torch.device) -> str:
    if not can_measure(device):
        return "default"
    return torch.get_device_module(device).get_device_properties(device).runtime


def unlaunched_kernels(device: torch.device) -> set[str]:
    """Those that this process has not needed."""
    if not can_measure(device):
        return set()
    from custom_backend.kernels.core import library

    return set(library.written_kernels() - library.built_kernels())


@contextmanager
def watch(device: torch.device, host_ops: set[str], may_download: bool) -> Iterator[None]:
    """Add to `host_ops` whatever read its operands on the host inside the block."""
    if not can_measure(device):
        yield
        return
    from custom_backend.runtime import counters
    from torch_custom import readback

    by_compiler = []  # torch.compile hashes and prints a graph's constants

    def note(purpose: str, _: int) -> None:
        if purpose == "explicit" and torch._guards.CompileContext.try_get():
            by_compiler.append(purpose)

    with readback.track() as tracker:
        counters.download_observers.append(note)
        try:
            yield
        finally:
            counters.download_observers.remove(note)
            host_ops.update(tracker.fallbacks)
            if tracker.downloads_by_purpose["explicit"] > len(by_compiler) and not may_download:
                host_ops.add("a download outside any kernel")
