"""Lists a file's tests as units, and gives each its verdict."""

import traceback
import unittest
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import torch

from custom_gate.comparing import placement
from custom_gate.comparing.trial import Finding
from custom_gate.results import (
    AGREES,
    ANY_DTYPE,
    DISAGREES,
    LEFT_OUT,
    REFUSED,
    SKIPPED,
    Key,
    describe,
)
from custom_gate.running.options import Listing, Options
from custom_gate.running.upstream import harness
from custom_gate.upstream_files import file_of, path_of

_DTYPES = sorted(
    {
        str(value).removeprefix("torch.")
        for value in vars(torch).values()
        if type(value) is torch.dtype
    },
    key=lambda name: -len(name),
)


class _Outcome(unittest.TestResult):
    """The first failure of one test and its subtests, or else why it was skipped."""

    def __init__(self, file: Path) -> None:
        super().__init__()
        self._file = str(file)
        self.finding = Finding(AGREES, computed=True)

    def addError(self, test: Any, error: Any) -> None:
        if self.finding.verdict in (AGREES, SKIPPED):
            lines = [
                frame for frame in traceback.extract_tb(error[2]) if frame.filename == self._file
            ]
            where = f"line {lines[-1].lineno}: " if lines else ""
            text = " ".join(str(error[1]).partition("To execute this test")[0].split())
            verdict = REFUSED if error[0] is NotImplementedError else DISAGREES
            self.finding = Finding(verdict, f"{where}{error[0].__name__}: {text[:400]}", True)

    def addFailure(self, test: Any, error: Any) -> None:
        self.addError(test, error)

    def addSubTest(self, test: Any, subtest: Any, error: Any) -> None:
        if error:
            self.addError(test, error)

    def addSkip(self, test: Any, reason: str) -> None:
        if self.finding.verdict == AGREES:
            self.finding = Finding(SKIPPED, reason)

    def addExpectedFailure(self, test: Any, error: Any) -> None:
        self.finding = Finding(SKIPPED, "PyTorch expects it to fail on every device")


@cache
def _tests_of(tests: Path, suite: str, device: torch.device) -> dict[Key, tuple[str, str]]:
    """Each unit's class and method."""
    found = {}
    for name, cases in harness.load(path_of(tests, suite), device, False).items():
        for method in unittest.defaultTestLoader.getTestCaseNames(cases):
            title, _, dtypes = f"{method}_".rpartition(f"_{device.type}_")
            dtypes = dtypes.removesuffix("_")
            dtype = next((dtype for dtype in _DTYPES if f"_{dtypes}".endswith(f"_{dtype}")), "")
            op = f"{name}.{title}_{dtypes.removesuffix(dtype)}".rstrip("_")
            found[Key(suite, op, dtype or ANY_DTYPE)] = name, method
    return found


def list_units(options: Options, device: torch.device) -> list[Listing] | str:
    assert options.tests
    listings = []
    for suite in options.suites:
        path = path_of(options.tests, suite)
        try:
            keys = _tests_of(options.tests, suite, device)
        except (Exception, SystemExit) as error:
            return f"{path} does not load with torch {torch.__version__}: {describe(error)}"
        if not keys:
            return f"{path} has no tests for a {device.type} device"
        listings += [Listing(key, file_of(suite), True, True) for key in keys]
    return listings


def try_test(key: Key, device: torch.device, options: Options, host_ops: set[str]) -> Finding:
    assert options.tests
    path = path_of(options.tests, key.suite)
    name, method = _tests_of(options.tests, key.suite, device)[key]
    with placement.watch(device, host_ops, may_download=True):
        finding = _run(harness.load(path, device, False)[name], method, path)
    if finding.verdict in (DISAGREES, REFUSED):
        on_cpu = _run(harness.load(path, device, True)[name], method, path)
        if on_cpu.verdict in (DISAGREES, REFUSED):
            return Finding(LEFT_OUT, f"{finding.detail}\nOn the CPU, {on_cpu.detail}")
    return finding


def _run(cases: harness.TestClass, method: str, path: Path) -> Finding:
    outcome = _Outcome(path)
    with warnings.catch_warnings(action="default"):  # as unittest's own runner does
        unittest.TestSuite([cases(method)]).run(outcome)
    return outcome.finding
