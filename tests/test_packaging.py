"""The project as users get it: built without torch, installed elsewhere, run from outside."""

import shutil
import sys
import tarfile
import zipfile

import pytest

import processes
from processes import ROOT

SOURCE_ROOTS = ("backend", "torch_ext", "gate")


@pytest.mark.slow
def test_a_wheel_built_from_the_sdist_works_outside_the_checkout(tmp_path):
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    shutil.copytree(
        ROOT, checkout, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    )
    stale = checkout / "build/lib/torch_custom/ops/copy/renamed_since.py"
    stale.parent.mkdir(parents=True)
    stale.touch()
    processes.run([sys.executable, "setup.py", "build_py"], cwd=checkout)
    assert stale.with_name("copy.py").exists() and not stale.exists()
    shutil.rmtree(checkout / "build")

    built = processes.run(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, checkout]
    )
    assert built.returncode == 0, built.stderr
    (wheel,), (sdist,) = tmp_path.glob("*.whl"), tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert any(name.endswith("constraints.txt") for name in archive.getnames())
    zipfile.ZipFile(wheel).extractall(site)

    for root in SOURCE_ROOTS:
        for source in (checkout / root).rglob("*.*"):
            is_packaging = source.name == "pyproject.toml"  # of the gate alone
            if source.is_file() and not is_packaging and "egg-info" not in str(source):
                assert (site / source.relative_to(checkout / root)).exists()
    shutil.rmtree(checkout)
    code = "print(torch_custom.__file__, torch.ones(3, device='custom')[[0, 0]].sum().item())"
    result = processes.run(processes.python(code), cwd=tmp_path, PYTHONPATH=site)
    assert result.stdout == f"{site}/torch_custom/__init__.py 2.0\n", result.stderr


def test_the_demo():
    result = processes.run([sys.executable, ROOT / "examples" / "demo.py"])
    assert result.returncode == 0, result.stderr
    losses = [float(line.split()[-1]) for line in result.stdout.splitlines() if ": loss " in line]
    assert losses[-1] < losses[0] / 20
    assert "IndexError: index 1007 is out of bounds" in result.stdout
    assert "all 200000 ratings" in result.stdout and ", 0 host fallbacks" in result.stdout
    assert "FallbackError: demo::median" in result.stdout
    assert len(result.stdout.splitlines()) <= 16 and "Warning" not in result.stderr


def test_the_demo_says_when_its_model_cannot_be_downloaded(tmp_path):
    command = [sys.executable, ROOT / "examples" / "generate.py"]
    result = processes.run(command, HF_HOME=tmp_path, HF_HUB_CACHE=tmp_path, HF_HUB_OFFLINE=1)
    assert result.returncode == 0, result.stderr
    assert "distilgpt2 could not be downloaded" in result.stdout
