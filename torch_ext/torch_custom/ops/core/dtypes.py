"""The sets of dtypes that ops accept."""

from collections.abc import Collection

import torch

from custom_backend.kernels.core.numbers import wider_dtype
from custom_backend.runtime import devices
from torch_custom._device.memory import DTYPES, TORCH_DTYPES
from torch_custom.ops.core.checks import unsupported

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, torch.float64, *HALVES)
COMPLEX = (torch.complex64, torch.complex128)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
REALS = (*FLOATS, *INTEGERS)
ORDERED = (*REALS, torch.bool)
INEXACT = (*FLOATS, *COMPLEX)


def require_dtype(op: str, dtype: torch.dtype, allowed: Collection[torch.dtype]) -> None:
    if dtype not in allowed:
        raise unsupported(op, dtype)


def roomier_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """One in which sums and squares of `dtype` cannot overflow, if the device has one."""
    return TORCH_DTYPES[wider_dtype(devices.get(device.index), DTYPES[dtype])]
