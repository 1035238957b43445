"""How the processes that a launcher such as torchrun starts on one machine share it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

_THREAD_VARIABLES = ("CL_CONFIG_CPU_TBB_NUM_WORKERS", "POCL_MAX_PTHREAD_COUNT")


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else default


def local_rank() -> int:
    return _number("LOCAL_RANK", 0)


def local_ranks() -> int:
    return max(_number("LOCAL_WORLD_SIZE", 1), local_rank() + 1)


@cache
def own_cores() -> list[int]:
    """This rank's share of the cores. A rank that the launcher has already bound keeps all of its."""
    allowed, ranks = os.sched_getaffinity(0), _number("LOCAL_WORLD_SIZE", 1)
    cores = sorted(allowed)
    with suppress(OSError):  # a parent that is gone, or hidden
        if allowed < os.sched_getaffinity(os.getppid()):
            return cores
    if ranks <= max(local_rank(), 1):
        return cores
    first, end = (rank * len(cores) // ranks for rank in (local_rank(), local_rank() + 1))
    return cores[first : max(end, first + 1)]


@contextmanager
def on_own_cores() -> Iterator[None]:
    """For while a CPU runtime starts: it sizes and pins its threads by what it sees then."""
    allowed, own = os.sched_getaffinity(0), own_cores()
    if local_ranks() == 1 or allowed == set(own):
        yield
        return
    added = [name for name in _THREAD_VARIABLES if name not in os.environ]
    os.environ.update(dict.fromkeys(added, str(len(own))))
    os.sched_setaffinity(0, own)
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
        for name in added:
            del os.environ[name]
