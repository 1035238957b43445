"""The timing method that every benchmark shares."""

import os
import platform
import statistics
import sys
import time
from pathlib import Path

import torch

# With these, glibc keeps freed memory, so the CPU is not charged for page faults on its outputs.
WARM_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "17179869184"}
# These would keep NumPy from its best kernels.
OPENBLAS_LIMITS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
OPENBLAS_RESTS = {"OPENBLAS_THREAD_TIMEOUT": "24"}  # its idle threads spin 2^24 cycles, not 2^28
SETTLE_SECONDS = 0.02  # lets the other side's spinning worker threads go to sleep


def restart_with_warm_malloc():
    if any(os.environ.get(name) != value for name, value in WARM_MALLOC.items()):
        kept = {name: value for name, value in os.environ.items() if name not in OPENBLAS_LIMITS}
        os.execve(sys.executable, [sys.executable, *sys.argv], kept | WARM_MALLOC | OPENBLAS_RESTS)


def seconds(function):
    """One call, with all the device work that it queued."""
    time.sleep(SETTLE_SECONDS)
    start = time.perf_counter()
    function()
    torch.custom.synchronize()
    return time.perf_counter() - start


def alternate(functions, rounds):
    """The median seconds of each function. They take turns, so noise falls on all alike."""
    for function in functions * 2:
        seconds(function)
    times = [[seconds(function) for function in functions] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def machine():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    facts = {key.strip(): value.strip() for key, _, value in (one.partition(":") for one in lines)}
    # A virtual machine gives several generations one name.
    kind = f"family {facts.get('cpu family')}, model {facts.get('model')}"
    device = torch.custom.get_device_properties()
    return (
        f"CPU: {facts.get('model name', platform.machine())} ({kind}, "
        f"{torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads, "
        f"torch {torch.__version__}\nDevice: {device.name} ({device.runtime} {device.driver_version})"
    )
