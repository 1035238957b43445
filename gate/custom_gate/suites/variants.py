"""The in-place and out= forms of every OpInfo sample."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from custom_gate.comparing.operands import Operands, map_tensors, scattered, tensors_in
from custom_gate.suite import Case, Unit
from custom_gate.suites._database import OpInfo, call, case_of, make_units, samples

# Given an `out` with gaps, the CPU of torch 2.13 crashes in these or writes it wrongly.
_NEED_DENSE_OUT = (
    "linalg.lu",
    "lu_unpack",
    "narrow_copy",
    "nn.functional.avg_pool3d",
    "nn.functional.gelu",
)


def units() -> Iterator[Unit]:
    return make_units(_cases, _dtypes, usual=(torch.float32, torch.int64))


def _dtypes(op: OpInfo) -> set[torch.dtype]:
    has_out = op.supports_out and op.name != "equal"  # it claims one, but returns a bool
    return op.supported_dtypes("cpu") if has_out or op.inplace_variant is not None else set()


def _cases(op: OpInfo, dtype: torch.dtype) -> Iterator[Case]:
    # Not every sample suits every form (it may broadcast or promote), and the CPU then raises.
    for number, sample in enumerate(samples(op, dtype)):
        if op.inplace_variant is not None:
            yield case_of(op, sample, call(op, op.inplace_variant), is_error=True)
        if op.supports_out:
            case = case_of(op, sample, is_error=True)
            result = case.function(*Operands(case.arguments, torch.device("cpu")).arguments)
            if tensors_in(result):
                out = map_tensors(partial(_out_for, op, number % 2 == 1), result)
                out = out if isinstance(out, Tensor) else tuple(out)
                yield replace(case, function=partial(_into, case), arguments=(*case.arguments, out))


def _into(case: Case, first: Any, args: Any, kwargs: dict[str, Any], out: Any) -> Any:
    return case.function(first, args, kwargs | {"out": out}), out


def _out_for(op: OpInfo, is_empty: bool, result: Tensor) -> Tensor:
    """Empty, or of the right shape with gaps and with values that must not survive."""
    if result.layout != torch.strided:
        return result.clone()
    if is_empty:
        return result.new_empty(0)
    ones = result.new_ones(result.shape)
    return ones if op.name in _NEED_DENSE_OUT else scattered(ones)
