"""Packs the structs that kernels take. Each is declared once, in OpenCL C, and filled in by name."""

import re
import struct
from functools import cache
from typing import Any

from custom_backend.kernels.core.library import with_includes
from custom_backend.runtime.variables import Packed, PatchableStruct

_CODES = {"int": "i", "uint": "I", "long": "q", "ulong": "Q", "float": "f", "double": "d"}


class Block:
    """The layout of one `typedef struct`.

    A field takes a number, a flat sequence if it is an array of numbers, or the bytes of inner blocks.
    """

    def __init__(self, file: str, name: str, macros: dict[str, int | str]) -> None:
        self.name = name
        self.spans: dict[str, slice] = {}
        self.alignment = 1
        self._arrays: list[tuple[str, PatchableStruct]] = []
        self._inner: list[tuple[str, int]] = []
        places, end = [], 0
        for kind, field, count in _fields(file, name, macros):
            if kind in _CODES:
                code = _CODES[kind]
                size = alignment = struct.calcsize(code)
            else:
                inner = block(file, kind, **macros)
                size, alignment, count = inner.size * (count or 1), inner.alignment, 0
                code = f"{size}s"
                self._inner.append((field, size))
            if count:
                elements = [(code, size * number) for number in range(count)]
                self._arrays.append((field, PatchableStruct(elements, size * count)))
                size *= count
                code = f"{size}s"
            gap = -end % alignment
            self.spans[field] = slice(end + gap, end + gap + size)
            places.append((code, end + gap))
            end += gap + size
            self.alignment = max(self.alignment, alignment)
        self.size: int = end + -end % self.alignment
        self._layout = PatchableStruct(places, self.size)

    def pack(self, **fields: Any) -> Packed:
        """Every field must be given, and no other."""
        if fields.keys() != self.spans.keys():
            raise TypeError(
                f"{self.name} and its host differ in {fields.keys() ^ self.spans.keys()}"
            )
        for field, array in self._arrays:
            fields[field] = array.pack(*fields[field])
        for field, size in self._inner:
            if len(fields[field]) != size:  # struct would pad or cut it
                raise TypeError(f"{self.name}.{field} takes {size} bytes")
        return self._layout.pack(*map(fields.get, self.spans))

    def unpack(self, data: bytes | bytearray) -> dict[str, Any]:
        """Arrays and inner blocks stay bytes."""
        return dict(zip(self.spans, self._layout.unpack(data), strict=True))


@cache
def block(file: str, name: str, **macros: int | str) -> Block:
    """The struct `name` that `file` declares or includes. `macros` give its lengths and types."""
    return Block(file, name, macros)


def _fields(file: str, name: str, macros: dict[str, int | str]) -> list[tuple[str, str, int]]:
    """The type, the name and, for an array, the number of elements."""
    (body,) = re.findall(rf"typedef struct \{{([^{{}}]*)\}} {name};", _code_of(file))
    fields = []
    for declaration in body.split(";")[:-1]:
        kind, declarators = declaration.split(maxsplit=1)
        for declarator in declarators.split(","):
            field, *lengths = re.findall(r"\w+", declarator)
            count = int(bool(lengths))
            for length in lengths:
                count *= int(macros.get(length, length))
            fields.append((str(macros.get(kind, kind)), field, count))
    return fields


@cache
def _code_of(file: str) -> str:
    return re.sub(r"//.*", "", with_includes(file, set()))
