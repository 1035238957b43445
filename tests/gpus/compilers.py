"""Compiles a program for a GPU that is not here, and reads what its kernel needs."""

import hashlib
import json
import os
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "torch-custom")
TOOLS = Path(os.environ.get("GPU_COMPILERS") or _CACHE / "gpu-compilers")  # from .ci/gpu-compilers
_OPTIONS = ["-cl-std=CL1.2", "-cl-fp32-correctly-rounded-divide-sqrt"]
_CLANG = ["usr/lib/llvm-19/bin/clang", "-x", "cl", *_OPTIONS, "-O3", "-S", "k.cl", "-o", "k.s"]
_LIBRARIES = ("usr/lib/x86_64-linux-gnu", "usr/lib/llvm-19/lib", "usr/lib/llvm-14/lib")


class CompileError(Exception):
    pass


class Figures(NamedTuple):
    registers: int  # 32-bit words for each work-item
    spilled: int  # bytes for each work-item
    scratch: int  # likewise: private memory outside the registers, spills included
    local: int  # bytes for each group
    float64: int = 0  # instructions. Intel's binaries are not searched.
    uses_matrix_units: bool = False


def _run(folder, tool, *arguments):
    libraries = os.pathsep.join(str(TOOLS / library) for library in _LIBRARIES)
    done = subprocess.run(
        [TOOLS / tool, *arguments], cwd=folder, env={"LD_LIBRARY_PATH": libraries}, text=True,
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace",
    )  # fmt: skip
    if done.returncode:
        raise CompileError(done.stdout[-3000:] or f"{tool} ended with {done.returncode}")
    return done.stdout


def _most(pattern, text, default=None):
    """Raises if the compiler no longer says what it always did."""
    return max([*map(int, re.findall(pattern, text)), *([] if default is None else [default])])


def _for_amd(folder, processor):
    bitcode = f"--rocm-device-lib-path={TOOLS}/usr/lib/llvm-17/lib/clang/17/amdgcn/bitcode"
    _run(folder, *_CLANG, "-target", "amdgcn-amd-amdhsa", f"-mcpu={processor}", bitcode)
    text = (folder / "k.s").read_text()
    return Figures(
        _most(r"\.vgpr_count: +(\d+)", text),
        4 * _most(r"\.vgpr_spill_count: +(\d+)", text),
        _most(r"\.private_segment_fixed_size: +(\d+)", text),
        _most(r"\.group_segment_fixed_size: +(\d+)", text),
        # AMD's own float functions widen a number to read its exponent.
        len(re.findall(r"^\tv_(?!cvt_f64_f32|frexp_exp)\w+_f64", text, re.M)),
        bool(re.search(r"^\tv_(mfma|wmma)_f32_16x16x16", text, re.M)),
    )


def _for_nvidia(folder, processor):
    library = [
        "-Xclang",
        "-mlink-builtin-bitcode",
        "-Xclang",
        f"{TOOLS}/usr/lib/clc/nvptx64--nvidiacl.bc",
    ]
    _run(folder, *_CLANG, "-target", "nvptx64-nvidia-nvcl", f"-march={processor}", *library)
    log = _run(folder, "pypi/nvidia/cuda_nvcc/bin/ptxas", "-v", f"-arch={processor}", "k.s")
    return Figures(
        _most(r"Used (\d+) registers", log),
        _most(r"(\d+) bytes spill stores", log),
        _most(r"(\d+) bytes (?:stack frame|cumulative stack)", log),
        _most(r"(\d+) bytes smem", log, 0),
        len(re.findall(r"^\t\w[\w.]*\.f64", (folder / "k.s").read_text(), re.M)),
        "\tmma.sync.aligned.m16n8k16." in (folder / "k.s").read_text(),
    )


def _for_intel(folder, processor):
    """Its figures are for a thread, which runs `simd_size` work-items."""
    output = ["--format", "zebin", "-output", "k", "-output_no_suffix"]
    options = ["-device", processor, "-options", " ".join(_OPTIONS)]
    _run(folder, "usr/bin/ocloc", "compile", "-file", "k.cl", *options, *output)
    binary = (folder / "k").read_bytes().decode("latin-1")
    text = re.search(r"kernels:\n.*?\n(?=\w|  - name: +Intel_Symbol)", binary, re.S)[0]
    width, words = _most(r"simd_size: +(\d+)", text), 16 if processor == "pvc" else 8
    buffers = [
        (usage, int(size) // (1 if "is_simt_thread" in rest else width))
        for usage, size, rest in re.findall(r"usage: +(\w+)\n +size: +(\d+)((?:\n {8}.*)*)", text)
    ]
    return Figures(
        _most(r"grf_count: +(\d+)", text) * words // width,
        sum(size for usage, size in buffers if usage != "private_space"),
        sum(size for _, size in buffers),
        _most(r"slm_size: +(\d+)", text, 0),
        uses_matrix_units=bool(re.search(r"has_dpas: +true", text)),
    )


class Target(NamedTuple):
    compile: object
    facts: dict  # how its driver describes it, for `PaperGpu.become`


_AMD, _INTEL = {"runtime": "amd", "vendor": 0x1002}, {"runtime": "intel", "vendor": 0x8086}
_NVIDIA = {"runtime": "nvidia", "vendor": 0x10DE, "extensions": "cl_nv_device_attribute_query"}


def _with_xmx(*sub_group_sizes):
    extension = "cl_intel_subgroup_matrix_multiply_accumulate"
    return _INTEL | {"extensions": extension, "answers": {"sub_group_sizes_intel": sub_group_sizes}}


TARGETS = {
    "gfx90a": Target(_for_amd, _AMD | {"name": "gfx90a:sramecc+:xnack-"}),
    "gfx1100": Target(_for_amd, _AMD | {"name": "gfx1100"}),
    "sm_80": Target(
        _for_nvidia,
        _NVIDIA | {"name": "NVIDIA A100", "answers": {"compute_capability_major_nv": 8}},
    ),
    "dg2": Target(
        _for_intel,
        _with_xmx(8, 16, 32) | {"name": "Intel(R) Arc(TM) A770 Graphics", "has_float64": False},
    ),
    "pvc": Target(_for_intel, _with_xmx(16, 32) | {"name": "Intel(R) Data Center GPU Max 1100"}),
}


def figures_of(source, target):
    """Raises CompileError with the log. Results are kept beside the compilers that gave them."""
    key = hashlib.sha256(repr((_method(), target, source)).encode()).hexdigest()
    kept = TOOLS / "figures" / key
    if kept.exists():
        return Figures(*json.loads(kept.read_text()))
    kept.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=kept.parent) as name:
        folder = Path(name)
        (folder / "k.cl").write_text(source)
        figures = TARGETS[target].compile(folder, target)
        (folder / key).write_text(json.dumps(figures))
        (folder / key).replace(kept)
    return figures


@cache
def _method():
    return Path(__file__).read_text().partition("class Target(")[0]
