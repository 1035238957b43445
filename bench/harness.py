"""The timing method that every benchmark shares."""

import argparse
import os
import statistics
import sys
import time

import torch

from custom_gate.running.speed import WARM_MALLOC
from custom_gate.speed.measuring import processor

# These would keep NumPy from its best kernels.
OPENBLAS_LIMITS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
OPENBLAS_SHORT_SPIN = {"OPENBLAS_THREAD_TIMEOUT": "24"}  # idle threads spin 2^24 cycles, not 2^28
PAUSE_SECONDS = 0.02  # lets the other side's spinning worker threads go to sleep


def restart_with_warm_malloc():
    if any(os.environ.get(name) != value for name, value in WARM_MALLOC.items()):
        kept = {name: value for name, value in os.environ.items() if name not in OPENBLAS_LIMITS}
        environment = kept | WARM_MALLOC | OPENBLAS_SHORT_SPIN
        os.execve(sys.executable, [sys.executable, *sys.argv], environment)


def chosen_names(names, description):
    """The cases whose names contain a word of the command line, or all of them."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("words", nargs="*", help="run only the cases whose names contain one")
    words = parser.parse_args().words
    if unknown := [word for word in words if not any(word in name for name in names)]:
        parser.error(f"no case matches {', '.join(unknown)}. The cases are: {', '.join(names)}")
    return [name for name in names if not words or any(word in name for word in words)]


def seconds(function):
    """One call, with all the device work that it queued."""
    time.sleep(PAUSE_SECONDS)
    start = time.perf_counter()
    function()
    torch.custom.synchronize()
    return time.perf_counter() - start


def alternate(functions, rounds, timer=seconds):
    """The median seconds of each function. They take turns, so noise falls on all alike."""
    for function in functions * 2:
        timer(function)
    times = [[timer(function) for function in functions] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def repeated(calls, function, *arguments):
    def run():
        for _ in range(calls):
            function(*arguments)

    return run


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


def machine():
    device = torch.custom.get_device_properties()
    return {
        "processor": processor(),
        "threads": torch.get_num_threads(),
        "device": f"{device.name.strip()} ({device.runtime} {device.driver_version})",
    }
