"""Runtimes that the loader would not find, or could not load, by itself. None of this needs torch."""

import subprocess
from pathlib import Path

import pytest

import processes
from custom_backend.runtime import loader

RUNTIME = """
from custom_backend import dtypes, view
from custom_backend.kernels.copy.copy import fill
from custom_backend.kernels.core import transfers
from custom_backend.runtime import devices
x = view.scratch(devices.get(0), [300_000], dtypes.UINT8)
fill(x, b"*")
print(devices.describe(0).runtime, transfers.read_element(x, "scalar"))
"""
POCL = Path("/etc/OpenCL/vendors/pocl.icd")
ASK_FIRST = """
import contextlib, pyopencl
with contextlib.suppress(pyopencl.Error):
    pyopencl.get_platforms()
"""
needs_embedded = pytest.mark.skipif(not loader._embedded_runtime(), reason="it is not installed")


@pytest.fixture
def no_icd_files(tmp_path):
    (tmp_path / "vendors").mkdir()
    return {"OPENCL_VENDOR_PATH": tmp_path / "vendors", "TORCH_CUSTOM_DEVICES": None}


def library(folder, name, *needed):
    """One with no code of its own. Returns a line that loads it."""
    command = ["c++", "-shared", f"-Wl,-soname,{name},--no-as-needed", "-o", folder / name]
    command += [*(f"-l:{other}" for other in needed), "-x", "c++", "-"]
    subprocess.run(command, input=b"", check=True)
    return f"import ctypes; ctypes.CDLL({str(folder / name)!r})\n"


@pytest.mark.parametrize("prelude", ["", ASK_FIRST], ids=["first", "after PyOpenCL"])
def test_a_vendors_library_without_an_icd_file_is_used(tmp_path, no_icd_files, prelude):
    processes.needs("PoCL", POCL.exists())
    library(tmp_path, "libnvidia-opencl.so.1", Path(POCL.read_text().strip()).name)
    environment = no_icd_files | {"TORCH_CUSTOM_DEVICES": "pocl"}
    assert "pocl" in processes.run(processes.python(RUNTIME, ""), **environment).stderr
    found = processes.output_of(RUNTIME, prelude, LD_LIBRARY_PATH=tmp_path, **environment)
    assert found == "pocl b'*'"


@needs_embedded
def test_the_embedded_runtime_works_after_pyopencl_has_listed_the_platforms(no_icd_files):
    assert processes.output_of(RUNTIME, ASK_FIRST, **no_icd_files) == "intel b'*'"


@needs_embedded
def test_the_embedded_runtime_works_beside_an_older_tbb(tmp_path, no_icd_files):
    older = library(tmp_path, "libtbb.so.12")
    assert processes.output_of(RUNTIME, older, **no_icd_files) == "intel b'*'"


@needs_embedded
def test_a_runtime_that_cannot_load_gives_the_linkers_reason(tmp_path, no_icd_files):
    result = processes.run(
        processes.python(RUNTIME, library(tmp_path, "libintlc.so.5")), **no_icd_files
    )
    assert (
        "embedded CPU runtime cannot be loaded" in result.stderr
        and "undefined symbol" in result.stderr
    )
    assert "pip install" not in result.stderr
