"""The programs of models.py under torch.compile, beside our eager mode and the CPU's two.

Each has a process of its own.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

import harness
import models
import workloads
from custom_backend.cache import configured_folder
from tables import ERROR, SPEED, TENTHS, TEXT, WHOLE, Table
from torch_custom import readback

ROUNDS = 5
# The programs that compile in the shortest time, a usual one and the longest.
STARTS = ["lstm_train", "gpt2_generate", "mobilenet_train"]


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
    mode = compiled_mode(device) if is_compiled else workloads.EAGER
    return models.program(name)(device, mode)


def processor_seconds():
    return sum(os.times()[:4])


def first_step(name):
    """The compiled step, its first results, and the processor seconds that those took."""
    step, before = program(name, "custom", True), processor_seconds()
    results = [tensor.detach().cpu() for tensor in step()]
    return step, results, processor_seconds() - before


def time_steps(name, with_cpu):
    """The largest error against our eager mode, and the seconds of a step on each side."""
    compiled, results, _ = first_step(name)
    steps = [compiled, eager := program(name, "custom", False)]
    error = models.checked_error(name, results, [tensor.cpu() for tensor in eager()])
    if with_cpu:
        steps += [program(name, "cpu", is_compiled) for is_compiled in (False, True)]
    return error, *harness.alternate(steps, ROUNDS)


def in_a_process(name, *flags, **environment):
    command = [sys.executable, __file__, name, "--child", *flags]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def start_times(name):
    """With empty caches, but for the C++ that the first import builds, and then with what that left."""
    with tempfile.TemporaryDirectory() as folder:
        for built in ("queue", "shim"):
            Path(folder, built).symlink_to(configured_folder(built))
        caches = {"TORCH_CUSTOM_CACHE_DIR": folder, "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
        return [in_a_process(name, "--starts", **caches) for _ in range(2)]


def report_starts(names):
    with Table("compile_times", {"Program": TEXT, "Cold s": WHOLE, "Warm s": TENTHS}) as table:
        for name in names:
            table.add(name, *start_times(name))


def report_steps(names, with_cpu):
    columns = {"Program": TEXT, "Compiled ms": WHOLE, "Largest error": ERROR}
    columns |= {"Speed against our eager mode": SPEED}
    if with_cpu:
        columns |= {"CPU eager ms": WHOLE, "CPU compiled ms": WHOLE, "Speed": SPEED}
    with Table("compiled_models", columns) as table:
        for name in names:
            error, compiled, eager, *cpu = in_a_process(name, *([] if with_cpu else ["--no-cpu"]))
            against_cpu = [1e3 * cpu[0], 1e3 * cpu[1], min(cpu) / compiled] if with_cpu else []
            table.add(name, 1e3 * compiled, error, eager / compiled, *against_cpu)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="run only these programs")
    parser.add_argument(
        "--starts", action="store_true", help="time only the first step, cold and warm"
    )
    parser.add_argument(
        "--no-cpu", action="store_true", help="leave out the CPU, whose C++ is slow to build"
    )
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    harness.restart_with_warm_malloc()
    if unknown := set(given.names) - set(models.LIMITS):
        parser.error(f"no program is named {', '.join(unknown)}")
    if given.child:
        [name] = given.names
        with readback.strict():
            found = first_step(name)[2] if given.starts else time_steps(name, not given.no_cpu)
        print(json.dumps(found))
    elif given.starts:
        report_starts(given.names or models.LIMITS)
    else:
        report_steps(given.names or models.LIMITS, not given.no_cpu)
        if not given.names:
            report_starts(STARTS)


if __name__ == "__main__":
    main()
