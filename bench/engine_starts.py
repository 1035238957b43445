"""Seconds to the first result, and peak memory, of the device and of the engines, in float32.

Each figure has a process of its own, and counts from the end of its imports. Cold, the device has empty kernel and
Inductor caches, and an engine must first have the model exported. Warm, those are there.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import engines
import harness
from custom_backend.cache import configured_folder
from tables import TENTHS, TEXT, WHOLE, Table

MODELS = ("MiniLM-L6, 1 x 24", "BERT-base, 1 x 128", "ResNet-50, 1", "MobileNetV2, 1")
CALLS = 5


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def in_this_process(name, side, folder):
    path, x = Path(folder, "model.onnx"), engines.CASES[name][1]()
    before, start = peak_mib(), time.perf_counter()
    if side == "export":
        engines.export(*engines.load(name), path)
        return time.perf_counter() - start, 0
    if side == "Device":
        call = engines.on_device(*engines.load(name), torch.float32)
    elif side == "OpenVINO":
        call = engines.on_openvino(path, x, torch.float32)
    else:
        call = engines.on_onnx_runtime(path, x)
    with torch.no_grad():
        call()
        seconds = time.perf_counter() - start
        harness.repeated(CALLS, call)()
    return seconds, peak_mib() - before


def in_a_process(name, side, folder):
    caches = {"TORCH_CUSTOM_CACHE_DIR": folder, "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
    command = [sys.executable, __file__, "--child", name, side, folder]
    done = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def main():
    engines.quieten()
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(in_this_process(*sys.argv[2:])))
        return
    columns = {
        "Model, batch": TEXT,
        "Side": TEXT,
        "Cold s": TENTHS,
        "Warm s": TENTHS,
        "Peak MiB": WHOLE,
    }
    with Table("engine_starts", columns) as table:
        for name in harness.chosen_names(MODELS, __doc__):
            with tempfile.TemporaryDirectory() as folder:
                for built in ("queue", "shim"):
                    Path(folder, built).symlink_to(configured_folder(built))
                cold, warm = (in_a_process(name, "Device", folder) for _ in range(2))
                table.add(name, "Device", cold[0], *warm)
                exporting, _ = in_a_process(name, "export", folder)
                for side in ("ONNX Runtime", "OpenVINO"):
                    seconds, peak = in_a_process(name, side, folder)
                    table.add(name, side, exporting + seconds, seconds, peak)


if __name__ == "__main__":
    main()
