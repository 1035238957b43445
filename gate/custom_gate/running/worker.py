"""A process that runs units. If it dies or hangs, only its current unit is lost."""

import faulthandler
import os
import random
import sys
import time
import warnings
from functools import cache, partial
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

import numpy
import torch

from custom_gate import extent, suite
from custom_gate.comparing import placement, repeats
from custom_gate.comparing.abilities import abilities_of
from custom_gate.comparing.distributions import draws_for
from custom_gate.comparing.trial import Finding, try_case, try_check
from custom_gate.files import UsageError
from custom_gate.results import (
    AGREES,
    CRASHED,
    HOST,
    ON_DEVICE,
    SIZES,
    SKIPPED,
    UNVERIFIED,
    Key,
    Result,
    Target,
    describe,
    worst,
)
from custom_gate.running.options import Listing, Options
from custom_gate.running.upstream import tests as upstream
from custom_gate.speed import measuring
from custom_gate.speed.results import Timing

_REDRAW = 0x5EED5EED  # turns the seed into that of the second calls


def serve(pipe: Connection, options: Options, current_case: Any, log: str) -> None:
    """Answers with a Target and notes on it (or why there is none), then each request in turn."""
    try:
        device, target = _start(options)
    except Exception as error:
        pipe.send(str(error) if isinstance(error, UsageError) else describe(error))
        return
    pipe.send((target, abilities_of(device).unchecked))
    with open(log, "w") as file:  # its end explains a crash
        os.dup2(file.fileno(), sys.stderr.fileno())
        if options.tests:  # PyTorch's tests print
            os.dup2(file.fileno(), sys.stdout.fileno())
    faulthandler.enable()
    while True:
        request = pipe.recv()
        if request == "machine":
            pipe.send((measuring.processor(), torch.get_num_threads()))
        elif isinstance(request, Listing) and options.is_timing:
            pipe.send((_time(request, device, options), _is_usable(device), None))
        elif isinstance(request, Listing):
            result = _run(request, device, options, current_case)
            unlaunched = placement.unlaunched_kernels(device) if result.suite == SIZES else None
            pipe.send((result, _is_usable(device), unlaunched))
        elif options.tests:
            pipe.send(upstream.list_units(options, device))
        else:
            pipe.send(_list_units(options))


def _start(options: Options) -> tuple[torch.device, Target]:
    warnings.simplefilter("ignore")
    if not options.is_timing:
        torch.set_num_threads(1)  # with more, the CPU's order for repeated indices varies
    sys.path.append(os.getcwd())
    placement.load_backend(options.device)
    for module in options.imports:
        import_module(module)
    device = torch.device(options.device)
    abilities_of(device)
    name_of = getattr(getattr(torch, device.type, None), "get_device_name", None)
    name = name_of(device) if name_of else device.type
    return device, Target(
        options.device, device.type, placement.runtime_of(device), name, str(torch.__version__)
    )


def _is_usable(device: torch.device) -> bool:
    """On some backends one failed assertion breaks every later call."""
    try:
        return torch.ones(1).to(device).cpu().item() == 1
    except Exception:
        return False


@cache
def _units_of(name: str) -> dict[Key, suite.Unit]:
    return {Key(name, unit.op, unit.dtype_name): unit for unit in suite._all_suites()[name]()}


def _list_units(options: Options) -> list[Listing] | str:
    known = suite._all_suites()
    for name in options.suites:
        if name not in known:
            return f"there is no suite {name!r}; choose from {', '.join(known)}"
    return [
        Listing(key, unit.family, unit.by_default, unit.in_ci, tuple(unit.environment.items()))
        for name in dict.fromkeys(options.suites or known)
        for key, unit in _units_of(name).items()
    ]


