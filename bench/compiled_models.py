"""The programs of models.py under torch.compile, beside our eager mode and the CPU's two.

Each has a process of its own. Name some as arguments to run only those.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

import harness
import models
import programs
import workloads
from custom_backend.cache import configured_folder
from torch_custom import readback

LIMITS = models.LIMITS | models.MORE_LIMITS
ROUNDS = 5


def compiled_mode(device):
    from transformers import CompileConfig

    settings = CompileConfig()
    settings._compile_all_devices = True  # or transformers would not compile for the CPU
    generation = {"cache_implementation": "static"} | (
        {"compile_config": settings} if device == "cpu" else {}
    )
    return workloads.Mode(
        partial(torch.compile, mode="reduce-overhead" if device == "custom" else None), generation
    )


def program(name, device, is_compiled):
    module = workloads if name in models.LIMITS else programs
    mode = compiled_mode(device) if is_compiled else workloads.EAGER
    return getattr(module, f"work_{name}")(device, mode)


def processor_seconds():
    return sum(os.times()[:4])


def measure(name, sides):
    """The processor seconds of the first compiled step, and then the seconds of a usual step on each side."""
    fused, before = program(name, "custom", True), processor_seconds()
    with readback.strict():
        first = [one.detach().cpu() for one in fused()]
        start = processor_seconds() - before
        if not sides:
            return {"first": start}
        steps = {"eager": program(name, "custom", False), "compiled": fused}
        error = models.checked_error(
            name, LIMITS[name], first, [one.cpu() for one in steps["eager"]()]
        )
        steps |= {
            side: program(name, "cpu", side == "cpu compiled") for side in sides if "cpu" in side
        }
        times = harness.alternate(list(steps.values()), ROUNDS)
    return {"first": start, "error": error, **dict(zip(steps, times, strict=True))}


def in_a_process(name, sides, **environment):
    command = [sys.executable, __file__, name, "--child", json.dumps(sides)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def starts(name):
    """With empty caches, but for the C++ that the first import builds, and then with what that left."""
    with tempfile.TemporaryDirectory() as folder:
        for built in ("queue", "shim"):
            Path(folder, built).symlink_to(configured_folder(built))
        caches = {"TORCH_CUSTOM_CACHE_DIR": folder, "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
        return [in_a_process(name, [], **caches)["first"] for _ in range(2)]


def print_starts(names):
    print("\n| Program | Cold s | Warm s |\n|---|--:|--:|")
    for name in names:
        print("| {} | {:.0f} | {:.1f} |".format(name, *starts(name)), flush=True)


def print_steps(names, sides):
    print(
        f"\n| Program | Compiled ms | {' | '.join(f'Against {one}' for one in sides)} | Largest error |"
    )
    print("|---|" + "--:|" * (len(sides) + 2))
    ratios = {side: [] for side in sides}
    for name in names:
        found = in_a_process(name, sides)
        for side in sides:
            ratios[side].append(found[side] / found["compiled"])
        cells = [f"{found['compiled'] * 1e3:.0f}", *(f"{ratios[side][-1]:.2f}x" for side in sides)]
        print(f"| {name} | {' | '.join(cells)} | {found['error']:.0e} |", flush=True)
    for side, each in ratios.items():
        print(
            f"Against {side}: geometric mean {statistics.geometric_mean(each):.2f}x, lowest {min(each):.2f}x"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(LIMITS))
    parser.add_argument(
        "--starts", action="store_true", help="time the first step instead, cold and warm"
    )
    parser.add_argument(
        "--no-cpu", action="store_true", help="leave out the CPU, whose C++ is slow to build"
    )
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    given = parser.parse_args()
    harness.restart_with_warm_malloc()
    if unknown := set(given.names) - set(LIMITS):
        sys.exit(f"There is no program named {', '.join(unknown)}.")
    if given.child is not None:
        print(json.dumps(measure(given.names[0], given.child)))
        return
    print(harness.machine())
    if given.starts:
        print_starts(given.names)
    else:
        print_steps(given.names, ["eager"] if given.no_cpu else ["eager", "cpu", "cpu compiled"])


if __name__ == "__main__":
    main()
