"""Offsets and numbers that may differ between the calls that one plan serves.

Planning code treats a variable as the number that it holds. Packing it into a kernel argument
records an argument patch. Any other use specializes the plan on its value, as `int()` does to a
SymInt. See Note [Plans and their keys] in the shim's plan.h.
"""

import ctypes
import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

from custom_backend.runtime import native

ArgumentPatch = tuple[int, int, int, int]
ARGUMENT_PATCH = native.layouts.packer("ArgumentPatch", "at", "kind", "source", "unit")
PATCH_KINDS = native.layouts.enums["PatchKind"]
_NUMBER_KINDS = {"f": PATCH_KINDS["kFloat"], "d": PATCH_KINDS["kDouble"], "q": PATCH_KINDS["kLong"]}
_C_TYPES: dict[str, Any] = {"f": ctypes.c_float, "d": ctypes.c_double, "q": ctypes.c_int64}


class PatchableBytes:
    """A kernel argument with its patches. It is no `bytes`, whose methods would drop them."""

    __slots__ = ("patches", "value")

    def __init__(self, value: bytes, patches: Sequence[ArgumentPatch]) -> None:
        self.value, self.patches = value, patches

    def __len__(self) -> int:
        return len(self.value)

    def patches_at(self, at: int, _: str = "") -> list[ArgumentPatch]:
        return [(at + start, kind, source, unit) for start, kind, source, unit in self.patches]


Packed = bytes | PatchableBytes


def joined(parts: Sequence[Packed]) -> Packed:
    data, patches = b"", []
    for part in parts:
        if isinstance(part, PatchableBytes):
            patches += part.patches_at(len(data))
        data += part.value if isinstance(part, PatchableBytes) else part
    return PatchableBytes(data, patches) if patches else data


def philox_argument(value: bytes, draw: int) -> PatchableBytes:
    """The seed and offset of a generator's draw, which each later call makes anew."""
    return PatchableBytes(value, [(0, PATCH_KINDS["kPhiloxState"], draw, 0)])


class Variable:
    __slots__ = ("value",)
    value: Any

    def specialized(self) -> Any:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.value, name)
        self.specialized()
        return found


def _specializing(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    if is_reflected:
        return lambda self, other: function(other, self.specialized())
    return lambda self, *others: function(self.specialized(), *others)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "lshift", "rshift"):
    setattr(Variable, f"__{_name}__", _specializing(getattr(operator, f"__{_name}__")))
    setattr(Variable, f"__r{_name}__", _specializing(getattr(operator, f"__{_name}__"), True))
for _name in ("neg", "pos", "abs", "index", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Variable, f"__{_name}__", _specializing(getattr(operator, _name)))
for _builtin in (bool, int, float, complex, hash, repr, format, round):
    setattr(Variable, f"__{_builtin.__name__}__", _specializing(_builtin))


class Offset(Variable):
    """Where a view starts in its buffer, in elements of `unit` bytes. It moves with its operand."""

    __slots__ = ("address", "unit")

    def __init__(self, value: int, address: int, unit: int) -> None:
        self.value, self.address, self.unit = value, address, unit

    def specialized(self) -> int:
        native.specialize_offset(self.address)
        return self.value

    def patches_at(self, at: int, code: str) -> list[ArgumentPatch]:
        if code == "q":
            return [(at, PATCH_KINDS["kOffset"], self.address, self.unit)]
        self.specialized()
        return []

    def __add__(self, shift: int) -> "Offset":
        return Offset(self.value + operator.index(shift), self.address, self.unit)

    def __sub__(self, shift: int) -> "Offset":
        return self + -shift

    __radd__ = __add__


class Scalar(Variable):
    """An op's numeric argument. A comparison only narrows the range that the plan is valid for."""

    __slots__ = ("high", "is_specialized", "low", "position")

    def __init__(self, value: float, position: int) -> None:
        self.value, self.position = value, position
        self.low, self.high, self.is_specialized = -math.inf, math.inf, False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`. The kind of number is part of the plan's key."""
        return type(self.value)

    def specialized(self) -> float:
        self.is_specialized = True
        return self.value

    def patches_at(self, at: int, code: str) -> list[ArgumentPatch]:
        if code in _NUMBER_KINDS:
            return [(at, _NUMBER_KINDS[code], self.position, 0)]
        self.specialized()
        return []

    def guarded_against(self, other: Any) -> float:
        """The value. The plan becomes valid only for values that compare with `other` as it does."""
        if type(other) in (int, float) and self.value < other:
            self.high = min(self.high, math.nextafter(other, -math.inf))
        elif type(other) in (int, float) and self.value > other:
            self.low = max(self.low, math.nextafter(other, math.inf))
        else:
            self.specialized()
        return self.value

    def __bool__(self) -> bool:
        return bool(self.guarded_against(0))


def _guarding(compare: Callable[[Any, Any], Any]) -> Callable[[Scalar, Any], Any]:
    return lambda self, other: compare(self.guarded_against(other), other)


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Scalar, f"__{_name}__", _guarding(getattr(operator, _name)))

PATCHABLE_TYPES: set[type] = {Offset, Scalar, PatchableBytes}


def current_offset(offset: int) -> int:
    """Without specializing. Only for overlap, which is in a plan's key, and uploads, which it patches."""
    return offset.value if type(offset) is Offset else offset


def real_view_offset(offset: Any) -> Any:
    """The same place, counted in elements of half the size."""
    if type(offset) is Offset:
        return Offset(2 * offset.value, offset.address, offset.unit // 2)
    return 2 * offset


def number(value: Any, code: str) -> Packed:
    """A `float`, `double` or `long` by its code in `struct`, converted as C converts it."""
    if type(value) in PATCHABLE_TYPES:
        return PatchableBytes(bytes(_C_TYPES[code](value.value)), value.patches_at(0, code))
    return bytes(_C_TYPES[code](value))


class PatchableStruct:
    """As `struct.Struct`, from each field's code and position, but it takes variables."""

    def __init__(self, fields: Sequence[tuple[str, int]], size: int) -> None:
        codes, end = "=", 0
        for code, at in fields:
            codes, end = f"{codes}{at - end}x{code}", at + struct.calcsize(f"={code}")
        self._fields, self._struct = fields, struct.Struct(f"{codes}{size - end}x")
        self.unpack = self._struct.unpack

    def pack(self, *values: Any) -> Packed:
        if PATCHABLE_TYPES.isdisjoint(map(type, values)):
            return self._struct.pack(*values)
        plain, patches = [], []
        for value, (code, at) in zip(values, self._fields, strict=True):
            if type(value) in PATCHABLE_TYPES:
                patches += value.patches_at(at, code)
                value = value.value
            plain.append(value)
        return PatchableBytes(self._struct.pack(*plain), patches)
