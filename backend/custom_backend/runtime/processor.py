"""What Linux says of the host's processor. OpenCL's runtimes disagree on which cache they report."""

from contextlib import suppress
from functools import cache
from pathlib import Path

from custom_backend.runtime import ranks

_USUAL_CACHE = 1 << 20


@cache
def features() -> str:
    """Its line of flags."""
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return ""


@cache
def core_cache_bytes() -> int:
    """The second-level cache, which is the largest that a core has to itself."""
    for level in Path(f"/sys/devices/system/cpu/cpu{ranks.own_cores()[0]}/cache").glob("index*"):
        with suppress(OSError, ValueError):
            if int((level / "level").read_text()) == 2:
                return int((level / "size").read_text().strip().removesuffix("K")) << 10
    return _USUAL_CACHE
