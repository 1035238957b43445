"""A block of device memory, and what a kernel takes as an argument."""

import ctypes
from typing import Any

import pyopencl as cl

from custom_backend.runtime.variables import Packed


class Buffer:
    def __init__(self, memory: cl.Buffer, device: Any) -> None:
        self.memory, self.device = memory, device
        self.int_ptr: int = memory.int_ptr
        self.nbytes: int = memory.size
        self.handle = bytes(ctypes.c_void_p(self.int_ptr))  # as a kernel argument


Argument = Buffer | Packed
NO_BUFFER = bytes(ctypes.c_void_p())  # for a pointer that the kernel never follows
