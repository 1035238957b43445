"""Process-wide counts of what crosses between host and device. Only `Device` adds to them."""

import threading
from collections.abc import Callable
from typing import Any, Literal

Purpose = Literal["explicit", "scalar", "status", "size", "communication", "operand"]

lock = threading.RLock()
totals = dict.fromkeys(
    ("launches", "builds", "uploads", "upload_bytes", "downloads", "download_bytes"), 0
)

# Each is told the purpose and size of a download before it happens, and may refuse it by raising.
download_observers: list[Callable[[Purpose, int], None]] = []
# Each is told the device, kernel name and event of a launch, just after it is queued.
launch_observers: list[Callable[[Any, str, Any], None]] = []


def count(name: str) -> None:
    with lock:
        totals[name] += 1


def count_transfer(direction: Literal["upload", "download"], nbytes: int) -> None:
    with lock:
        totals[f"{direction}s"] += 1
        totals[f"{direction}_bytes"] += nbytes
