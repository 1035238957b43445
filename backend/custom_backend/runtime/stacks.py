"""Lends a large stack to threads that have a small one.

A CPU runtime compiles on the caller's stack, and runs kernels there while the caller waits.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from custom_backend.runtime import native

_T = TypeVar("_T")
_LENT_BYTES = 8 << 20
_lock = threading.Lock()


def on_large_stack(function: Callable[..., _T], *args: Any, **kwargs: Any) -> _T:
    if native.has_large_stack():
        return function(*args, **kwargs)
    outcome: Future[_T] = Future()

    def run() -> None:
        try:
            outcome.set_result(function(*args, **kwargs))
        except BaseException as error:
            outcome.set_exception(error)

    with _lock:
        usual = threading.stack_size(_LENT_BYTES)
        try:
            threading.Thread(target=run, name="custom-stack").start()
        finally:
            threading.stack_size(usual)
    return outcome.result()
