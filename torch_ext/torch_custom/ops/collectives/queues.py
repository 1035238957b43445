"""Runs communication in order, and off the caller's thread when the caller does not wait.

A group's collectives share one queue. Sends and receives have a queue for each peer and tag, since the
program may post them in any order. A queue has a thread only while it has work.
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

COLLECTIVES = ("collectives",)  # the name of their queue
_GRACE_SECONDS = 5  # at exit, for sends and receives that nobody waited for

Action = Callable[[], int | None]  # returns the sender's rank, if it is a receive


class _Job(NamedTuple):
    action: Action
    work: Any
    origin: accounting.Origin
    has_run: threading.Event


class _Queue:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.jobs: deque[_Job] = deque()
        self.thread = threading.current_thread()


_lock = threading.Lock()
_queues: dict[tuple[object, ...], _Queue] = {}
_threads: list[threading.Thread] = []


def submit(
    link: Link,
    name: tuple[object, ...],
    op: str,
    action: Action,
    results: list[Tensor],
    waits: bool,
) -> Any:
    """Returns a boxed Work. If the caller `waits` and the queue is idle, errors are raised at once."""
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
        is_free = key not in _queues
        queue = _queues.setdefault(key, _Queue(link))
        # A future's callback runs on the queue's thread, and may wait for a collective of its own.
        is_nested = not is_free and queue.thread is threading.current_thread()
        if not (is_nested or (is_free and waits)):
            queue.jobs.append(job)
            if is_free:
                _start(key, queue)
            return job.work
    try:
        _perform(job, raises=waits)
    finally:
        if is_free:
            with _lock:
                if queue.jobs:
                    _start(key, queue)
                else:
                    del _queues[key]
    return job.work


def after_collectives(group: Any, action: Action) -> Any:
    """A boxed Work that runs `action` after the group's pending collectives. None if it has none."""
    queue = _queues.get((group, *COLLECTIVES))
    return queue and submit(queue.link, COLLECTIVES, "c10d::barrier", action, [], waits=False)


def wait_for_collectives(group: Any) -> None:
    if (last := after_collectives(group, lambda: None)) is not None:
        torch.distributed.Work.unbox(last).wait()


def _start(key: tuple[object, ...], queue: _Queue) -> None:
    queue.thread = threading.Thread(
        target=_serve, args=(key, queue), name="collectives", daemon=True
    )
    queue.thread.start()
    _threads[:] = [*(thread for thread in _threads if thread.is_alive()), queue.thread]


def _serve(key: tuple[object, ...], queue: _Queue) -> None:
    while True:
        with _lock:
            if not queue.jobs:
                del _queues[key]
                return
        _perform(queue.jobs.popleft(), raises=False)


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
        for group in {key[0] for key in list(_queues)}:
            wait_for_collectives(group)


def drain() -> None:
    """At exit. A thread that Gloo wakes while the interpreter shuts down would abort the process."""
    finish_collectives()
    deadline = time.monotonic() + _GRACE_SECONDS
    for thread in list(_threads):
        thread.join(max(deadline - time.monotonic(), 0))
    for queue in list(_queues.values()):
        queue.link.sever()
    for thread in list(_threads):
        thread.join(_GRACE_SECONDS)


def _forget() -> None:
    """A forked child has the parent's sockets, and must not close them for it."""
    global _lock
    _lock = threading.Lock()
    _inherited.extend(_queues.values())
    _queues.clear()
    _threads.clear()


_inherited: list[_Queue] = []
os.register_at_fork(after_in_child=_forget)
