"""What Linux says of the host's processor. OpenCL's runtimes disagree on which cache they report."""

import platform
from contextlib import suppress
from functools import cache
from pathlib import Path

from custom_backend.runtime import ranks

_USUAL_CACHE = 1 << 20


@cache
def features() -> str:
    return _line_of("flags", "Features")


def name() -> str:
    return _line_of("model name").partition(":")[2].strip() or platform.machine()


def _line_of(*titles: str) -> str:
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        return next((line for line in lines if line.startswith(titles)), "")
    return ""


@cache
def core_cache_bytes() -> int:
    """The second-level cache, which is the largest that a core has to itself."""
    for level in Path(f"/sys/devices/system/cpu/cpu{ranks.own_cores()[0]}/cache").glob("index*"):
        with suppress(OSError, ValueError):
            if int((level / "level").read_text()) == 2:
                return int((level / "size").read_text().strip().removesuffix("K")) << 10
    return _USUAL_CACHE


def needs_stream_prefetch() -> bool:
    """Asking ahead speeds up a contiguous stream on cores with AVX-512, and slows it on AMD's Zen 3."""
    return "avx512f" in features()
