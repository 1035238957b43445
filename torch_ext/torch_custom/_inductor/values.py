"""The arithmetic of one kernel, as a graph of OpenCL C expressions. It knows nothing of loops."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import reduce
from operator import or_
from string import ascii_lowercase

import numpy

from custom_backend.dtypes import BOOL, FLOAT32, FLOAT64, DType
from custom_backend.kernels.core.casts import converted, rounded
from custom_backend.kernels.core.numbers import scalar_name
from custom_backend.kernels.pointwise.pointwise import Formula

# What a value varies with, besides its tile: see fusion/loops.cl.
LANE, STEP = 1, 2
# A call of any other function keeps a loop from being vectorised: see core/intel_builtins.cl.
_SLOW_CALL = re.compile(r"\b(?!sqrt|fabs|floor|fma)[a-z]\w*\(")

_SERIES = re.compile(r"\b((exp|tanh|erf)_of|normal_cdf|gelu_derivative)\(")


class Kind(Enum):
    PLAIN = auto()
    INLINE = auto()  # written out wherever it is used, as addresses must be to vectorise
    VECTOR = auto()  # a function of whole arrays of lanes
    DRAW = auto()  # a statement that fills an array of lanes, named by the last field of its code
    HINT = auto()  # a statement for each block
    EFFECT = auto()  # a statement for each lane


@dataclass(eq=False)
class Value:
    code: str  # with {0}, {1}... for its operands
    operands: tuple["Value", ...]
    dtype: DType
    kind: Kind
    varies: int
    serial: int
    is_costly: bool = False

    @property
    def name(self) -> str:
        return f"t{self.serial}"

    @property
    def type(self) -> str:
        return scalar_name(self.dtype)

    def inputs(self) -> list["Value"]:
        """The operands that need a variable."""
        return [
            value
            for operand in self.operands
            for value in (operand.inputs() if operand.kind is Kind.INLINE else [operand])
        ]

    def leaves(self) -> list["Value"]:
        """The variables of loops, and the constants, that its own code names."""
        inline = [operand for operand in self.operands if operand.kind is Kind.INLINE]
        return [
            leaf
            for operand in inline
            for leaf in (operand.leaves() if operand.operands else [operand])
        ]

    def written(self, spell: Callable[["Value"], str]) -> str:
        """`spell` names the inputs."""

        def text(operand: Value) -> str:
            if operand.kind is not Kind.INLINE:
                return spell(operand)
            inner = operand.written(spell)
            return inner if re.fullmatch(r"[\w.]+(\[\w+\])?", inner) else f"({inner})"

        return self.code.format(*map(text, self.operands))


def needed_by(roots: Iterable[Value], is_known: Callable[[Value], bool]) -> list[Value]:
    """The roots and all that they depend on, in an order in which they can be computed."""
    found: set[Value] = set()
    waiting = list(roots)
    while waiting:
        value = waiting.pop()
        if value not in found and not is_known(value):
            found.add(value)
            waiting += value.inputs()
    return sorted(found, key=lambda value: value.serial)


class Values:
    def __init__(self, has_float64: bool, may_use_vectors: bool = True) -> None:
        self._has_float64, self._may_use_vectors = has_float64, may_use_vectors
        self._made: dict[tuple[object, ...], Value] = {}
        self._functions: dict[tuple[Formula, bool], str] = {}

    def held_as(self, dtype: DType) -> DType:
        """Python's floats arrive as float64, on any device."""
        return FLOAT32 if dtype is FLOAT64 and not self._has_float64 else dtype

    def make(
        self,
        code: str,
        operands: Sequence[Value],
        dtype: DType,
        kind: Kind = Kind.PLAIN,
        varies: int = 0,
        version: object = None,
    ) -> Value:
        """Equal values are one, unless they differ in `version`."""
        key = (code, *operands, dtype, kind, varies, version)
        if key not in self._made:
            varies = reduce(or_, (operand.varies for operand in operands), varies)
            serial = len(self._made)
            self._made[key] = Value(code, tuple(operands), dtype, kind, varies, serial)
        return self._made[key]

    def replaced(self, value: Value, changes: dict[Value, Value]) -> Value:
        if value not in changes:
            operands = tuple(self.replaced(operand, changes) for operand in value.operands)
            is_same = operands == value.operands
            changes[value] = (
                value if is_same else self.make(value.code, operands, value.dtype, value.kind)
            )
        return changes[value]

    def named(self, code: str, dtype: DType, varies: int = 0) -> Value:
        return self.make(code, (), dtype, Kind.INLINE, varies)

    def constant(self, number: float, dtype: DType) -> Value:
        dtype = self.held_as(dtype)
        if dtype.kind == "float":
            return self.named(rounded(_real(number, dtype), dtype.widened, dtype), dtype)
        if dtype is BOOL:
            return self.named(str(int(bool(number))), dtype)
        whole = int(number)
        text = str(whole) if abs(whole) < 2**31 else f"{whole % 2**64}UL"
        return self.named(f"({scalar_name(dtype)}){text}", dtype)

    def cast(self, value: Value, dtype: DType) -> Value:
        dtype = self.held_as(dtype)
        if value.dtype is dtype:
            return value
        return self.make(rounded("{0}", value.dtype, dtype), [value], dtype)

    def stored(self, value: Value, dtype: DType) -> Value:
        """What memory of `dtype` would give back. Inductor's own ops leave narrow floats unrounded."""
        if value.dtype is not dtype or dtype.widened is dtype:
            return self.cast(value, dtype)
        return self.make(rounded("{0}", dtype.widened, dtype), [value], dtype)

    def apply(self, name: str, formula: Formula, operands: Sequence[Value]) -> Value:
        """The result is not yet rounded to a narrow float."""
        formula = formula._replace(
            inputs=tuple(map(self.held_as, formula.inputs)),
            compute=self.held_as(formula.compute),
            result=self.held_as(formula.result),
        )
        inputs = [self.cast(*pair) for pair in zip(operands, formula.inputs, strict=True)]
        places = [f"{{{n}}}" for n in range(len(inputs))]
        is_slow = formula.on_vectors and bool(_SLOW_CALL.search(formula.expression))
        on_lanes = (
            is_slow and self._may_use_vectors and any(operand.varies & LANE for operand in inputs)
        )
        for n, operand in enumerate(inputs):
            if on_lanes and operand.varies & LANE:  # a copy of its own is sure to be in an array
                inputs[n] = self.make("{0}", [operand], operand.dtype, version=(formula, *operands))
                places[n] = f"GET({places[n]})"
        code = f"{self.function(name, formula, on_lanes)}({', '.join(places)})"
        value = self.make(code, inputs, formula.result, Kind.VECTOR if on_lanes else Kind.PLAIN)
        value.is_costly = is_slow or bool(_SERIES.search(formula.expression))
        return value

    def function(self, name: str, formula: Formula, on_lanes: bool = False) -> str:
        if (formula, on_lanes) not in self._functions:
            self._functions[formula, on_lanes] = f"{name.strip('_')}_{len(self._functions)}"
        return self._functions[formula, on_lanes]

    def definitions(self) -> list[str]:
        """Of the functions, in the sections of core/sections.py."""
        sections: dict[str, list[str]] = {}
        for (formula, on_lanes), name in self._functions.items():
            heading = f"#pragma arithmetic({formula.compute}, {'lanes' if on_lanes else 'single'})"
            sections.setdefault(heading, []).append(_definition(name, formula, on_lanes))
        return [
            line for heading, lines in sections.items() for line in (heading, *lines, "#pragma end")
        ]


def _definition(name: str, formula: Formula, on_lanes: bool) -> str:
    result, *inputs = (
        "Lanes" if on_lanes else scalar_name(dtype) for dtype in (formula.result, *formula.inputs)
    )
    parameters = ", ".join(
        f"{kind} {letter}" for kind, letter in zip(inputs, ascii_lowercase, strict=False)
    )
    return f"INLINE {result} {name}({parameters}) {{ return {formula.expression}; }}"


def _real(number: float, dtype: DType) -> str:
    with numpy.errstate(over="ignore"):
        value = numpy.float64(number) if dtype.needs_float64 else numpy.float32(number)
    if math.isfinite(value):
        return str(value) + "f" * (not dtype.needs_float64)
    word = "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "(-INFINITY)"
    return converted(word, FLOAT32, dtype)
