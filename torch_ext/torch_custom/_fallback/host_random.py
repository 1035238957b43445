"""Random numbers for ops that run on the host, drawn from a custom generator's state."""

import hashlib
import struct
import threading
from collections.abc import Callable
from typing import Any

import torch

from torch_custom._device.philox_state import reserve

_lock = threading.RLock()


def cpu_generator(generator: torch.Generator | None, device: torch.device) -> torch.Generator:
    """A CPU generator for one op. A custom generator moves on, so the next op's numbers differ."""
    if generator is not None and generator.device.type != "custom":
        return generator
    digest = hashlib.blake2b(
        struct.pack("QQ", *reserve(device, generator)[:2]), digest_size=8
    ).digest()
    return torch.Generator("cpu").manual_seed(int.from_bytes(digest, "little"))


def drawing_for(device: torch.device, action: Callable[[], Any]) -> Any:
    """For random ops that take no generator. The CPU's own sequence is left as it was."""
    with _lock:
        saved = torch.default_generator.get_state()
        try:
            torch.default_generator.set_state(cpu_generator(None, device).get_state())
            return action()
        finally:
            torch.default_generator.set_state(saved)
