"""Worked examples of the block-scaled formats, whose bytes come from outside this project."""

import math
import struct
from typing import Any, NamedTuple


class Example(NamedTuple):
    """One row of blocks. Unlisted values are +0, and so unlisted bytes of elements are 00."""

    name: str
    format: str
    options: dict[str, Any]
    length: int
    values: dict[int, float]
    scales: str  # in hexadecimal, as are the elements
    elements: dict[int, str] | None  # bytes from each offset, where the example gives them
    tensor_scale: str | None = None  # its float32 bits


def _block(
    name: str, format: str, values: list[float], byte: str, codes: str | None, **options: Any
) -> Example:
    elements = None if codes is None else {0: codes}
    return Example(name, format, options, 32, dict(enumerate(values)), byte, elements)


_MIXED = [500, 1, -0.3, 0.001]
_SIX_BIT = [7.75, 1, -0.3, 0.0625]
_TIES = [6, 0.25, 0.75, 1.25, -1.75, 2.5, -3.5, 5]
_ABOVE_448_KI = struct.unpack(">f", bytes.fromhex("48E00001"))[0]
_MAXIMA = {32 * block: value for block, value in enumerate([4, 5, 6, 6.5, 7, 7.5])}
_SCALE_RULES: list[tuple[dict[str, Any], str]] = [
    ({"scale": "floor"}, "7F 7F 7F 7F 7F 7F"),
    ({"scale": "ceil"}, "7F 80 80 80 80 80"),
    ({"scale": "rceil"}, "7F 7F 7F 80 80 80"),
    ({"scale": "even"}, "7F 7F 7F 7F 80 80"),
    ({"scale": "dynamic_range"}, "7F 7F 7F 80 80 80"),
    ({"scale": "dynamic_range", "target_max": 7}, "7F 7F 7F 7F 7F 80"),
    ({"scale": "dynamic_range", "target_max": 12}, "7E 7E 7E 7F 7F 7F"),
]
_FOUR_BLOCKS = {0: 10.5, 1: -5, 2: 2, 3: 0.4, 16: 1, 17: 0.5, 18: -0.26, 19: 0.04}
_HIF4_TIES = [7, -3.5, 1, 0.5, 1.5, 0.625, -0.25, 0, 3, 2.25, 0, 0, 1, 0.375]

EXAMPLES = [
    _block("floor clips", "mxfp8_e4m3", _MIXED, "7F", "7E 38 AA 01"),
    _block("rceil does not clip", "mxfp8_e4m3", _MIXED, "80", "78 30 A2 00", scale="rceil"),
    _block("floor", "mxfp8_e5m2", _MIXED, "78", "7B 58 D1 30"),
    _block("rceil", "mxfp8_e5m2", _MIXED, "79", "78 54 CD 2C", scale="rceil"),
    _block("floor", "mxfp6_e2m3", _SIX_BIT, "7F", "1F 08 22 00"),
    _block("floor", "mxfp6_e3m2", _SIX_BIT, "7D", "1F 14 2D 04"),
    _block("ties", "mxfp4", _TIES, "7F", "07 22 4C 6E"),
    _block("ties away", "mxfp4", _TIES, "7F", "17 32 5C 7E", rounding="round"),
    _block("downwards", "mxfp4", _TIES, "7F", "07 21 4C 6E", rounding="floor"),
    _block("towards zero", "mxfp4", _TIES, "7F", "07 21 4B 6D", rounding="truncate"),
    _block("floor", "mxfp4_e1m2", [3.75, 1.25, -0.75, 0.25], "80", "27 0A"),
    _block("reaches -128", "mxint8", [-1.9921875, 1, 0.5078125, -0.0234375], "7F", "80 40 20 FE"),
    *(Example(f"{rule}", "mxfp4", rule, 192, _MAXIMA, bytes, None) for rule, bytes in _SCALE_RULES),
    _block("tiny", "mxfp8_e4m3", [2**-126, 2**-127], "00", "40 38"),
    _block("infinity", "mxfp8_e4m3", [math.inf, 1, -1], "FF", ""),
    _block("nan", "mxfp8_e4m3", [math.nan, 1, -1], "FF", ""),
    _block("signed zeros", "mxfp8_e4m3", [0.0, -0.0], "00", "00 80"),
    _block("rceil boundary", "mxfp8_e4m3", [_ABOVE_448_KI], "8A", "76", scale="rceil"),
    _block("lower bound", "mxfp4", [0.75], "80", "01", scale="rceil", lower_bound=12),
    _block("zeros ignore the bound", "mxfp4", [], "00", "", scale="rceil", lower_bound=12),
    Example(
        "four blocks", "nvfp4", {}, 64, _FOUR_BLOCKS | {48: 2**-14, 49: 2**-16},
        "7E 63 38 01", {0: "D7 02", 8: "57 0B", 24: "47 00"}, "3B800000",
    ),
    Example("order of operations", "nvfp4", {}, 16, {0: 7, 1: 0.875}, "7E", {0: "17"}, "3B2AAAAB"),
    Example("zeros", "nvfp4", {}, 16, {0: -0.0}, "38", {}, "3F800000"),
    Example(
        "ties", "hif4", {}, 64, dict(enumerate(_HIF4_TIES)),
        "C0 01 05 00", {0: "C7 11 13 09 56 00 24 00"},
    ),
    Example("base 1.5", "hif4", {}, 64, {0: 10, 1: -3, 63: 4}, "C2 01 01 80", {0: "A7", 31: "50"}),
    Example("zeros", "hif4", {}, 64, {0: -0.0}, "00 00 00 00", {}),
    Example("infinity", "hif4", {}, 64, {0: 1, 9: math.inf}, "FF 00 00 00", {}),
]  # fmt: skip
