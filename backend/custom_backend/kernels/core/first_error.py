"""Launches first_error.cl, which does nothing unless the flag is raised, and words what it has recorded."""

import struct
from math import prod
from typing import Any

from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import in_row_major_order
from custom_backend.runtime.buffer import Buffer
from custom_backend.runtime.variables import Packed
from custom_backend.view import View

UNLIMITED = 2**62  # as a check's size
_SHAPE = block("core/status.cl", "IndexShape")
_MAX_RANK = _SHAPE.size // 8 - 1


def find(
    flag: Buffer,
    values: View,
    index_dims: slice,
    bounds: tuple[int, int],
    stage: int,
    site: int,
    origin: Packed,
    is_last: bool,
) -> None:
    device = values.device
    walk = in_row_major_order(device, values.sizes, values.strides)
    program = kernel(device, "core/first_error.cl", "find", INDEX=values.dtype, **walk.macros)
    sizes = values.sizes[index_dims]
    sizes = sizes if len(sizes) <= _MAX_RANK else (prod(sizes),)
    inner = 1 if index_dims.stop is None else prod(values.sizes[index_dims.stop :])
    shape = _SHAPE.pack(inner=inner, sizes=[*sizes, *[0] * (_MAX_RANK - len(sizes))])
    check = longs(*bounds, stage, site, is_last)
    device.launch(program, 1, walk.at(values.offset), values.buffer, *check, shape, origin, flag)


def describe(subject: str, record: dict[str, Any]) -> list[str]:
    """A note on the bad value. Without a `subject` the values are flags, and only the position says anything."""
    inner, *sizes = (number for (number,) in struct.iter_unpack("q", record["shape"]))
    rest, position = record["position"] // inner, list[int]()
    for size in filter(None, reversed(sizes)):
        rest, coordinate = divmod(rest, size)
        position.insert(0, coordinate)
    if not subject:
        return [f"The first one is at position {position}."] if position else []
    place = f", at position {position}," if position else ""
    end = "inf" if record["size"] >= UNLIMITED else record["size"]
    return [
        f"The {subject} {record['value']}{place} is outside the valid range [{record['low']}, {end})."
    ]
