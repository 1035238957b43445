"""Runs benchmarks, each in a process of its own, and stores their tables as one run."""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from datetime import date
from importlib import metadata
from pathlib import Path

import harness
import torch_custom  # noqa: F401
from tables import FOLDER_VARIABLE

HERE = Path(__file__).parent
LATEST = HERE.parent / "build" / "bench.json"
BENCHMARKS = [
    "cold_start",
    "loops",
    "small_ops",
    "models",
    "engines",
    "engine_starts",
    "generation",
    "llama",
    "fusion",
    "compiled_models",
    "indexing",
    "ragged",
    "vision",
    "matmul",
    "grouped",
    "quant",
    "distributed",
    "convolution",
    "reductions",
    "random_numbers",
    "linalg",
]
PEERS = ["torch", "numpy", "onnxruntime", "openvino", "llama-cpp-python", "torchao", "torchvision"]


def commit():
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    return subprocess.run(command, cwd=HERE, capture_output=True, text=True).stdout.strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=BENCHMARKS)
    names = parser.parse_args().names
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"no benchmark is named {', '.join(unknown)}; see {', '.join(BENCHMARKS)}")
    if "vision" in names and not importlib.util.find_spec("torchvision"):
        print("Leaving out vision, which needs torchvision.")
        names = [name for name in names if name != "vision"]
    versions = {
        package.name.replace("_", "-"): package.version for package in metadata.distributions()
    }
    run = {"commit": commit(), "date": str(date.today()), **harness.machine()}
    run["versions"] = {name: versions.get(name) for name in PEERS}
    print(json.dumps(run, indent=1))

    failed = []
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            print(f"\n== {name}", flush=True)
            command = [sys.executable, HERE / f"{name}.py"]
            if subprocess.run(command, env=os.environ | {FOLDER_VARIABLE: folder}).returncode:
                failed.append(name)
        run["tables"] = [json.loads(file.read_text()) for file in sorted(Path(folder).iterdir())]
    run["failed"] = failed
    LATEST.parent.mkdir(exist_ok=True)
    LATEST.write_text(json.dumps(run) + "\n")
    print(f"\nWrote {LATEST}")
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
