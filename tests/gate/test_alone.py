"""The gate installed by itself, as the owner of another backend gets it."""

import shutil
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

import processes
from processes import ROOT

WITHOUT_OUR_DEVICE = """
import sys
sys.modules.update(dict.fromkeys(["torch_custom", "custom_backend", "pyopencl"]))
"""


def test_it_needs_only_a_part_of_what_the_product_needs():
    alone, whole = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT / "gate", ROOT)
    )
    assert alone["version"] == whole["version"]
    assert set(alone["dependencies"]) < set(whole["dependencies"])
    assert not [name for name in alone["dependencies"] if "opencl" in name or "intel" in name]


@pytest.mark.slow
def test_its_wheel_gates_another_backend_and_draws_the_dashboard(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "gate", source, ignore=shutil.ignore_patterns("__pycache__", "build"))
    built = processes.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]
    )
    assert built.returncode == 0, built.stderr
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"custom_gate"}
    (site / "sitecustomize.py").write_text(WITHOUT_OUR_DEVICE)
    shutil.copy(Path(__file__).with_name("python_backend.py"), tmp_path)

    def gate(command):
        words = [sys.executable, "-m", "custom_gate", *command.split()]
        return processes.run(words, cwd=tmp_path, PYTHONPATH=site)

    finished = gate(
        "run --device plain --import python_backend --ops =cos --profile ci --jobs 1 --dtypes float32 --suite opinfo"
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert gate("report gate-results/results.json").returncode == 0
    for command, message in (("run", "torch-custom is not installed"), ("status", "--baseline")):
        finished = gate(command)
        assert finished.returncode == 2 and message in finished.stderr
