"""Picks the forms of dot.cl for a device. An instruction is used only once its probe has passed."""

import os
from functools import cache
from typing import NamedTuple

import numpy

from custom_backend.errors import DeviceError
from custom_backend.kernels.core.library import with_includes
from custom_backend.runtime import probe, processor
from custom_backend.runtime.discovery import DeviceInfo

PORTABLE = "portable"


class _Form(NamedTuple):
    name: str  # for x86, also the processor's flag
    lanes: int


# The fastest come first.
_PAIR_FORMS = (_Form("avx512_bf16", 16),)
_QUAD_FORMS = (
    _Form("avx512_vnni", 16),
    _Form("avx512bw", 16),
    _Form("avx_vnni", 8),
    _Form("avx2", 8),
    _Form("khr", 1),
)
_NAMES = (*(form.name for form in _PAIR_FORMS + _QUAD_FORMS), PORTABLE)


def pair_form(info: DeviceInfo, lanes: int) -> str | None:
    """For bfloat16. Without an instruction, widening is faster than the portable form."""
    is_asked_for = PORTABLE in _asked_for() and lanes > 1
    return _best(info, lanes, _PAIR_FORMS) or (PORTABLE if is_asked_for else None)


def quad_form(info: DeviceInfo, lanes: int) -> str:
    """For bytes."""
    return _best(info, lanes, _QUAD_FORMS) or PORTABLE


def _asked_for() -> list[str]:
    words = os.environ.get("TORCH_CUSTOM_DOTS", "").lower().replace(",", " ").split()
    for word in words:
        if word not in _NAMES:
            raise DeviceError(f"TORCH_CUSTOM_DOTS names {word!r}. Choose from {', '.join(_NAMES)}.")
    return words


def _best(info: DeviceInfo, lanes: int, forms: tuple[_Form, ...]) -> str | None:
    allowed = _asked_for() or _NAMES
    fitting = (one for one in forms if one.lanes == lanes and one.name in allowed)
    return next((one.name for one in fitting if _is_claimed(info, one) and _works(info, one)), None)


def _is_claimed(info: DeviceInfo, form: _Form) -> bool:
    if form.name == "khr":
        return "cl_khr_integer_dot_product" in info.handle.extensions.split()
    return info.is_native_cpu and form.name in processor.features().split()


@cache
def _works(info: DeviceInfo, form: _Form) -> bool:
    kind, example = ("PAIR", _pairs) if form in _PAIR_FORMS else ("QUAD", _quads)
    macros = {"BUILD_probe": 1, "LANES": form.lanes, f"{kind}_FORM": form.name.upper()}
    source = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    source += with_includes("matmul/dot.cl", set())
    operands, before, after = example(form.lanes)
    return probe.result_of(info, source, operands + before) == operands + after


def _pairs(lanes: int) -> tuple[bytes, bytes, bytes]:
    """The operands, and the rest of the probe's memory before and after."""
    a, b = (numpy.arange(4 * lanes, dtype=numpy.float32) * 37 % 101 - 50).reshape(2, lanes, 2)
    total = numpy.arange(lanes, dtype=numpy.float32)
    halves = numpy.stack([a, b]).view(numpy.uint32) >> 16
    return (
        halves.astype(numpy.uint16).tobytes(),
        total.tobytes(),
        (total + (a * b).sum(1)).tobytes(),
    )


def _quads(lanes: int) -> tuple[bytes, bytes, bytes]:
    a, b = (numpy.arange(8 * lanes) * 73 % 256).reshape(2, lanes, 4)
    a[0], b[0] = (255, 255, 254, 129), (128, 128, 127, 3)  # these would saturate 16 bits
    totals = numpy.arange(3 * lanes, dtype=numpy.int32).reshape(3, lanes) - 7
    signed = b.astype(numpy.int8)
    sums = totals[:2] + (numpy.stack([a, a % 128]) * signed).sum(2)
    after = sums.astype(numpy.int32).tobytes() + (a % 16 * 17).astype(numpy.uint8).tobytes()
    return numpy.stack([a, b]).astype(numpy.uint8).tobytes(), totals.tobytes(), after
