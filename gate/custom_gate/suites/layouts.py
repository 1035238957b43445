"""Every OpInfo sample again, with each tensor permuted, spread out and offset in its storage."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from custom_gate.comparing.operands import map_tensors, scattered
from custom_gate.suite import Case, Unit
from custom_gate.suites._database import OpInfo, case_of, make_units, samples


def units() -> Iterator[Unit]:
    return make_units(_cases, usual=(torch.float32, torch.int64))


def _cases(op: OpInfo, dtype: torch.dtype) -> Iterator[Case]:
    for sample in samples(op, dtype):
        case = case_of(op, sample, is_error=True)  # some ops, such as view, refuse this layout
        yield replace(case, arguments=map_tensors(scattered, case.arguments))
