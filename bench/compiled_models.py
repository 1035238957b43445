"""The programs of models.py under torch.compile, beside our eager mode and the CPU's two.

Each has a process of its own, and one before it with empty caches. Name some as arguments to run only those.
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


def measure(name, sides):
    """The seconds of the first compiled step, and then of a usual step on each side."""
    fused, first = program(name, "custom", True), []
    with readback.strict():
        start = harness.seconds(lambda: first.extend(one.detach().cpu() for one in fused()))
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


def empty_caches(folder):
    """Only the C++ that the first import builds is kept."""
    for built in configured_folder("kernels").parent.iterdir():
        if built.name != "kernels":
            Path(folder, built.name).symlink_to(built)
    return {"TORCH_CUSTOM_CACHE_DIR": folder, "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(LIMITS))
    parser.add_argument(
        "--quick", action="store_true", help="keep the caches, and leave out the CPU"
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
    print(
        "\n| Program | Compiled ms | Our eager | CPU eager | CPU compiled | Cold start s | Warm s | Error |"
    )
    print("|---|" + "--:|" * 7)
    sides = ["eager"] if given.quick else ["eager", "cpu", "cpu compiled"]
    ratios = {side: [] for side in sides}
    for name in given.names:
        with tempfile.TemporaryDirectory() as folder:
            caches = {} if given.quick else empty_caches(folder)
            cold = "" if given.quick else f"{in_a_process(name, [], **caches)['first']:.0f}"
            found = in_a_process(name, sides, **caches)
        for side in sides:
            ratios[side].append(found[side] / found["compiled"])
        cells = [f"{ratios[side][-1]:.2f}x" for side in sides] + [""] * (3 - len(sides))
        cells += [cold, f"{found['first']:.1f}", f"{found['error']:.0e}"]
        print(f"| {name} | {found['compiled'] * 1e3:.0f} | {' | '.join(cells)} |", flush=True)
    for side, each in ratios.items():
        print(
            f"\nAgainst {side}: geometric mean {statistics.geometric_mean(each):.2f}x, lowest {min(each):.2f}x"
        )


if __name__ == "__main__":
    main()
