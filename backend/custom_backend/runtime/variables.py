"""Offsets and numbers that a later call may change while it keeps an op's plan.

Packing one into a kernel argument leaves a hole there. Any other use of its value pins it, and the
plan then holds for that value alone. So planning code may treat a variable as the number it is.
"""

import ctypes
import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

from custom_backend.runtime import native

# As in csrc/queue.h: the position among the bytes, the kind, the source and the unit.
ArgumentPatch = tuple[int, int, int, int]
ARGUMENT_PATCH = struct.Struct("IIqq")
_OFFSET, _STREAM = 0, 4
_NUMBER_KINDS = {"f": 1, "d": 2, "q": 3}
_C_TYPES: dict[str, Any] = {"f": ctypes.c_float, "d": ctypes.c_double, "q": ctypes.c_int64}


class PatchableBytes:
    """The bytes of a kernel argument, with holes. Not `bytes`, whose methods would lose them."""

    __slots__ = ("patches", "value")

    def __init__(self, value: bytes, patches: Sequence[ArgumentPatch]) -> None:
        self.value, self.patches = value, patches

    def __len__(self) -> int:
        return len(self.value)

    def patches_at(self, at: int, _: str = "") -> list[ArgumentPatch]:
        return [(at + start, kind, source, unit) for start, kind, source, unit in self.patches]


Packed = bytes | PatchableBytes


def philox_argument(value: bytes, draw: int) -> PatchableBytes:
    """The seed and offset of a generator's draw, which each later call makes anew."""
    return PatchableBytes(value, [(0, _STREAM, draw, 0)])


class _Variable:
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
    setattr(_Variable, f"__{_name}__", _specializing(getattr(operator, f"__{_name}__")))
    setattr(_Variable, f"__r{_name}__", _specializing(getattr(operator, f"__{_name}__"), True))
for _name in ("neg", "pos", "abs", "index", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(_Variable, f"__{_name}__", _specializing(getattr(operator, _name)))
for _builtin in (bool, int, float, complex, hash, repr, format, round):
    setattr(_Variable, f"__{_builtin.__name__}__", _specializing(_builtin))


class Offset(_Variable):
    """Where a view starts in its buffer, in elements of `unit` bytes. It moves with its operand."""

    __slots__ = ("address", "unit")

    def __init__(self, value: int, address: int, unit: int) -> None:
        self.value, self.address, self.unit = value, address, unit

    def specialized(self) -> int:
        native.specialize_offset(self.address)
        return self.value

    def patches_at(self, at: int, code: str) -> list[ArgumentPatch]:
        if code == "q":
            return [(at, _OFFSET, self.address, self.unit)]
        self.specialized()
        return []

    def __add__(self, shift: int) -> "Offset":
        return Offset(self.value + operator.index(shift), self.address, self.unit)

    def __sub__(self, shift: int) -> "Offset":
        return self + -shift

    __radd__ = __add__


class Scalar(_Variable):
    """An op's argument. A comparison does not pin it, but narrows the range that the plan is for."""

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
        """The value, which from now on stays on its side of `other`."""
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

_PATCHABLE_TYPES = frozenset((Offset, Scalar, PatchableBytes))


def current_offset(offset: int) -> int:
    """For overlap and transfers alone: a plan's key holds the first, and it moves the second."""
    return offset.value if type(offset) is Offset else offset


def real_view_offset(offset: Any) -> Any:
    """The same place, counted in elements of half the size."""
    if type(offset) is Offset:
        return Offset(2 * offset.value, offset.address, offset.unit // 2)
    return 2 * offset


def number(value: Any, code: str) -> Packed:
    """A `float`, `double` or `long` by its code in `struct`, converted as C converts it."""
    if type(value) in _PATCHABLE_TYPES:
        return PatchableBytes(bytes(_C_TYPES[code](value.value)), value.patches_at(0, code))
    return bytes(_C_TYPES[code](value))


class PatchableStruct:
    """As `struct.Struct`, from each field's code and position, but it keeps holes."""

    def __init__(self, fields: Sequence[tuple[str, int]], size: int) -> None:
        codes, end = "=", 0
        for code, at in fields:
            codes, end = f"{codes}{at - end}x{code}", at + struct.calcsize(f"={code}")
        self._fields, self._struct = fields, struct.Struct(f"{codes}{size - end}x")
        self.unpack = self._struct.unpack

    def pack(self, *values: Any) -> Packed:
        if _PATCHABLE_TYPES.isdisjoint(map(type, values)):
            return self._struct.pack(*values)
        plain, patches = [], []
        for value, (code, at) in zip(values, self._fields, strict=True):
            if type(value) in _PATCHABLE_TYPES:
                patches += value.patches_at(at, code)
                value = value.value
            plain.append(value)
        return PatchableBytes(self._struct.pack(*plain), patches)
