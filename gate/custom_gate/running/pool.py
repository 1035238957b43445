"""Hands units to worker processes, and turns a death or a hang into that unit's verdict."""

import multiprocessing
import os
import signal
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from custom_gate.files import UsageError
from custom_gate.results import CRASHED, Result, Target
from custom_gate.running.options import Listing, Options
from custom_gate.speed.results import Timing

_START_SECONDS = 600  # a first import may compile a backend
_PROCESSES = multiprocessing.get_context("spawn")


def _serve(environment: dict[str, str], *arguments: Any) -> None:
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers
    from custom_gate.running.worker import serve  # only workers load torch

    serve(*arguments)


class _Worker:
    def __init__(self, options: Options, environment: dict[str, str]) -> None:
        self._options = options
        self._folder = tempfile.TemporaryDirectory(prefix="custom-gate-")
        self._log = Path(self._folder.name, "stderr")
        self._case = _PROCESSES.RawValue("q", -1)
        self.pipe, theirs = _PROCESSES.Pipe()
        arguments = (environment, theirs, options, self._case, str(self._log))
        self._process = _PROCESSES.Process(target=_serve, args=arguments)
        self._process.start()
        theirs.close()
        self.task: Listing | None = None
        self.deadline = 0.0

    def answer(self, failure: str) -> Any:
        """The next message outside any unit. Text is an error."""
        try:
            message = self.pipe.recv() if self.pipe.poll(_START_SECONDS) else "it did not answer"
        except (EOFError, OSError):
            message = self._death()
        if isinstance(message, str):
            self.stop()
            raise UsageError(f"{failure}: {message}")
        return message

    def begin(self, task: Listing) -> None:
        self.task, self.deadline, self._case.value = (
            task,
            time.monotonic() + self._options.timeout,
            -1,
        )
        try:
            self.pipe.send(task)
        except OSError:
            self.deadline = 0  # it is dead, and `finish` will say how it died

    def finish(self) -> tuple[Any, bool, set[str] | None]:
        """The task's result, whether this worker can take another, and any unlaunched kernels."""
        assert self.task
        try:
            if self.pipe.poll():
                return self.pipe.recv()
            detail = f"timed out after {self._options.timeout:g} s"
        except (EOFError, OSError):
            detail = self._death()
        case = None if self._case.value < 0 else self._case.value
        return crashed(self.task, self._options, case, detail), False, None

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self.pipe.close()
        self._folder.cleanup()

    def _death(self) -> str:
        self._process.join(10)
        status = self._process.exitcode or 0
        cause = (
            f"was killed by {signal.Signals(-status).name}"
            if status < 0
            else f"exited with status {status}"
        )
        log = self._log.read_text(errors="replace") if self._log.exists() else ""
        last_words = (
            log[log.rfind("Fatal Python error") :][:800] if "Fatal Python" in log else log[-800:]
        )
        return f"the worker {cause}\n{last_words}".strip()


def crashed(task: Listing, options: Options, case: int | None, detail: str) -> Result:
    return Result(
        *task.key, task.family, CRASHED, detail=detail, command=options.command_for(task.key, case)
    )


class Pool:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._workers: list[_Worker] = []
        self._loading: list[_Worker] = []
        self._environment: dict[str, str] = {}
        self.unlaunched: set[str] | None = None  # by every unit of the sizes suite so far

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def _stop(self) -> None:
        for workers in (self._workers, self._loading):
            while workers:
                workers.pop().stop()

    def survey(self) -> tuple[Target, list[str], list[Listing]]:
        """Start the first worker, which opens and tries the device, and lists the suites' units."""
        self._workers.append(worker := _Worker(self._options, {}))
        target, notes = worker.answer(f"cannot use the device {self._options.device!r}")
        worker.pipe.send("list")
        return target, notes, worker.answer("cannot list the suites")

    def machine(self) -> tuple[str, int]:
        """The processor, and the number of PyTorch's threads."""
        self._workers[0].pipe.send("machine")
        return self._workers[0].answer("cannot name the processor")

    def run(self, tasks: list[Listing], jobs: int) -> Iterator[Result]:
        return self._answers(tasks, jobs)

    def time(self, tasks: list[Listing]) -> Iterator[tuple[list[Timing], list[str]]]:
        """Each unit's timings, and what could not be timed. One worker has the machine to itself."""
        for answer in self._answers(tasks, 1):
            yield ([], [f"{answer.key}: {answer.detail}"]) if isinstance(answer, Result) else answer

    def _answers(self, tasks: list[Listing], jobs: int) -> Iterator[Any]:
        for environment in sorted({task.environment for task in tasks}):
            group = [task for task in tasks if task.environment == environment]
            if dict(environment) != self._environment:
                self._stop()
                self._environment = dict(environment)
                suites = sorted({task.key.suite for task in group})
                self._options = replace(self._options, suites=suites)
            yield from self._run(group, jobs)

    def _run(self, tasks: list[Listing], jobs: int) -> Iterator[Any]:
        waiting, idle = deque(tasks), list(self._workers)
        # Each takes seconds to load torch and the suites, so they all start at once.
        for _ in range(min(jobs, len(tasks)) - len(idle) - len(self._loading)):
            self._start_loading()
        while waiting or len(idle) < len(self._workers):
            while waiting and (idle or len(self._workers) < jobs):
                task = waiting.popleft()
                try:
                    (idle.pop() if idle else self._new_worker()).begin(task)
                except UsageError as error:
                    yield crashed(task, self._options, None, str(error))
            busy = [worker for worker in self._workers if worker not in idle]
            soonest = min((worker.deadline for worker in busy), default=0)
            ready = wait([worker.pipe for worker in busy], max(soonest - time.monotonic(), 0))
            for worker in busy:
                if worker.pipe in ready or worker.deadline <= time.monotonic():
                    result, is_usable, unlaunched = worker.finish()
                    if unlaunched is not None:
                        earlier = unlaunched if self.unlaunched is None else self.unlaunched
                        self.unlaunched = earlier & unlaunched
                    if is_usable:
                        idle.append(worker)
                    else:
                        self._workers.remove(worker)
                        worker.stop()
                    yield result

    def _start_loading(self) -> None:
        self._loading.append(worker := _Worker(self._options, self._environment))
        if not self._options.tests:  # of which it may need just one, and each is slow to load
            with suppress(OSError):  # it is dead, and `answer` will say how it died
                worker.pipe.send("list")  # loads the suites now, outside any unit's time limit

    def _new_worker(self) -> _Worker:
        if not self._loading:
            self._start_loading()
        self._workers.append(worker := self._loading.pop())
        try:
            worker.answer("a new worker could not use the device")
            if not self._options.tests:
                worker.answer("a new worker could not list the suites")
        except UsageError:
            self._workers.remove(worker)
            raise
        return worker
