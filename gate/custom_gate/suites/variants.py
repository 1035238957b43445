"""The in-place and out= forms of every OpInfo sample."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from custom_gate.operands import Operands, map_tensors, tensors_in
from custom_gate.suite import Case, Unit
from custom_gate.suites._database import OpInfo, call, case_of, make_units, samples
from custom_gate.suites.layouts import scattered


def units() -> Iterator[Unit]:
    def dtypes(op: OpInfo) -> set[torch.dtype]:
        return op.supported_dtypes("cpu") if op.inplace_variant or op.supports_out else set()

    return make_units(_cases, dtypes, usual=(torch.float32, torch.int64))


def _cases(op: OpInfo, dtype: torch.dtype) -> Iterator[Case]:
    # Not every sample suits every form (it may broadcast or promote), and the CPU then raises.
    for number, sample in enumerate(samples(op, dtype)):
        if op.inplace_variant:
            yield case_of(op, sample, call(op, op.inplace_variant), is_error=True)
        if op.supports_out:
            case = case_of(op, sample, is_error=True)
            result = case.function(*Operands(case.arguments, torch.device("cpu")).arguments)
            if tensors_in(result):
                out = map_tensors(_empty if number % 2 else _dirty, result)
                out = out if isinstance(out, Tensor) else tuple(out)
                yield replace(case, function=partial(_into, case), arguments=(*case.arguments, out))


def _into(case: Case, first: Any, args: Any, kwargs: dict[str, Any], out: Any) -> Any:
    return case.function(first, args, kwargs | {"out": out}), out


def _empty(like: Tensor) -> Tensor:
    return like.new_empty(0)


def _dirty(like: Tensor) -> Tensor:
    """The right shape, with gaps, and values that must not survive."""
    return scattered(torch.ones_like(like)) if like.layout == torch.strided else like.clone()
