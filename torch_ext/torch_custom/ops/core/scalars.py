"""Python numbers, as the bytes that kernels take."""

import math
from functools import lru_cache
from typing import Any, cast

import torch
from torch import Tensor

from custom_backend.kernels.copy.copy import contiguous_copy, fill
from custom_backend.runtime.device import Device
from custom_backend.runtime.variables import Packed, Scalar, number
from custom_backend.view import View, scratch
from torch_custom._compat import installed_cpu
from torch_custom._device.memory import DTYPES, host_bytes, view_of

Number = bool | int | float | complex
_CODES = {torch.float32: "f", torch.float64: "d", torch.int64: "q"}
# Of parameters: the shim takes none beyond 2^53, which a float64 holds exactly.
_RANGES = {
    **dict.fromkeys((*_CODES, torch.bfloat16), (-(2**53), 2**53)),
    torch.float16: (-65504, 65504),
    torch.int32: (-(2**31), 2**31 - 1),
}


def plain(value: Any) -> Number:
    """For PyTorch's own functions, which take no variable."""
    return value.specialized() if type(value) is Scalar else value


def _surely_fits(value: Any, dtype: torch.dtype) -> bool:
    """Whether it is a variable within the dtype's range, to which it is then held."""
    if type(value) is not Scalar or dtype not in _RANGES:
        return False
    least, most = _RANGES[dtype]
    return least <= cast(float, value) <= most


def require_fit(value: Number, dtype: torch.dtype) -> None:
    if not _surely_fits(value, dtype):
        element_bytes(value, dtype)


def element_bytes(value: Number, dtype: torch.dtype) -> Packed:
    """Converted by PyTorch itself, which also refuses a value that overflows."""
    is_exact = dtype.is_floating_point or isinstance(value, int)
    if dtype in _CODES and is_exact and _surely_fits(value, dtype):
        return number(value, _CODES[dtype])
    value = plain(value)
    return _element_bytes(value, dtype, repr(value))


@lru_cache(maxsize=256)
def _element_bytes(value: Number, dtype: torch.dtype, _tells_signed_zeros_apart: str) -> bytes:
    element = torch.empty(2, dtype=dtype, device="cpu").fill_(value)[0]
    return bytes(host_bytes(element))


def element_on(device: Device, value: Number | Tensor, dtype: torch.dtype) -> View:
    """A 0-dim view of a number or a one-element tensor, as `dtype`.

    A device tensor of another dtype costs one read, because its value must be shown to fit.
    """
    if isinstance(value, Tensor) and not value.is_cpu and value.dtype == dtype:
        return contiguous_copy(view_of(value).shaped((), ()))
    element = scratch(device, (), DTYPES[dtype])
    fill(element, element_bytes(value.item() if isinstance(value, Tensor) else value, dtype))
    return element


def identity_of(reduction: str, dtype: torch.dtype) -> Number:
    """The value that a reduction leaves others unchanged by."""
    if reduction not in ("amax", "amin"):
        return int(reduction == "prod")
    if dtype == torch.bool:
        return reduction == "amin"
    if dtype.is_floating_point:
        return math.inf if reduction == "amin" else -math.inf
    return torch.iinfo(dtype).max if reduction == "amin" else torch.iinfo(dtype).min


def integer_limit(limit: int, dtype: torch.dtype, is_upper: bool) -> int:
    """A limit for clamping. Newer versions take one that is too loose for the dtype to hold."""
    if not installed_cpu.accepts("limits beyond the dtype"):
        require_fit(limit, dtype)  # refuses one that would wrap
        return limit
    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    if limit < least if is_upper else limit > most:
        raise RuntimeError(f"The limit {limit} is outside the representable range of {dtype}")
    return min(max(limit, least), most)
