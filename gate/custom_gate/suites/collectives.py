"""torch.distributed on 2, 3 and 4 processes, against results that one process works out on the CPU."""

import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from custom_gate.comparing.operands import map_tensors
from custom_gate.suite import Case, Unit
from custom_gate.suites import _collective_programs as programs
from custom_gate.suites import _training_programs as training
from custom_gate.suites._collective_programs import ORACLES, Operands
from custom_gate.suites._world import Rank, World

_FAMILY = "collectives"
_SIZES = (2, 3, 4)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_INTEGERS = (torch.int64, torch.uint32, torch.int8, torch.uint8, torch.int32, torch.uint64)
_CI_DTYPES = (torch.float32, torch.bfloat16, torch.uint32)
_LAYOUTS = [Operands(), Operands(has_gaps=True), Operands(shape=(0, 3)), Operands(shape=(1,))]
_IDLE_SECONDS = 20

_Program = Callable[..., Any]


class _Worlds:
    """Each is started once, and all are closed when the gate has moved on to other suites."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._running: dict[int, World] = {}
        self._idle = threading.Timer(_IDLE_SECONDS, self._close)

    def run(self, size: int, device: str, *call: Any) -> list[Any]:
        with self._lock:
            self._idle.cancel()
            try:
                if size not in self._running:
                    self._running[size] = World(size, device)
                return self._running[size].run(*call)
            except Exception:
                if world := self._running.pop(size, None):  # its ranks may be out of step
                    world.close()
                raise
            finally:
                self._idle = threading.Timer(_IDLE_SECONDS, self._close)
                self._idle.daemon = True
                self._idle.start()

    def _close(self) -> None:
        with self._lock:
            while self._running:
                self._running.popitem()[1].close()


_worlds = _Worlds()


def _on_a_rank(me: Rank, program: _Program, *arguments: Any) -> Any:
    return map_tensors(torch.Tensor.cpu, program(me, *arguments))


def _on_every_rank(program: _Program, oracle: _Program, size: int, device: str, *given: Any) -> Any:
    if device == "cpu":
        return [oracle(rank, size, *given) for rank in range(size)]
    return _worlds.run(size, device, _on_a_rank, program, *given)


def _cases(program: _Program, variants: list[Operands]) -> Iterator[Case]:
    def run(size: int, operands: Operands, device: str) -> Any:
        return _on_every_rank(program, ORACLES[program], size, device, operands)

    for size in _SIZES:
        for operands in variants:
            yield Case(partial(run, size, operands), ("cpu",), exact=True, transfers=True)


def _training_cases(program: _Program, size: int) -> list[Case]:
    def run(device: str, *problem: Any) -> Any:
        on_cpu = map_tensors(torch.Tensor.cpu, problem)
        return _on_every_rank(program, training.alone, size, device, *on_cpu)

    return [Case(run, ("cpu", *training.problem()), transfers=True)]


def _name(program: _Program) -> str:
    return f"distributed.{program.__name__}"


def units() -> Iterator[Unit]:
    for program in ORACLES:
        variants = _LAYOUTS[:1] if program is programs.subgroup else _LAYOUTS
        yield Unit(_name(program), None, _FAMILY, partial(_cases, program, variants))
    for dtype in _FLOATS + _INTEGERS:
        names = ["SUM", "AVG", "PRODUCT", "MIN", "MAX"]
        names += ["BAND", "BOR", "BXOR"] if dtype in _INTEGERS else []
        reductions = [Operands(dtype, reduction=name) for name in names]
        for program in (programs.all_reduce, programs.reduce_to_one, programs.reduce_scatter):
            is_in_ci = dtype in _CI_DTYPES and program is programs.all_reduce
            cases = partial(_cases, program, reductions)
            yield Unit(_name(program), dtype, _FAMILY, cases, in_ci=is_in_ci)
    for train in (training.ddp, training.fsdp, training.fsdp_from_checkpoint):
        for size in _SIZES:
            name, run = f"{_name(train)}.{size}_ranks", partial(_training_cases, train, size)
            yield Unit(name, torch.float32, _FAMILY, run, in_ci=size == 2)
