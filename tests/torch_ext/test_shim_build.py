"""The build's bookkeeping, with a stand-in compiler that copies the real library slowly."""

import os
import signal
import time

import pytest

import processes
from custom_backend.runtime import native
from torch_custom._shim import build

USE = "print(torch.ones(2, device='custom').sum().item())"


@pytest.fixture
def compiler(tmp_path):
    script = tmp_path / "compiler"
    script.write_text(
        "#!/bin/sh\nfor output; do :; done\n"
        'case "$output" in */queue-*) exec cp "$QUEUE" "$output";; esac\nhead -c 999 "$REAL" > "$output"\n'
        'echo $$ >> "$0.calls"\nsleep "$SECONDS_TO_BUILD"\ncp "$REAL" "$output"\n'
    )
    script.chmod(0o755)
    return {
        "CXX": script,
        "QUEUE": native._PATH,
        "REAL": build.library_path(),
        "TORCH_CUSTOM_CACHE_DIR": tmp_path / "cache",
        "SECONDS_TO_BUILD": 0,
    }


def calls(compiler):
    log = compiler["CXX"].with_suffix(".calls")
    return log.read_text().split() if log.exists() else []


@pytest.mark.slow
def test_concurrent_first_imports_share_one_build(compiler):
    racing = [
        processes.start(processes.python(USE), **compiler | {"SECONDS_TO_BUILD": 2})
        for _ in range(3)
    ]
    results = [processes.finish(process) for process in racing]
    assert [result.stdout for result in results] == ["2.0\n"] * 3
    assert (
        len(calls(compiler))
        == sum("building its C++ shim" in result.stderr for result in results)
        == 1
    )


@pytest.mark.slow
def test_a_killed_build_and_a_damaged_library_are_rebuilt(compiler):
    victim = processes.start(processes.python(USE), **compiler | {"SECONDS_TO_BUILD": 20})
    while not calls(compiler):
        assert victim.poll() is None
        time.sleep(0.05)
    victim.kill()
    os.kill(int(calls(compiler)[0]), signal.SIGKILL)
    assert processes.output_of(USE, **compiler) == "2.0"

    folder = compiler["TORCH_CUSTOM_CACHE_DIR"] / "shim"
    assert not list(folder.glob("*.partial"))
    (library,) = folder.glob("*.so")
    library.write_bytes(library.read_bytes()[:5000])
    assert processes.output_of(USE, **compiler) == "2.0"
    assert len(calls(compiler)) == 3


def test_an_unusable_cache_folder(compiler):
    compiler["TORCH_CUSTOM_CACHE_DIR"].write_text("a file, not a folder")
    assert processes.output_of(USE, **compiler) == "2.0"


@pytest.mark.parametrize(
    "named, path, cause", [("", "", "none was found"), ("false", os.defpath, "could not build")]
)
def test_a_missing_or_failing_compiler(monkeypatch, tmp_path, named, path, cause):
    for name, value in {
        "CXX": named,
        "PATH": path,
        "TORCH_CUSTOM_CACHE_DIR": str(tmp_path),
    }.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ImportError, match=rf"{cause}.*apt install g\+\+"):
        build.library_path()
