"""Python's view of the structs and enums in csrc/, built from what csrc/layouts.cpp says of them."""

import ctypes
import struct
from collections import defaultdict
from typing import Any, NamedTuple

_C_TYPES: dict[str, Any] = {
    "?": ctypes.c_bool,
    "i": ctypes.c_int32,
    "I": ctypes.c_uint32,
    "q": ctypes.c_int64,
    "Q": ctypes.c_uint64,
}


class Field(NamedTuple):
    name: str
    offset: int
    code: str  # as in `struct`
    length: int  # 1 unless it is an array

    @property
    def end(self) -> int:
        return self.offset + self.length * struct.calcsize(self.code)


class Layouts:
    def __init__(self, description: str) -> None:
        self.fields: dict[str, list[Field]] = defaultdict(list)
        self.enums: dict[str, dict[str, int]] = defaultdict(dict)
        self._sizes: dict[str, int] = {}
        for kind, owner, *words in map(str.split, description.splitlines()):
            if kind == "value":
                name, number = words
                self.enums[owner][name] = int(number)
            else:
                size, name, offset, code, length = words
                self._sizes[owner] = int(size)
                self.fields[owner].append(Field(name, int(offset), code, int(length)))

    def structure(self, owner: str) -> Any:
        """A ctypes class, for memory that both languages read and write."""
        members: list[tuple[str, Any]] = []
        end = 0
        for field in sorted(self.fields[owner], key=lambda field: field.offset):
            members.append((f"_before_{field.name}", ctypes.c_char * (field.offset - end)))
            members.append((field.name, _C_TYPES[field.code]))
            end = field.end
        return type(owner, (ctypes.Structure,), {"_fields_": members})

    def packer(self, owner: str, *names: str) -> struct.Struct:
        """Packs the values of `names`, which must be all of the struct's fields, in their order."""
        fields = sorted(self.fields[owner], key=lambda field: field.offset)
        if names != tuple(field.name for field in fields):
            raise TypeError(f"{owner} has the fields {fields}, not {names}.")
        codes, end = "=", 0
        for field in fields:
            codes += f"{field.offset - end}x{field.length}{field.code}"
            end = field.end
        return struct.Struct(f"{codes}{self._sizes[owner] - end}x")
