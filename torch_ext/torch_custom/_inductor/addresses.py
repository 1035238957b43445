"""Turns Inductor's symbolic expressions into values. What is the same in every loop becomes an argument."""

from functools import reduce
from typing import Any

import sympy
from sympy import Expr, Symbol
from torch.utils._sympy.printers import ExprPrinter
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from custom_backend.dtypes import FLOAT32, FLOAT64, INT64, DType
from torch_custom._inductor.loop_nest import hint
from torch_custom._inductor.values import Kind, Value, Values


def kept_within(index: Expr, counts: dict[Symbol, Expr], buffer: Any) -> Expr:
    """Clamped, unless its bounds lie in the buffer. Each variable counts from 0.

    An address is in range by construction: it follows a view within loops of that view's sizes, and any
    index in it is guarded or proved in gathers.py. This is a second defence, against a wrong rewrite of
    the formula. So symbolic sizes are only tried at the values of the call that is being compiled.
    """
    length = sympy.sympify(buffer.get_layout().storage_size())
    sizes = {symbol: sympy.Integer(hint(symbol)) for symbol in index.free_symbols - counts.keys()}
    if not all(map(hint, [length, *counts.values()])):
        return index
    ranges = {variable: ValueRanges(0, hint(count) - 1) for variable, count in counts.items()}
    bounds = bound_sympy(index.xreplace(sizes), ranges)
    if bounds.lower >= 0 and bounds.upper < hint(length):
        return index
    return sympy.Max(sympy.Min(index, length - 1, evaluate=False), 0, evaluate=False)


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
        printer = _Printer(self, self._values, integer)
        code = printer.doprint(sympy.sympify(whole))
        is_real = any(operand.dtype in (FLOAT32, FLOAT64) for operand in printer.operands)
        dtype = self._values.held_as(FLOAT64) if is_real else INT64
        return self._values.make(code, printer.operands, dtype, Kind.INLINE)


class _Printer(ExprPrinter):
    """Writes OpenCL C in the type `integer`, with {0}, {1}... for its `operands`.

    ExprPrinter brackets by sympy's precedence, so each operator that is added here brackets itself.
    """

    def __init__(self, addresses: Addresses, values: Values, integer: str) -> None:
        super().__init__()
        self._addresses, self._values, self._integer = addresses, values, integer
        self.operands: list[Value] = []

    def _operand(self, value: Value) -> str:
        self.operands.append(value)
        return f"{{{len(self.operands) - 1}}}"

    def _print(self, part: Any, **options: Any) -> str:
        addresses, values, is_address = self._addresses, self._values, self._integer == "Index"
        if part in addresses.variables:
            return ("" if is_address else "(long)") + self._operand(addresses.variables[part])
        if part.is_Integer:
            return str(part) if is_address else self._operand(values.constant(part, INT64))
        if part.is_number:
            return self._operand(values.constant(float(part), FLOAT64))
        if not addresses.variables.keys().isdisjoint(part.free_symbols):
            return super()._print(part, **options)
        if part.is_integer:
            name = addresses.sizes.setdefault(part, f"size{len(addresses.sizes)}")
            return f"({self._integer}){name}"
        return self._operand(addresses.argument(part, values.held_as(FLOAT64)))

    def _bracketed(self, part: Expr) -> list[str]:
        return [self._print(arg) if arg.is_Atom else f"({self._print(arg)})" for arg in part.args]

    def _divided(self, part: Expr, operator: str, dividend: str, divisor: str) -> str:
        if all(arg.is_nonnegative for arg in part.args):  # then C rounds as Python does
            return f"({dividend} {operator} {divisor})"
        return f"{'floor_div' if operator == '/' else 'floor_mod'}({dividend}, {divisor})"

    def _print_FloorDiv(self, part: Expr) -> str:
        return self._divided(part, "/", *self._bracketed(part))

    def _print_Mod(self, part: Expr) -> str:
        return self._divided(part, "%", *self._bracketed(part))

    def _print_PythonMod(self, part: Expr) -> str:
        return self._print_Mod(part)

    def _print_ModularIndexing(self, part: Expr) -> str:
        base, divisor, modulus = self._bracketed(part)
        quotient = base if part.args[1] == 1 else self._divided(part, "/", base, divisor)
        return self._divided(part, "%", quotient, modulus)

    def _print_Min(self, part: Expr) -> str:
        return reduce("({0} < {1} ? {0} : {1})".format, self._bracketed(part))

    def _print_Max(self, part: Expr) -> str:
        return reduce("({0} > {1} ? {0} : {1})".format, self._bracketed(part))

    def _print_Function(self, part: Expr) -> str:
        raise NotImplementedError(f"torch-custom cannot generate the index {part}.")
