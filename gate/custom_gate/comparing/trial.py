"""Runs one case on the CPU and on the device, and then again, and gives it a verdict."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from custom_gate.comparing import comparison, distributions, placement
from custom_gate.comparing.operands import Operands
from custom_gate.comparing.outcome import CPU, Outcome, identical
from custom_gate.extent import Difference
from custom_gate.results import AGREES, DISAGREES, REFUSED, UNVERIFIED, describe, worst
from custom_gate.suite import Case, Check


class Finding(NamedTuple):
    verdict: str
    detail: str = ""
    computed: bool = True  # an op that only raised shows nothing about where it runs
    differences: tuple[Difference, ...] = ()
    repeated: bool = False


def try_case(
    case: Case,
    device: torch.device,
    host_ops: set[str],
    draws: int,
    repeat: Callable[[Outcome], Outcome] | None = None,
) -> Finding:
    """`repeat` is given the CPU's outcome, and returns that of the call to make next."""
    expected = Outcome(case, CPU)
    first, actual = _try_call(expected, device, host_ops, draws)
    if not (repeat and actual) or first.verdict in (UNVERIFIED, REFUSED):
        return first
    second, _ = _try_call(repeat(expected), device, host_ops, draws)
    findings = [first, second._replace(detail=f"when called again, {second.detail}")]
    for position, pair in enumerate(zip(actual.read(), actual.values, strict=True)):
        if not identical(*pair):
            text = f"calling it again changed {actual.name_of(position)} of the first call"
            findings.append(_failure(DISAGREES, text, "earlier call"))
    verdict = worst(*(finding.verdict for finding in findings))
    return Finding(
        verdict,
        next(finding.detail for finding in findings if finding.verdict == verdict),
        first.computed,
        tuple(difference for finding in findings for difference in finding.differences),
        repeated=True,
    )


def try_check(check: Check, device: torch.device, host_ops: set[str]) -> Finding:
    with placement.watch(device, host_ops, may_download=True):
        text = check.failure(device)
    return _failure(DISAGREES, text, "values") if text else Finding(AGREES)


def _failure(verdict: str, text: str, aspect: str = "error") -> Finding:
    return Finding(verdict, text, differences=(Difference(aspect, text),))


def _raised(error: Exception | None, text: str) -> Finding:
    if isinstance(error, NotImplementedError):
        return _failure(REFUSED, text, "refusal")
    return _failure(DISAGREES, text)


def _try_call(
    expected: Outcome, device: torch.device, host_ops: set[str], draws: int
) -> tuple[Finding, Outcome | None]:
    case = expected.case
    try:
        actual = Outcome(case, device, around=placement.watch(device, host_ops, case.transfers))
    except Exception as error:  # while moving operands or results
        return _raised(error, f"a transfer raised {describe(error)}"), None
    if expected.error or actual.error:
        return _compare_errors(expected, actual), actual
    found = _differences(expected, actual, draws)
    return Finding(DISAGREES, found[0].text, True, found) if found else Finding(AGREES), actual


def _differences(expected: Outcome, actual: Outcome, draws: int) -> tuple[Difference, ...]:
    if in_form := comparison.of_forms(expected, actual):
        return (in_form,)
    found = comparison.of_values(expected, actual)
    if expected.is_random:
        case, devices = expected.case, (CPU, actual.device)
        sides = (lambda side=side: Outcome(case, side).results for side in devices)
        found += distributions.differences(draws, *sides)
    return (*found, *comparison.of_strides(expected, actual))


def _compare_errors(expected: Outcome, actual: Outcome) -> Finding:
    case, on_cpu = expected.case, describe(expected.error)
    if type(actual.error) is not type(expected.error):
        return _raised(actual.error, f"raised {describe(actual.error)}; the CPU raised {on_cpu}")
    if not case.is_error:
        return _failure(UNVERIFIED, f"the CPU raises {on_cpu}", "no oracle")
    if case.fails_cleanly and actual.device != CPU:  # the CPU itself writes up to the bad index
        before = Operands(case.arguments, CPU).memory
        if not all(map(identical, actual.memory, before)):
            text = "it raised as the CPU does, but had already changed an input"
            return _failure(DISAGREES, text, "write before an error")
    return Finding(AGREES, computed=False)
