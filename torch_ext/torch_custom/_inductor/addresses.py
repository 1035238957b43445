"""Turns Inductor's symbolic expressions into values. What is the same in every loop becomes an argument."""

import sympy
from sympy import Expr, Symbol
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from custom_backend.dtypes import FLOAT32, FLOAT64, INT64, DType
from torch_custom._inductor.values import Kind, Value, Values

_COMPARISONS = {"LessThan": "<=", "StrictLessThan": "<", "GreaterThan": ">=", "StrictGreaterThan": ">",
                "Equality": "==", "Unequality": "!=", "And": "&&", "Or": "||"}  # fmt: skip


class Addresses:
    def __init__(self, values: Values) -> None:
        self._values = values
        self.variables: dict[Symbol, Value] = {}  # of loops, and indices that were read from memory
        self.sizes: dict[Expr, str] = {}
        self.numbers: dict[Expr | str, tuple[str, DType]] = {}  # text is the wrapper's Python

    def address(self, index: Expr) -> Value:
        """It counts elements of an operand, so it fits the kernel's Index."""
        return self._value(index, "Index")

    def number(self, expression: Expr, dtype: DType) -> Value:
        return self._values.cast(self._value(expression, "long"), dtype)

    def text(self, size: Expr) -> str:
        return self.address(size).code

    def argument(self, source: Expr | str, dtype: DType) -> Value:
        """The wrapper computes it."""
        passed = self._values.held_as(dtype).widened if dtype.kind == "float" else INT64
        name, _ = self.numbers.setdefault(source, (f"number{len(self.numbers)}", passed))
        return self._values.cast(self._values.named(name, passed), dtype)

    def _value(self, whole: Expr, integer: str) -> Value:
        operands: list[Value] = []
        real = self._values.held_as(FLOAT64)

        def operand(value: Value) -> str:
            operands.append(value)
            return f"{{{len(operands) - 1}}}"

        def show(part: Expr) -> str:
            if part in self.variables:
                return (
                    operand(self.variables[part])
                    if integer == "Index"
                    else f"(long){operand(self.variables[part])}"
                )
            if part.is_Integer:
                return (
                    str(part) if integer == "Index" else operand(self._values.constant(part, INT64))
                )
            if part.is_number:
                return operand(self._values.constant(float(part), real))
            if not self.variables.keys().isdisjoint(part.free_symbols):
                return _operation(part, [show(one) for one in part.args])
            if part.is_integer:
                return f"({integer}){self.sizes.setdefault(part, f'size{len(self.sizes)}')}"
            return operand(self.argument(part, real))

        whole = sympy.sympify(whole)
        code = show(whole)
        is_real = any(one.dtype in (FLOAT32, FLOAT64) for one in operands)
        return self._values.make(code, operands, real if is_real else INT64, Kind.INLINE)


def _operation(part: Expr, texts: list[str]) -> str:
    name = type(part).__name__
    if part.is_Add:
        return " + ".join(texts)
    texts = [
        text if one.is_Atom else f"({text})" for one, text in zip(part.args, texts, strict=True)
    ]
    if part.is_Mul:
        return " * ".join(texts)
    if part.is_Pow and part.exp.is_Integer and part.exp > 0:
        return " * ".join([texts[0]] * int(part.exp))
    if name in _COMPARISONS:
        return f" {_COMPARISONS[name]} ".join(texts)
    if name in ("Min", "Max"):
        result = texts[0]
        for text in texts[1:]:
            result = f"({text} {'<' if name == 'Min' else '>'} {result} ? {text} : {result})"
        return result
    if name == "Abs":
        return "{0} < 0 ? -{0} : {0}".format(*texts)
    if name == "Where":
        return "{} ? {} : {}".format(*texts)
    is_plain = all(one.is_nonnegative for one in part.args)  # then C rounds as Python does
    divided, rest = (
        ("{} / {}", "{} % {}") if is_plain else ("floor_div({}, {})", "floor_mod({}, {})")
    )
    if isinstance(part, FloorDiv):
        return divided.format(*texts)
    if isinstance(part, ModularIndexing):
        return rest.format(texts[0] if part.args[1] == 1 else divided.format(*texts), texts[2])
    if name in ("Mod", "PythonMod"):
        return rest.format(*texts)
    raise NotImplementedError(f"torch-custom cannot generate the index {part}.")
