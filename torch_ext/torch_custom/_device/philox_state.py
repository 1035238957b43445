"""Gives each random op a Philox seed and offset of its own, and advances the generator."""

import torch

from custom_backend.kernels.random.philox import PhiloxState
from custom_backend.runtime import native
from torch_custom._shim import library as shim


def reserve(device: torch.device, generator: torch.Generator | None = None) -> PhiloxState:
    """A state that no other op gets. From a CPU generator, two numbers are drawn to make one."""
    if generator is None or generator.device.type != "cpu":
        seed, offset, draw = shim.draw(device.index, generator)
        return PhiloxState(seed % 2**64, offset % 2**64, draw)
    if shim.break_capture():
        raise RuntimeError("A graph cannot draw from a CPU generator; use one of the device.")
    native.mark_uncacheable("it draws on the host")
    numbers = torch.empty(2, dtype=torch.int64, device="cpu").random_(generator=generator)
    return PhiloxState(*numbers.tolist())
