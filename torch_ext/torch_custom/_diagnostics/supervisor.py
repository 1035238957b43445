"""Runs the steps of a check in a child process, and starts another after a crash or a hang."""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

TRACES = "_TORCH_CUSTOM_TRACES"  # names the folder of kernel_trace.py's files
_LONGEST_LOG = 6000
_PROCESSES = multiprocessing.get_context("spawn")


class Outcome(NamedTuple):
    verdict: str  # ok, skipped or FAILED
    summary: str = ""
    detail: str = ""


class Step(NamedTuple):
    section: str
    name: str
    run: Callable[[], Outcome]  # is pickled
    most_seconds: float = 45


def _serve(pipe: Connection, folder: Path) -> None:
    os.setsid()  # so that its own children end with it
    os.environ[TRACES] = str(folder / "traces")
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND)
    os.dup2(log, sys.stdout.fileno())
    os.dup2(log, sys.stderr.fileno())
    import_module("torch_custom._diagnostics.kernel_trace")
    while True:
        run = pipe.recv()
        try:
            pipe.send(run())
        except Exception as error:
            summary, _, detail = str(error).strip().partition("\n")
            pipe.send(Outcome("FAILED", f"{type(error).__name__}: {summary}", detail))


class _Child:
    def __init__(self, folder: Path) -> None:
        self._pipe, theirs = _PROCESSES.Pipe()
        self._process = _PROCESSES.Process(target=_serve, args=(theirs, folder))
        self._process.start()
        theirs.close()

    def outcome_of(self, step: Step, seconds: float) -> Outcome:
        try:
            self._pipe.send(step.run)
            if self._pipe.poll(seconds):
                return self._pipe.recv()
            return Outcome("FAILED", f"did not end in {seconds:.0f} s")
        except (EOFError, OSError):
            self._process.join(5)
            status = self._process.exitcode or 0
            cause = signal.Signals(-status).name if status < 0 else f"status {status}"
            return Outcome("FAILED", f"crashed with {cause}")

    def stop(self) -> None:
        assert self._process.pid
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()
        self._pipe.close()


def supervised(steps: Sequence[Step], seconds: float) -> Iterator[tuple[Step, Outcome]]:
    deadline, child = time.monotonic() + seconds, None
    with tempfile.TemporaryDirectory(prefix="torch-custom-check-") as name:
        folder = Path(name)
        (folder / "traces").mkdir()
        try:
            for step in steps:
                left = deadline - time.monotonic()
                if left < 1:
                    yield step, Outcome("skipped", "the check ran out of time")
                    continue
                (folder / "log").write_text("")
                child = child or _Child(folder)
                outcome = child.outcome_of(step, min(step.most_seconds, left))
                if outcome.verdict == "FAILED":
                    if not outcome.summary.startswith("AssertionError"):  # the device may be lost
                        child.stop()
                        child = None
                    outcome = _with_last_words(outcome, folder)
                yield step, outcome
        finally:
            if child:
                child.stop()


def _with_last_words(outcome: Outcome, folder: Path) -> Outcome:
    activities = []
    for trace in sorted((folder / "traces").iterdir()):
        if activity := trace.read_text():
            activities.append(f"while {activity}")
            trace.unlink()
    log = (folder / "log").read_text(errors="replace")[-_LONGEST_LOG:]
    summary = ", ".join([outcome.summary, *activities])
    return Outcome(outcome.verdict, summary, f"{outcome.detail}\n{log}".strip())
