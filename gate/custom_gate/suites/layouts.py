"""Every OpInfo sample again, with each tensor permuted, spread out and offset in its storage."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from custom_gate.operands import map_tensors
from custom_gate.suite import Case, Unit
from custom_gate.suites._database import OpInfo, case_of, make_units, samples

_OFFSET = 3


def units() -> Iterator[Unit]:
    return make_units(_cases, usual=(torch.float32, torch.int64))


def _cases(op: OpInfo, dtype: torch.dtype) -> Iterator[Case]:
    for sample in samples(op, dtype):
        case = case_of(op, sample, is_error=True)  # some ops, such as view, refuse this layout
        yield replace(case, arguments=map_tensors(scattered, case.arguments))


def scattered(tensor: Tensor) -> Tensor:
    """The same values, last dimension outermost, with a sentinel between every two and around all."""
    if tensor.layout != torch.strided:
        return tensor
    strides, extent = [], 2
    for size in tensor.shape:
        strides.append(extent)
        extent *= max(size, 1)
    memory = torch.full((extent + 2 * _OFFSET,), 7.0).to(tensor.dtype)
    return memory.as_strided(tensor.shape, strides, _OFFSET).copy_(tensor)
