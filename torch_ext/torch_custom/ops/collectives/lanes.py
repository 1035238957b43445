"""Runs communication in order, and off the caller's thread when the caller does not wait.

A group's collectives share one lane. Sends and receives have a lane for each peer and tag, since
the program may post them in any order. A lane has a thread only while it has work.
"""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_custom._fallback import accounting
from torch_custom.ops.collectives.link import Link

COLLECTIVES = ("collectives",)  # the name of their lane
_GRACE_SECONDS = 5  # at exit, for sends and receives that nobody waited for

Action = Callable[[], int | None]  # returns the sender's rank, if it is a receive


class _Job(NamedTuple):
    action: Action
    work: Any
    origin: accounting.Origin
    has_run: threading.Event


class _Lane:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.jobs: deque[_Job] = deque()
        self.thread = threading.current_thread()


_lock = threading.Lock()
_lanes: dict[tuple[object, ...], _Lane] = {}
_threads: list[threading.Thread] = []


def submit(
    link: Link,
    name: tuple[object, ...],
    op: str,
    action: Action,
    results: list[Tensor],
    waits: bool,
) -> Any:
    """Returns a boxed Work. If the caller `waits` and the lane is free, errors are raised at once."""
    has_run = threading.Event()
    if name == COLLECTIVES:  # each of their messages has a time-out
        work = torch.ops._torch_custom.new_work(results, 0)
    else:
        work = torch.ops._torch_custom.new_work(results, link.timeout // timedelta(milliseconds=1))
        # If `wait` times out, the transfer must not go on and take a later call's message.
        future = torch.distributed.Work.unbox(work).get_future()
        future.add_done_callback(lambda _: None if has_run.is_set() else link.sever())
    job = _Job(action, work, accounting.origin_of(op), has_run)
    key = (link.group, *name)
    with _lock:
        is_free = key not in _lanes
        lane = _lanes.setdefault(key, _Lane(link))
        # A future's callback runs on the lane's thread, and may wait for a collective of its own.
        is_nested = not is_free and lane.thread is threading.current_thread()
        if not (is_nested or (is_free and waits)):
            lane.jobs.append(job)
            if is_free:
                _start(key, lane)
            return job.work
    try:
        _perform(job, raises=waits)
    finally:
        if is_free:
            with _lock:
                if lane.jobs:
                    _start(key, lane)
                else:
                    del _lanes[key]
    return job.work


def after_collectives(group: Any, action: Action) -> Any:
    """A boxed Work that runs `action` after the group's pending collectives. None if it has none."""
    lane = _lanes.get((group, *COLLECTIVES))
    return lane and submit(lane.link, COLLECTIVES, "c10d::barrier", action, [], waits=False)


def wait_for_collectives(group: Any) -> None:
    if (last := after_collectives(group, lambda: None)) is not None:
        torch.distributed.Work.unbox(last).wait()


def _start(key: tuple[object, ...], lane: _Lane) -> None:
    lane.thread = threading.Thread(target=_serve, args=(key, lane), name="collectives", daemon=True)
    lane.thread.start()
    _threads[:] = [*(thread for thread in _threads if thread.is_alive()), lane.thread]


def _serve(key: tuple[object, ...], lane: _Lane) -> None:
    while True:
        with _lock:
            if not lane.jobs:
                del _lanes[key]
                return
        _perform(lane.jobs.popleft(), raises=False)


def _perform(job: _Job, raises: bool) -> None:
    source, failure = None, None
    try:
        source = accounting.communicating(job.origin, job.action)
    except Exception as error:
        if raises:
            raise
        failure = (
            str(error) if isinstance(error, RuntimeError) else f"{type(error).__name__}: {error}"
        )
    job.has_run.set()
    torch.ops._torch_custom.complete_work(job.work, -1 if source is None else source, failure)


def finish_collectives() -> None:
    """At exit, since the other ranks need this one's part. After a crash they are left to fail."""
    if not hasattr(sys, "last_value"):
        for group in {key[0] for key in list(_lanes)}:
            wait_for_collectives(group)


def drain() -> None:
    """At exit. A thread that Gloo wakes while the interpreter shuts down would abort the process."""
    finish_collectives()
    deadline = time.monotonic() + _GRACE_SECONDS
    for thread in list(_threads):
        thread.join(max(deadline - time.monotonic(), 0))
    for lane in list(_lanes.values()):
        lane.link.sever()
    for thread in list(_threads):
        thread.join(_GRACE_SECONDS)


def _forget() -> None:
    """A forked child has the parent's sockets, and must not close them for it."""
    global _lock
    _lock = threading.Lock()
    _inherited.extend(_lanes.values())
    _lanes.clear()
    _threads.clear()


_inherited: list[_Lane] = []
os.register_at_fork(after_in_child=_forget)
