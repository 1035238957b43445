"""Turns a .cl file and its macro definitions into a kernel, once for each device."""

import re
import struct
from collections.abc import Callable
from functools import cache
from pathlib import Path

import pyopencl as cl

from custom_backend.dtypes import BY_NAME, DType
from custom_backend.errors import UnsupportedError
from custom_backend.runtime import devices, processor
from custom_backend.runtime.device import Device
from custom_backend.runtime.variables import Packed, number

_FOLDER = Path(__file__).parent.parent
_LONG = struct.Struct("q")
_INCLUDE = re.compile(r'^#include "(\w+/\w+\.cl)"$', re.MULTILINE)
_WIDE_TYPES = re.compile("|".join(name for name, dtype in BY_NAME.items() if dtype.needs_float64))

Macros = dict[str, int | str | DType]

# How casts to float8 round at the ends of its range. A binding sets them before any kernel is built.
conventions: Macros = {"E4M3_OVERFLOW": 0x7E, "E8M0_LEAST_HALFWAY": 0x400001}

_kernels: dict[tuple[object, ...], cl.Kernel] = {}
_generated: dict[tuple[object, ...], cl.Kernel] = {}
devices.keep_in_forked_child(_kernels)
devices.keep_in_forked_child(_generated)


def kernel(device: Device, file: str, name: str, **macros: int | str | DType) -> cl.Kernel:
    """Macros name dtypes and layout classes, never sizes or values, so the cache stays bounded.

    `file` is a path such as "copy/transpose.cl". Headers may come before it, separated by spaces.
    """
    key = (device, device.schedule, file, name, *macros.items())
    found = _kernels.get(key)
    if found is None:
        seen: set[str] = set()
        files = [with_includes(each, seen) for each in file.split()]
        source = "\n".join([*_preamble(device, name, macros, repr(macros)), *files])
        # If threads race to build it, all take the same one, so that their plans are equal.
        found = _kernels.setdefault(key, device.build(source, name))
    return device.require_group_size(found)


def generated(
    device: Device, text: str, name: str, expand: Callable[[str], str], **macros: int | str | DType
) -> cl.Kernel:
    """As `kernel`, for text that is in no file. `expand` gets it with its includes pasted in."""
    key = (device, device.schedule, text, name, *macros.items())
    found = _generated.get(key)
    if found is None:
        preamble = _preamble(device, name, macros, repr(macros) + text)
        source = "\n".join([*preamble, expand(_pasted(text, set()))])
        found = _generated.setdefault(key, device.build(source, name))
    return device.require_group_size(found)


@cache
def written_kernels() -> frozenset[str]:
    """Each as its file and its name, such as "copy/transpose.cl transpose"."""
    return frozenset(
        f"{file.parent.name}/{file.name} {name}"
        for file in _FOLDER.glob("*/*.cl")
        for name in re.findall(r"\b[A-Z_]*KERNEL (\w+)\(", file.read_text(encoding="utf-8"))
    )


def built_kernels() -> frozenset[str]:
    """Those that this process has needed, in the same form. Each is built just before its first launch."""
    keys = (*_kernels, *_generated)  # text with a prelude ends by including its file
    return frozenset(
        str(files).split()[-1].strip('"') + f" {name}" for _, _, files, name, *_ in keys
    )


def _preamble(device: Device, name: str, macros: Macros, naming_dtypes: str) -> list[str]:
    uses_float64 = bool(_WIDE_TYPES.search(naming_dtypes))
    if uses_float64 and not device.info.has_float64:
        raise UnsupportedError(f"{device.info.name} has no float64 or complex128; use float32.")
    return definitions(
        {
            f"BUILD_{name}": 1,  # a file's other kernels are left out, to save compile time
            "CPU_SCHEDULE": device.schedule.is_cpu,
            "NATIVE_CPU": device.schedule.is_cpu and device.info.is_native_cpu,
            "GROUP": device.schedule.group,
            "USES_FLOAT64": uses_float64,
            **({} if device.info.rounds_division else {"ROUGH_DIVISION": 1}),
            **({} if device.info.has_fma else {"LACKS_FMA": 1}),
            **(
                {"PREFETCHES_STREAMS": 1}
                if device.info.is_native_cpu and processor.needs_stream_prefetch()
                else {}
            ),
            **(conventions if "float8" in naming_dtypes else {}),
            **macros,
        }
    )


def definitions(macros: Macros) -> list[str]:
    lines = []
    for macro, value in macros.items():
        lines.append(f"#define {macro} {int(value) if isinstance(value, bool) else value}")
        if isinstance(value, DType):
            lines.append(f"#define {macro}_IS_{value.kind.upper()} 1")
            lines.append(f"#define {macro}_BYTES {value.size}")
    return lines


def with_includes(file: str, seen: set[str]) -> str:
    """Includes are pasted here, once each, so that the program cache's key covers them."""
    if file in seen:
        return ""
    seen.add(file)
    return _pasted(_read(file), seen)


def _pasted(text: str, seen: set[str]) -> str:
    return _INCLUDE.sub(lambda match: with_includes(match[1], seen), text)


@cache
def _read(file: str) -> str:
    return (_FOLDER / file).read_text(encoding="utf-8")


def longs(*values: int) -> list[Packed]:
    """Kernel arguments of type `long`."""
    return [_LONG.pack(value) if type(value) is int else number(value, "q") for value in values]
