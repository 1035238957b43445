"""Runs one case on the CPU and on the device, and says how they differ."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from custom_gate import distributions, placement
from custom_gate.operands import Operands, is_inexact, leaves_of, real_values
from custom_gate.results import AGREES, DISAGREES, REFUSED, UNVERIFIED
from custom_gate.suite import Case
from custom_gate.tolerance import Tolerance

_CPU = torch.device("cpu")


class Finding(NamedTuple):
    verdict: str
    detail: str = ""
    computed: bool = True  # an op that only raised shows nothing about where it runs


class _Outcome(NamedTuple):
    """Everything that a call did, brought to the CPU."""

    error: Exception | None
    results: list[Tensor]
    forms: list[dict[str, Any]]  # of the results: all that must be equal besides their values
    memory: list[Tensor]

    @property
    def values(self) -> list[Tensor]:
        return self.results + self.memory


def try_case(case: Case, device: torch.device, host_ops: set[str], draws: int) -> Finding:
    before = Operands(case.arguments, _CPU).memory
    state = torch.get_rng_state()
    expected = _outcome(case, _CPU)
    is_random = not torch.equal(state, torch.get_rng_state())
    try:
        actual = _outcome(case, device, around=placement.watch(device, host_ops, case.transfers))
    except Exception as error:  # while moving operands or results
        verdict = REFUSED if isinstance(error, NotImplementedError) else DISAGREES
        return Finding(verdict, f"a transfer raised {describe(error)}")

    if expected.error or actual.error:
        return _compare_errors(case, expected, actual, before, device)
    difference = _compare_forms(expected, actual) or _compare_values(
        case, expected, actual, before, is_random
    )
    if is_random and not difference:
        sides = (lambda side=side: _outcome(case, side).results for side in (_CPU, device))
        difference = distributions.difference(draws, *sides)
    return Finding(DISAGREES, difference) if difference else Finding(AGREES)


def describe(error: BaseException | None) -> str:
    if error is None:
        return "nothing"
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"


def _outcome(
    case: Case,
    device: torch.device,
    convert: Callable[[Tensor], Tensor] | None = None,
    around: AbstractContextManager[None] | None = None,
) -> _Outcome:
    operands = Operands(case.arguments, device, convert)
    error, leaves = None, []
    try:
        with around or nullcontext():
            leaves = leaves_of(case.function(*operands.arguments))
        if device != _CPU and torch.accelerator.is_available():
            torch.accelerator.synchronize()  # some backends report errors late
    except Exception as raised:
        error = raised
    forms = [_form(leaf, operands, device, case) for leaf in leaves]
    return _Outcome(
        error, [_on_cpu(leaf) for leaf in leaves], forms, [one.cpu() for one in operands.memory]
    )


def _form(leaf: Any, operands: Operands, device: torch.device, case: Case) -> dict[str, Any]:
    if not isinstance(leaf, Tensor):
        return {
            "type": type(leaf).__name__,
            "value": None if isinstance(leaf, float | complex) else leaf,
        }
    return {
        "type": "Tensor",
        "dtype": leaf.dtype,
        "shape": list(leaf.shape),
        "layout": leaf.layout,
        "presence on the device": case.transfers or leaf.device.type == device.type,
        "aliasing of input": operands.alias_of(leaf),
    }


def _on_cpu(leaf: Any) -> Tensor:
    if isinstance(leaf, Tensor):
        return leaf.detach().cpu().to_dense()
    if isinstance(leaf, float | complex):
        return torch.tensor(
            leaf, dtype=torch.float64 if isinstance(leaf, float) else torch.complex128
        )
    return torch.zeros(0)


def _compare_errors(
    case: Case, expected: _Outcome, actual: _Outcome, before: list[Tensor], device: torch.device
) -> Finding:
    if type(actual.error) is not type(expected.error):
        verdict = REFUSED if isinstance(actual.error, NotImplementedError) else DISAGREES
        return Finding(
            verdict, f"raised {describe(actual.error)}; the CPU raised {describe(expected.error)}"
        )
    if not case.is_error:
        return Finding(UNVERIFIED, f"the CPU raises {describe(expected.error)}")
    # The CPU itself writes up to the bad index.
    if case.fails_cleanly and device != _CPU and not all(map(_identical, actual.memory, before)):
        return Finding(DISAGREES, "it raised as the CPU does, but had already changed an input")
    return Finding(AGREES, computed=False)


def _compare_forms(expected: _Outcome, actual: _Outcome) -> str | None:
    if len(actual.forms) != len(expected.forms):
        return f"gave {len(actual.forms)} results, expected {len(expected.forms)}"
    for position, (got, wanted) in enumerate(zip(actual.forms, expected.forms, strict=True)):
        for aspect in wanted:
            if got[aspect] != wanted[aspect]:
                return (
                    f"the {aspect} of result {position} is {got[aspect]}, expected {wanted[aspect]}"
                )
    return None


def _compare_values(
    case: Case, expected: _Outcome, actual: _Outcome, before: list[Tensor], is_random: bool
) -> str | None:
    tolerance = Tolerance(partial(_rerun, case, expected), before)
    count = len(expected.results)
    for position, (got, wanted) in enumerate(zip(actual.values, expected.values, strict=True)):
        if _identical(got, wanted):
            continue
        name = (
            f"result {position}" if position < count else f"the memory of input {position - count}"
        )
        untouched = position >= count and _identical(wanted, before[position - count])
        if (is_random or case.uninitialised) and not untouched:
            continue
        if is_inexact(wanted):
            ours, theirs = real_values(got), real_values(wanted)
            if case.exact or untouched:
                wrong = (ours != theirs) | (ours.signbit() != theirs.signbit())
            else:
                wrong = ours != theirs
                if (wrong & ~(ours.isnan() & theirs.isnan())).any():
                    wrong &= ~((ours - theirs).abs() <= tolerance.allowed(position, wanted))
            wrong &= ~(ours.isnan() & theirs.isnan())
        else:
            ours, theirs = got.reshape(-1), wanted.reshape(-1)
            wrong = (_bytes(got) != _bytes(wanted)).view(len(ours), -1).any(1)
        if wrong.any():
            first = int(wrong.nonzero()[0])
            return (
                f"{name} differs in {int(wrong.sum())} of {len(wrong)} values; "
                f"at {first} it is {ours[first].item()!r}, expected {theirs[first].item()!r}"
            )
    return None


def _rerun(
    case: Case, expected: _Outcome, convert: Callable[[Tensor], Tensor]
) -> list[Tensor] | None:
    again = _outcome(case, _CPU, convert)
    shapes = [
        [(one.shape, one.is_complex()) for one in outcome.values] for outcome in (again, expected)
    ]
    return again.values if shapes[0] == shapes[1] else None


def _bytes(tensor: Tensor) -> Tensor:
    dense = torch.empty(math.prod(tensor.shape), dtype=tensor.dtype)
    dense.view(tensor.shape).copy_(tensor)
    return dense.view(torch.uint8)


def _identical(first: Tensor, second: Tensor) -> bool:
    return torch.equal(_bytes(first), _bytes(second))
