"""Other values for a case's second call, which meets whatever the first made a backend cache."""

import zlib
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from custom_gate.comparing.operands import Operands, is_inexact, leaves_of, widened
from custom_gate.comparing.outcome import CPU, Outcome, identical
from custom_gate.suite import Case

_CI_SHARE = 4  # one case in this many
_PLAIN = (int, float, complex, str, slice, torch.Size, torch.dtype, torch.memory_format)


def is_repeated_in_ci(op: str, number: int, cases: int) -> bool:
    """At least one case of each op, and not the same numbers for all ops."""
    step = min(_CI_SHARE, cases)
    return number % step == zlib.crc32(op.encode()) % step


def with_other_values(redrawn: Case | None, first: Outcome) -> Outcome:
    """The CPU's outcome for the second call. `redrawn` is the same case, made from another seed."""
    case = first.case
    if redrawn and _differs_in_values_alone(case, redrawn):
        second = Outcome(redrawn, CPU)
        if type(second.error) is type(first.error):
            return second
    if not first.error:
        scaled = Operands(case.arguments, CPU, _scaled).arguments
        second = Outcome(replace(case, arguments=scaled), CPU)
        # A case may hold a stored answer in place of the CPU's, which fits only its own values.
        if not second.error and not all(map(identical, second.results, first.results)):
            return second
    return first


def _scaled(memory: Tensor) -> Tensor:
    """A factor below 1 keeps signs, order, symmetry, definiteness and the range of probabilities."""
    return (widened(memory) * 0.75).to(memory.dtype) if is_inexact(memory) else memory


def _differs_in_values_alone(case: Case, other: Case) -> bool:
    first, second = Operands(case.arguments, CPU), Operands(other.arguments, CPU)
    return _signature(first) == _signature(second) and not all(
        map(identical, first.memory, second.memory)
    )


def _signature(operands: Operands) -> list[Any]:
    def word(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return repr(leaf) if isinstance(leaf, _PLAIN) else type(leaf)
        if leaf.layout != torch.strided:
            return leaf.dtype, leaf.shape, leaf.layout
        return leaf.dtype, leaf.shape, leaf.stride(), leaf.storage_offset(), operands.alias_of(leaf)

    return [word(leaf) for leaf in leaves_of(operands.arguments)]
