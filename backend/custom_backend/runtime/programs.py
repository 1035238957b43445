"""Builds OpenCL programs, and keeps their binaries on disk."""

import hashlib
import os
import struct
import sys
import tempfile
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pyopencl as cl
from pyopencl import _cl

from custom_backend.cache import configured_folder
from custom_backend.errors import DeviceError
from custom_backend.runtime import native, processor
from custom_backend.runtime.discovery import DeviceInfo

_DIGEST_BYTES = hashlib.sha256().digest_size
# PoCL has a cache of its own, and asking it for a binary compiles the program a second time.
_UNCACHED_RUNTIMES = ("pocl", "oclgrind")
_COMPILER_VARIABLES = ("AMD_OCL_BUILD_OPTIONS", "CL_CONFIG_CPU_TARGET_ARCH", "IGC_")
_NOTICE_AFTER_SECONDS = 1.5
_ARGUMENT_BITS = struct.Struct("Q")

_seconds_building = 0.0


class Built(NamedTuple):
    program: cl.Program
    kernel: cl.Kernel
    const_arguments: int  # a bit for each pointer that the kernel is known not to write through


def options_for(info: DeviceInfo) -> list[str]:
    options = ["-cl-std=CL1.2"]
    if info.handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
        options.append("-cl-fp32-correctly-rounded-divide-sqrt")
    if info.runtime in ("pocl", "nvidia"):  # their compilers count warnings on the user's terminal
        options.append("-w")
    return options


def build(context: cl.Context, info: DeviceInfo, source: str, name: str) -> Built:
    # Only a program from source can be asked about its arguments, so the answer is kept with its binary.
    more = ["-cl-kernel-arg-info"] if info.is_native_cpu else []
    subject = options_for(info), source, _ARGUMENT_BITS.format
    path = None if info.runtime in _UNCACHED_RUNTIMES else binary_path(info, *subject)
    if path and (kept := load(path)):
        with suppress(cl.Error):
            program = built(context, info, kept[_ARGUMENT_BITS.size :])
            return Built(program, cl.Kernel(program, name), *_ARGUMENT_BITS.unpack_from(kept))
    program = from_source(context, info, source, f"The kernel {name}", *more)
    kernel = cl.Kernel(program, name)
    bits = _const_arguments(kernel) if more else 0
    if path:
        store(path, _ARGUMENT_BITS.pack(bits) + program.binaries[0])
    return Built(program, kernel, bits)


def _const_arguments(kernel: cl.Kernel) -> int:
    positions = range(min(kernel.num_args, 8 * _ARGUMENT_BITS.size))
    found: Any = [kernel.get_arg_info(n, cl.kernel_arg_info.TYPE_QUALIFIER) for n in positions]
    return sum(1 << n for n in positions if found[n] & cl.kernel_arg_type_qualifier.CONST)


def from_source(
    context: cl.Context, info: DeviceInfo, source: str, title: str, *options: str
) -> cl.Program:
    start = time.monotonic()
    try:
        program = built(context, info, source, *options)
    except cl.Error as error:
        raise DeviceError(f"{title} failed to build on {info.name}: {error}") from None
    native.count_build()
    _explain_wait(info, time.monotonic() - start)
    return program


def built(context: cl.Context, info: DeviceInfo, code: str | bytes, *options: str) -> cl.Program:
    """From source or a binary. Not by `cl.Program.build`, which adds PYOPENCL_BUILD_OPTIONS to ours."""
    make: Any = _cl._Program
    program = make(context, code) if isinstance(code, str) else make(context, [info.handle], [code])
    # Intel logs its successes too.
    with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
        program.build(" ".join([*options_for(info), *options]).encode(), [info.handle])
    return cl.Program(program)


def _explain_wait(info: DeviceInfo, seconds: float) -> None:
    """Once in a process, when the builds have taken long enough to be felt."""
    global _seconds_building
    before, _seconds_building = _seconds_building, _seconds_building + seconds
    if before < _NOTICE_AFTER_SECONDS <= _seconds_building:
        text = f"torch-custom: building kernels for {info.name}. Later runs find them in a cache."
        print(text, file=sys.stderr, flush=True)


def binary_path(info: DeviceInfo, *subject: object) -> Path:
    """For what a compiler has made. Drivers have variables of their own that change that."""
    variables = sorted(
        item for item in os.environ.items() if item[0].startswith(_COMPILER_VARIABLES)
    )
    return cache_path(info, variables, *subject)


def cache_path(info: DeviceInfo, *subject: object) -> Path:
    """Virtual machines give different processors one name, and may share a home folder."""
    key = (info.platform, info.name, info.driver_version, processor.features(), *subject)
    return configured_folder("kernels") / hashlib.sha256(repr(key).encode()).hexdigest()


def load(path: Path) -> bytes | None:
    """A driver may crash on a damaged binary, so each file starts with its digest."""
    try:
        data = path.read_bytes()
    except OSError:
        return None
    digest, binary = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
    return binary if hashlib.sha256(binary).digest() == digest else None


def store(path: Path, binary: bytes) -> None:
    with suppress(OSError):  # without a cache, programs are only slower to start
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(hashlib.sha256(binary).digest() + binary)
            os.replace(draft, path)
