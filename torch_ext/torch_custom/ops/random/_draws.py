"""What the random ops share."""

import ctypes

import torch
from torch import Generator, Tensor

from custom_backend.dtypes import FLOAT32, FLOAT64, INT64, UINT64
from custom_backend.kernels.random.draw import SamplerSpec, draw
from custom_backend.kernels.random.philox import threshold
from custom_backend.runtime.buffer import Buffer
from custom_backend.view import Constant
from torch_custom._device.memory import DTYPES, view_of
from torch_custom._device.philox_state import reserve
from torch_custom._dispatch.placement import writable


def fill_random(
    target: Tensor,
    spec: SamplerSpec,
    generator: Generator | None,
    *inputs: Tensor | Constant | float,
    aux: Tensor | None = None,
    status: Buffer | None = None,
) -> Tensor:
    """Plain numbers reach the kernel in the target's precision."""
    writable(target)
    if target.numel():
        operands = [
            view_of(operand) if isinstance(operand, Tensor) else _constant(operand, target.dtype)
            for operand in inputs
        ]
        rng_state = reserve(target.device, generator)
        second = None if aux is None else view_of(aux)
        draw(spec, rng_state, view_of(target), operands, second, status)
    return target


def _constant(number: Constant | float, dtype: torch.dtype) -> Constant:
    if isinstance(number, Constant):
        return number
    if DTYPES[dtype].needs_float64:
        return Constant(bytes(ctypes.c_double(number)), FLOAT64)
    return Constant(bytes(ctypes.c_float(number)), FLOAT32)


def unsigned(number: int) -> Constant:
    """Modulo 2^64."""
    return Constant(bytes(ctypes.c_uint64(number)), UINT64)


def probability_threshold(probability: float) -> Constant:
    """A "word" variate is below this with that probability."""
    return Constant(bytes(ctypes.c_int64(threshold(probability))), INT64)


def require(condition: bool, message: str) -> None:
    if not condition:
        raise RuntimeError(message)
