"""Times one case on the CPU and on the device, inside a worker."""

import platform
import statistics
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch

from custom_gate.comparing.abilities import abilities_of
from custom_gate.comparing.operands import Operands
from custom_gate.comparing.outcome import CPU
from custom_gate.suite import Case

_SECONDS_A_SERIES = 0.015
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 15
_HEAP_BYTES = 1 << 29
_SHORTEST_ROUND = 400e-6  # quicker calls are timed in batches, which share the wait for the device


class Times(NamedTuple):
    """Named as in `Timing`."""

    cpu: float
    device: float
    cpu_alternating: float
    device_alternating: float
    noise: float


@cache
def _warm_up() -> None:
    """Fills the heap, which would otherwise grow during the CPU's calls, and lets new threads reach their cores."""
    torch.ones(_HEAP_BYTES, dtype=torch.uint8)
    values, end = torch.ones(1 << 20), time.perf_counter() + 1
    while time.perf_counter() < end:
        values.neg_()


def measure(case: Case, device: torch.device) -> Times:
    _warm_up()
    sides = [_timer(case, CPU), _timer(case, device)]
    for side in sides:
        side(1)  # builds kernels, and fills the allocator's pool
    slowest = max(side(1) for side in sides)
    if slowest < _SHORTEST_ROUND:  # much of that was cold caches, and the wait
        slowest = max(side(10) for side in sides)
    calls = max(int(_SHORTEST_ROUND / slowest), 1)
    rounds = min(max(int(_SECONDS_A_SERIES / slowest / calls), _FEWEST_ROUNDS), _MOST_ROUNDS)

    unsettled = rounds // 2  # while the other side's tensors leave the caches
    alone = [[side(calls) for _ in range(unsettled + rounds)][unsettled:] for side in sides]
    in_turns = [[side(calls) for side in sides] for _ in range(rounds)]
    series = [*alone, *zip(*in_turns, strict=True)]
    quartiles = [statistics.quantiles(times, method="inclusive") for times in series]
    noise = max((upper - lower) / median for lower, median, upper in quartiles)
    return Times(*(float(f"{value:.4g}") for value in (*(q[1] for q in quartiles), noise)))


def _timer(case: Case, device: torch.device) -> Callable[[int], float]:
    """Returns the seconds for each of so many calls, with all the work that they queued."""
    call = partial(case.timed or case.function, *Operands(case.arguments, device).arguments)
    wait = _waiter(device)

    def seconds(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        wait()
        return (time.perf_counter() - start) / calls

    return seconds


def _waiter(device: torch.device) -> Callable[[], object]:
    if device == CPU:
        return lambda: None
    if abilities_of(device).synchronizes:
        return partial(torch.accelerator.synchronize, device)
    return torch.ones(1).to(device).cpu  # a download waits for what is queued before it


def processor() -> str:
    """With its generation, since a virtual machine gives several of them one name."""
    source = Path("/proc/cpuinfo")
    lines = (
        [line.partition(":") for line in source.read_text().splitlines()] if source.exists() else []
    )
    facts = {key.strip(): value.strip() for key, _, value in lines}
    numbers = [
        f"{name.removeprefix('cpu ')} {facts[name]}"
        for name in ("cpu family", "model")
        if name in facts
    ]
    details = ", ".join([*numbers, torch.backends.cpu.get_cpu_capability()])
    return f"{facts.get('model name', platform.machine())} ({details})"
