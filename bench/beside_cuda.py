"""Whole programs beside CUDA, on a machine whose torch has it. Nothing is downloaded.

Both sides compute in float32, so cuDNN's TF32 is off. CUDA's steps run in a second process, since
it cannot train once our device is registered.
"""

import importlib.util
import multiprocessing
import sys
import time

import torch

import harness
import programs
import workloads
from tables import ERROR, SPEED, TENTHS, TEXT, Table

PROGRAMS = ["gnn", "dlrm", "moe", "lstm", "speech_ctc", "mobilenet", "diffusion", "gat", "ppo"]
NEEDS = {"diffusion_train": "diffusers", "gat_train": "torch_geometric"}
ROUNDS = 9


def milliseconds(name, device):
    torch.backends.cudnn.allow_tf32 = False
    step = (vars(workloads) | vars(programs))[f"work_{name}"](device)

    def seconds(function):
        start = time.perf_counter()
        function()
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - start

    return 1e3 * harness.alternate([step], ROUNDS, seconds)[0]


def measure(name, with_cuda):
    from models import checked_error, program
    from torch_custom import readback

    cuda = with_cuda.apply(milliseconds, (name, "cuda"))
    with readback.strict():
        error = checked_error(name, program(name)("custom")(), program(name)("cpu")())
        device = milliseconds(name, "custom")
    return cuda, device, cuda / device, error


def main():
    names = harness.chosen_names([f"{name}_train" for name in PROGRAMS], __doc__)
    if not torch.cuda.is_available():
        sys.exit("This torch has no CUDA device to compare with.")
    columns = {"Program": TEXT, "CUDA ms": TENTHS, "Device ms": TENTHS, "Speed": SPEED}
    with (
        multiprocessing.get_context("spawn").Pool(1) as with_cuda,
        Table("cuda", columns | {"Largest error": ERROR}) as table,
    ):
        for name in names:
            if importlib.util.find_spec(NEEDS.get(name, "torch")):
                table.add(name, *measure(name, with_cuda))
            else:
                print(f"Leaving out {name}, which needs {NEEDS[name]}.")


if __name__ == "__main__":
    main()
