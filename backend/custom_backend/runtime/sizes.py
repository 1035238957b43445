"""Sizes that record what is done with them. See Note [Plans for changing sizes] in the shim's size_program.h.

Planning code may treat a `Size` as the int that it is, except as a key: see `cache_by_sizes`.
"""

import operator
import threading
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, ClassVar, TypeVar

from custom_backend.runtime import native
from custom_backend.runtime.variables import PATCH_KINDS, PATCHABLE_TYPES, ArgumentPatch, Variable

_Function = TypeVar("_Function", bound=Callable[..., Any])
_INTEGERS = (int, bool)
_INT64 = range(-(2**63), 2**63)
_RANGES = {"i": (-(2**31), 2**31), "I": (0, 2**32), "Q": (0, None)}


class UnhashableSizeError(TypeError):
    """A cache would otherwise keep a trace's values for later calls."""


class SizeProgram:
    """The instructions of one trace. Equal ones share a register."""

    def __init__(self, inputs: int) -> None:
        self.instructions: dict[tuple[str, int, int], int] = {}  # each with its register
        self._inputs, self._reads = inputs, 0

    def add(self, op: str, first: int, second: int = 0) -> int:
        if this_thread.program is not self:
            raise RuntimeError("A size has outlived its trace.")
        instruction = op, first, second
        return self.instructions.setdefault(instruction, self._inputs + len(self.instructions))

    def register_of(self, value: Any) -> int:
        return value.register if type(value) is Size else self.add("c", int(value))

    def apply(self, op: str, first: Any, second: Any) -> int:
        return self.add(op, self.register_of(first), self.register_of(second))

    def read(self, value: int) -> "Size":
        self._reads += 1
        return Size(value, self.add("r", self._reads - 1), self)


class _ThisThread(threading.local):
    program: SizeProgram | None = None


this_thread = _ThisThread()


class Size(Variable):
    __slots__ = ("program", "register")
    apparent_class: ClassVar[type] = int  # for `isinstance`

    def __init__(self, value: int, register: int, program: SizeProgram) -> None:
        self.value, self.register, self.program = value, register, program

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.apparent_class

    @property
    def real(self) -> "Size":
        return self

    def specialized(self) -> int:
        self.program.apply("=", self, self.value)
        return self.value

    def patches_at(self: Any, at: int, code: str) -> list[ArgumentPatch]:
        low, high = _RANGES.get(code, (None, None))
        if (low is not None and self < low) or (high is not None and self >= high):
            raise OverflowError(f"{self.value} does not fit a kernel's argument.")
        return [(at, PATCH_KINDS["kSize"], self.register, ord(code))]

    def __hash__(self) -> int:
        raise UnhashableSizeError("A size that is being traced cannot be a key.")

    def __bool__(self) -> bool:
        return self != 0

    def bit_length(self: Any) -> int:
        bits = self.value.bit_length()
        return bits if 1 << bits >> 1 <= self < 1 << bits else int(self).bit_length()

    def __neg__(self: Any) -> Any:
        return 0 - self

    def __mod__(self, divisor: Any) -> Any:
        return self - self // divisor * divisor if _is_integer(divisor) else int(self) % divisor

    def __rmod__(self, dividend: Any) -> Any:
        return dividend - dividend // self * self if _is_integer(dividend) else dividend % int(self)

    def __divmod__(self, divisor: Any) -> Any:
        return self // divisor, self % divisor

    def __lshift__(self, bits: Any) -> Any:
        return self * (1 << bits)

    def __rshift__(self, bits: Any) -> Any:
        return self // (1 << bits)


def _is_integer(value: Any) -> bool:
    return type(value) is Size or type(value) in _INTEGERS


def _recorded(op: str, function: Callable[[Any, Any], Any], first: Any, second: Any) -> Any:
    """One of the two is a `Size`."""
    if op in "+*" and isinstance(second, Variable) and hasattr(type(second), "step"):
        return NotImplemented  # a LoopOffset takes the size in
    if not (_is_integer(first) and _is_integer(second)):
        return function(*(int(item) if type(item) is Size else item for item in (first, second)))
    program = first.program if type(first) is Size else second.program
    a, b = current(first), current(second)
    if op in "=<":
        holds = function(a, b)
        if a in _INT64 and b in _INT64:  # no register can reach a larger constant
            program.apply(op if holds else {"=": "!", "<": "G"}[op], first, second)
        return holds
    # Planning code multiplies by 1 and adds 0 a great deal.
    if type(second) is not Size and (op, b) in (("+", 0), ("-", 0), ("*", 1), ("/", 1)):
        return first
    if type(second) is not Size and (op, b) == ("*", 0):
        return 0
    return Size(function(a, b), program.apply(op, first, second), program)


def _define(name: str, method: Callable[[Size, Any], Any]) -> None:
    setattr(Size, f"__{name}__", method)


_define("add", lambda self, other: _recorded("+", operator.add, self, other))
_define("sub", lambda self, other: _recorded("-", operator.sub, self, other))
_define("mul", lambda self, other: _recorded("*", operator.mul, self, other))
_define("floordiv", lambda self, other: _recorded("/", operator.floordiv, self, other))
_define("radd", lambda self, other: self + other)
_define("rmul", lambda self, other: self * other)
_define("rsub", lambda self, other: _recorded("-", operator.sub, other, self))
_define("rfloordiv", lambda self, other: _recorded("/", operator.floordiv, other, self))
_define("eq", lambda self, other: _recorded("=", operator.eq, self, other))
_define("ne", lambda self, other: not self == other)  # noqa: SIM201
_define("lt", lambda self, other: _recorded("<", operator.lt, self, other))
_define("gt", lambda self, other: _recorded("<", operator.lt, other, self))
_define("le", lambda self, other: not self > other if _is_integer(other) else int(self) <= other)
_define("ge", lambda self, other: not self < other if _is_integer(other) else int(self) >= other)
PATCHABLE_TYPES.add(Size)


def current(size: Any) -> Any:
    """The value in this call, without a guard. Only for what a later call checks by other means."""
    return size.value if type(size) is Size else size


def minimum(first: int, second: int) -> int:
    """As `min`, but one plan serves both outcomes."""
    if type(first) is Size or type(second) is Size:
        return _recorded("m", min, first, second)
    return first if first < second else second


def maximum(first: int, second: int) -> int:
    """As `max`, but one plan serves both outcomes."""
    if type(first) is Size or type(second) is Size:
        return _recorded("M", max, first, second)
    return first if first > second else second


def gcd(first: int, second: int) -> int:
    """As `math.gcd`, of numbers that are not negative, but it specializes on neither."""
    while second:
        first, second = second, first % second
    return first


def note_register(size: Any) -> None:
    """After an allocation or a transfer of `size` bytes, or a size read at that offset."""
    if type(size) is Size:
        native.note_size_register(size.register)


def cache_by_sizes(maxsize: int) -> Callable[[_Function], _Function]:
    """As `lru_cache`, but a trace goes past the cache."""

    def decorate(function: _Function) -> _Function:
        cached = lru_cache(maxsize)(function)

        @wraps(function)
        def call(*args: Any) -> Any:
            try:
                return cached(*args)
            except UnhashableSizeError:
                pass
            return function(*args)

        vars(call).update(cache_info=cached.cache_info, cache_clear=cached.cache_clear)
        return call  # type: ignore[return-value]

    return decorate
