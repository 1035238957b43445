"""Keeps the process's signal handlers, which CPU runtimes replace as they start."""

import ctypes
import signal
from collections.abc import Iterator
from contextlib import contextmanager

_SIGACTION_BYTES = 256  # more than `struct sigaction` takes anywhere


@contextmanager
def handlers_preserved() -> Iterator[None]:
    sigaction = ctypes.CDLL(None).sigaction
    saved = {}
    # PoCL needs its SIGFPE handler to survive an integer division by zero in a kernel.
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGFPE}:
        action = ctypes.create_string_buffer(_SIGACTION_BYTES)
        if sigaction(int(number), None, action) == 0:
            saved[int(number)] = action
    try:
        yield
    finally:
        for saved_number, action in saved.items():
            sigaction(saved_number, action, None)