def _run(listing: Listing, device: torch.device, options: Options, current_case: Any) -> Result:
    start = time.monotonic()
    host_ops: set[str] = set()
    findings: dict[int | None, Finding]
    if options.tests:
        findings = {None: upstream.try_test(listing.key, device, options, host_ops)}
    else:
        findings = _findings(listing, device, options, current_case, host_ops)
    verdict = worst(*(finding.verdict for finding in findings.values()))
    result = Result(
        *listing.key, listing.family, verdict, cases=len(findings), host_ops=sorted(host_ops)
    )
    result.repeated = sum(finding.repeated for finding in findings.values())
    result.extent = extent.measured(
        {number: finding.differences for number, finding in findings.items() if number is not None}
    )
    is_placed = placement.can_measure(device) and any(
        finding.computed for finding in findings.values()
    )
    if is_placed:
        result.placement = "host" if host_ops else "device"
    number = next((n for n, finding in findings.items() if finding.verdict == verdict), None)
    if verdict != AGREES:
        failed = sum(finding.verdict != AGREES for finding in findings.values())
        where = "" if number is None else f"case {number} ({failed} of {len(findings)} fail): "
        result.detail = where + findings[number].detail
    elif is_placed:
        result.verdict = HOST if host_ops else ON_DEVICE
    result.command = options.command_for(listing.key, None if verdict == AGREES else number)
    result.seconds = round(time.monotonic() - start, 3)
    return result


def _findings(
    listing: Listing, device: torch.device, options: Options, current_case: Any, host_ops: set[str]
) -> dict[int | None, Finding]:
    unit = _units_of(listing.key.suite)[listing.key]
    if unit.skip_reason:
        return {None: Finding(SKIPPED, unit.skip_reason, computed=False)}
    try:
        cases = _drawn(unit, options.seed, options.seed)
        redrawn = dict(enumerate(_drawn(unit, options.seed, options.seed ^ _REDRAW)))
    except Exception as error:
        return {None: Finding(UNVERIFIED, f"making its cases raised {describe(error)}")}
    findings: dict[int | None, Finding] = {}
    for number, case in enumerate(cases):
        if options.case in (None, number):
            current_case.value = number
            torch.manual_seed(options.seed + number)  # so that a case runs alone as it does here
            repeat = None
            if listing.repeats_all or repeats.is_repeated_in_ci(unit.op, number, len(cases)):
                repeat = partial(repeats.with_other_values, redrawn.get(number))
            try:
                if isinstance(case, suite.Check):
                    findings[number] = try_check(case, device, host_ops)
                else:
                    draws = case.draws or draws_for(len(cases))
                    found = try_case(case, device, host_ops, draws, repeat)
                    where = f"on {case.label}: " if case.label else ""
                    findings[number] = found._replace(detail=where + found.detail)
            except Exception as error:
                findings[number] = Finding(CRASHED, f"comparing raised {describe(error)}")
    return findings or {
        None: Finding(
            UNVERIFIED, "it has no cases" if options.case is None else "it has no such case"
        )
    }


def _time(
    listing: Listing, device: torch.device, options: Options
) -> tuple[list[Timing], list[str]]:
    key, unit = listing.key, _units_of(listing.key.suite)[listing.key]
    if unit.skip_reason:
        return [], [f"{key}: {unit.skip_reason}"]
    try:
        cases = _drawn(unit, options.seed, options.seed)
    except Exception as error:
        return [], [f"{key}: making its cases raised {describe(error)}"]
    timings, untimed = [], []
    for number, case in enumerate(cases):
        if options.case not in (None, number) or isinstance(case, suite.Check) or case.is_error:
            continue
        try:
            times = measuring.measure(case, device)
        except Exception as error:
            untimed.append(f"{key}, case {number}: it raised {describe(error)}")
        else:
            command = options.command_for(key, number)
            timings.append(Timing(*key, listing.family, number, case.label, *times, command))
    return timings, untimed


def _drawn(unit: suite.Unit, of_shapes: int, of_values: int) -> list[Any]:
    """OpInfo draws shapes and dimensions with Python's own generator."""
    random.seed(of_shapes)
    numpy.random.seed(of_values)
    torch.manual_seed(of_values)
    return list(unit.cases())
