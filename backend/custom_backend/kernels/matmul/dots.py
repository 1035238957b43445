"""Picks the ISA variants of dot.cl and matrix_units.cl. One is used only once its probe has passed."""

import os
import re
from functools import cache
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

from custom_backend.dtypes import BFLOAT16, FLOAT16, DType
from custom_backend.errors import DeviceError
from custom_backend.kernels.core.library import Macros, definitions, with_includes
from custom_backend.runtime import probe, processor
from custom_backend.runtime.discovery import DeviceInfo

PORTABLE = "portable"


class _Isa(NamedTuple):
    name: str  # for x86, also the processor's flag
    lanes: int


# The fastest come first.
_PAIR_ISAS = (_Isa("avx512_bf16", 16),)
_QUAD_ISAS = (
    _Isa("avx512_vnni", 16),
    _Isa("avx512bw", 16),
    _Isa("avx_vnni", 8),
    _Isa("avx2", 8),
    _Isa("khr", 1),
)
_SUB_GROUPS = {"xmx8": 8, "xmx16": 16}
UNIT_ISAS = ("mma", "mfma", "wmma", *_SUB_GROUPS)
_NAMES = (*(isa.name for isa in _PAIR_ISAS + _QUAD_ISAS), *UNIT_ISAS, PORTABLE)
_UNIT_DTYPES = (FLOAT16, BFLOAT16)
_MIN_UNIT_GROUP = 64  # items, for a patch of group_tile.cl
_PROBED_LENGTH = 41  # of k: more than one stage, and an odd end
# Matrix units truncate as they align their terms. RDNA 3's are inexact even on small integers.
_ULPS_A_TERM = 2
_Floats = NDArray[numpy.float32]


def pair_isa(info: DeviceInfo, lanes: int) -> str | None:
    """For bfloat16. Without an instruction, widening is faster than the portable variant."""
    is_asked_for = PORTABLE in _requested_isas() and lanes > 1
    return _best(info, lanes, _PAIR_ISAS) or (PORTABLE if is_asked_for else None)


def quad_isa(info: DeviceInfo, lanes: int) -> str:
    """For bytes."""
    return _best(info, lanes, _QUAD_ISAS) or PORTABLE


def unit_isa(info: DeviceInfo, dtype: DType, group: int) -> str | None:
    """For the gpu schedule. Without matrix units, GEMMs use the portable variant."""
    if dtype not in _UNIT_DTYPES or group < _MIN_UNIT_GROUP:
        return None
    isa = _claimed_unit(info)
    is_allowed = isa in (_requested_isas() or _NAMES)
    return isa if isa and is_allowed and _unit_works(info, isa, dtype, group) else None


def sub_group(info: DeviceInfo, group: int) -> int:
    """The width that Intel's matrix units ask for, if they work. Otherwise 0."""
    width = _SUB_GROUPS.get(_claimed_unit(info) or "", 0)
    return width if width and unit_isa(info, FLOAT16, group) else 0


def self_tests(info: DeviceInfo, group: int) -> dict[str, bool]:
    """Whether each ISA variant that the device claims has passed. Matrix units are tried for each dtype."""
    isas = (isa for isa in _PAIR_ISAS + _QUAD_ISAS if _is_claimed(info, isa))
    passed = {isa.name: _works(info, isa) for isa in isas}
    if unit := _claimed_unit(info):
        group = max(group, _MIN_UNIT_GROUP)
        passed |= {
            f"{unit} {dtype}": _unit_works(info, unit, dtype, group) for dtype in _UNIT_DTYPES
        }
    return passed


@cache
def _requested_isas() -> list[str]:
    """Read once, since no plan's key holds it."""
    words = os.environ.get("TORCH_CUSTOM_DOTS", "").lower().replace(",", " ").split()
    for word in words:
        if word not in _NAMES:
            raise DeviceError(f"TORCH_CUSTOM_DOTS names {word!r}. Choose from {', '.join(_NAMES)}.")
    return words


def _best(info: DeviceInfo, lanes: int, isas: tuple[_Isa, ...]) -> str | None:
    allowed = _requested_isas() or _NAMES
    fitting = (isa for isa in isas if isa.lanes == lanes and isa.name in allowed)
    return next((isa.name for isa in fitting if _is_claimed(info, isa) and _works(info, isa)), None)


def _is_claimed(info: DeviceInfo, isa: _Isa) -> bool:
    if isa.name == "khr":
        return "cl_khr_integer_dot_product" in info.handle.extensions.split()
    return info.is_native_cpu and isa.name in processor.features().split()


