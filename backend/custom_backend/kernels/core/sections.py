"""Lets one program use the eager kernels' arithmetic in several dtypes.

The lines from `#pragma arithmetic(float32, single)` to `#pragma end` see elementary.cl with that
dtype as T, under names that no other section has. With `lanes` for `single`, they see it ON_VECTORS.
"""

import re
from functools import cache

import pyopencl as cl

from custom_backend.dtypes import BY_NAME
from custom_backend.kernels.core.library import Macros, definitions, generated, with_includes
from custom_backend.runtime.device import Device

_SECTION = re.compile(
    r"^#pragma arithmetic\((\w+), (single|lanes)\)$(.*?)^#pragma end$", re.M | re.S
)
_DECLARED = re.compile(r"^(?:INLINE \w+ |DEFINE_\w+\(|typedef [\w()]+ )(\w+)", re.M)
_MACRO = re.compile(r"^#define (\w+)", re.M)


def with_sections(source: str) -> str:
    """`source` has included core/types.cl, and has defined none of the macros of arithmetic.cl."""
    return _SECTION.sub(lambda match: _section(match[1], match[2], match[3]), source)


def with_prelude(device: Device, prelude: str, file: str, name: str, macros: Macros) -> cl.Kernel:
    """As `library.kernel`, with generated text in front of the macros. That may have sections."""
    includes = (f'#include "{path}"' for path in file.split())
    text = "\n".join([prelude, *definitions(macros), *includes])
    return generated(device, text, name, with_sections)


def _section(dtype: str, variant: str, functions: str) -> str:
    header, names = _header()
    macros = definitions({"T": BY_NAME[dtype], "ON_VECTORS": variant == "lanes"})
    text = "\n".join([*macros, names.sub(rf"\g<0>_of_{dtype}_{variant}", header + functions)])
    return "\n".join([text, *(f"#undef {name}" for name in _MACRO.findall(text))])


@cache
def _header() -> tuple[str, re.Pattern[str]]:
    header = with_includes("pointwise/elementary.cl", {"core/types.cl"})
    return header, re.compile(rf"\b({'|'.join(set(_DECLARED.findall(header)))})\b")