@cache
def _claimed_unit(info: DeviceInfo) -> str | None:
    extensions = info.handle.extensions.split()
    if "cl_nv_device_attribute_query" in extensions:
        return "mma" if info.handle.compute_capability_major_nv >= 8 else None
    if "cl_intel_subgroup_matrix_multiply_accumulate" in extensions:
        sizes = info.handle.sub_group_sizes_intel  # type: ignore[attr-defined]
        return next((name for name, width in _SUB_GROUPS.items() if width == min(sizes)), None)
    if re.match(r"gfx9(08|0a|4\w|5\w)\b", info.name):
        return "mfma"
    return "wmma" if re.match(r"gfx11\w\w\b", info.name) else None


def _source(file: str, macros: Macros) -> str:
    return "\n".join([*definitions(macros), with_includes(file, set())])


@cache
def _unit_works(info: DeviceInfo, isa: str, dtype: DType, group: int) -> bool:
    rows, columns = group // 2, 64
    macros: Macros = {
        "T": dtype, "IS_BFLOAT16": dtype is BFLOAT16, "GROUP": group, "LANES": 1, "VECTORS": 1,
        "TILE_ROWS": rows, "TILE_COLUMNS": columns, "DEPTH": 16, "LENGTH": _PROBED_LENGTH,
        "SUB_GROUP": _SUB_GROUPS.get(isa, 0),
    }  # fmt: skip
    lines = _lines(rows + columns, dtype)
    memory = bytes(4 * rows * columns) + _encoded(lines, dtype)

    def result(**chosen: int | str) -> bytes:
        return probe.result_of(
            info, _source("matmul/unit_probe.cl", macros | chosen), memory, group
        )

    found = result(PACK=2, UNIT_ISA=isa.upper())
    if found in (b"", memory):
        return False
    portable = result(PACK=1)
    return found == portable or _differ_by_rounding(found, portable, lines[:rows], lines[rows:])


def _differ_by_rounding(found: bytes, portable: bytes, a: _Floats, b: _Floats) -> bool:
    """Whether two results of a b^T agree, if each addition may be off by _ULPS_A_TERM.

    A wrong layout, a 16-bit accumulator and flushed subnormals are all far outside that bound.
    """
    bound = (abs(a) @ abs(b).T).ravel() * (_PROBED_LENGTH * _ULPS_A_TERM * 2.0**-23)
    if len(found) != len(portable) or found[bound.nbytes :] != portable[bound.nbytes :]:
        return False
    ours, theirs = (numpy.frombuffer(data, numpy.float32, len(bound)) for data in (found, portable))
    return bool(((theirs - bound <= ours) & (ours <= theirs + bound)).all())


def _lines(count: int, dtype: DType) -> _Floats:
    """Operands whose products sum exactly in float32, in any order, but not in a 16-bit accumulator."""
    values = numpy.random.default_rng(0).integers(-127, 128, (count, _PROBED_LENGTH))
    lines = values.astype(numpy.float32)
    if dtype is FLOAT16:
        lines[0] *= 2.0**-24  # small gradients are subnormal, and must not be taken for zeros
    return lines


def _encoded(values: _Floats, dtype: DType) -> bytes:
    if dtype is BFLOAT16:
        return (values.view(numpy.uint32) >> 16).astype(numpy.uint16).tobytes()
    return values.astype(numpy.float16).tobytes()


@cache
def _works(info: DeviceInfo, isa: _Isa) -> bool:
    kind, example = ("PAIR", _pairs) if isa in _PAIR_ISAS else ("QUAD", _quads)
    macros: Macros = {"IS_DOT_PROBE": 1, "LANES": isa.lanes, f"{kind}_ISA": isa.name.upper()}
    source = _source("matmul/dot.cl", macros)
    operands, before, after = example(isa.lanes)
    return probe.result_of(info, source, operands + before) == operands + after


def _pairs(lanes: int) -> tuple[bytes, bytes, bytes]:
    """The operands, and the rest of the probe's memory before and after."""
    a, b = (numpy.arange(4 * lanes, dtype=numpy.float32) * 37 % 101 - 50).reshape(2, lanes, 2)
    acc = numpy.arange(lanes, dtype=numpy.float32)
    return (
        _encoded(numpy.stack([a, b]), BFLOAT16),
        acc.tobytes(),
        (acc + (a * b).sum(1)).tobytes(),
    )


def _quads(lanes: int) -> tuple[bytes, bytes, bytes]:
    a, b = (numpy.arange(8 * lanes) * 73 % 256).reshape(2, lanes, 4)
    a[0], b[0] = (255, 255, 254, 129), (128, 128, 127, 3)  # these would saturate 16 bits
    accs = numpy.arange(3 * lanes, dtype=numpy.int32).reshape(3, lanes) - 7
    signed = b.astype(numpy.int8)
    sums = accs[:2] + (numpy.stack([a, a % 128]) * signed).sum(2)
    after = sums.astype(numpy.int32).tobytes() + (a % 16 * 17).astype(numpy.uint8).tobytes()
    return numpy.stack([a, b]).astype(numpy.uint8).tobytes(), accs.tobytes(), after
