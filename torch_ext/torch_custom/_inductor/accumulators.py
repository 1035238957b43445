"""The accumulators of each reduction, and how two of them are combined."""

from collections.abc import Sequence
from typing import NamedTuple

from custom_backend.dtypes import FLOAT32, DType
from custom_backend.kernels.core.numbers import COMBINE_EXPRESSIONS, identity, scalar_name
from custom_backend.kernels.pointwise.pointwise import Formula
from torch_custom._inductor.values import Values

_COMBINE_NAMES = {
    "sum": "sum",
    "prod": "prod",
    "max": "amax",
    "min": "amin",
    "any": "sum",
    "xor_sum": "xor",
}
# A plain choice between the accumulator and a term becomes a masked store, which the next load must wait for.
_FLOAT_COMBINES = {
    "amax": "as_float(as_int(a < b ? b : a) | -(b != b))",
    "amin": "as_float(as_int(b < a ? b : a) | -(b != b))",
}
# The name of the formula for a term of a float64 sum that may be tried in float32. See `float32_term`.
TERM = "term"


class AccField(NamedTuple):
    number: int  # among the kernel's
    dtype: DType
    start: str

    @property
    def name(self) -> str:
        return f"acc{self.number}"

    @property
    def type(self) -> str:
        return scalar_name(self.dtype)


class Accumulator(NamedTuple):
    fields: tuple[AccField, ...]  # the last is the result
    combine_macro: str  # for one field of floats, its name in loops.cl
    statements: str  # with {own[n]} and {other[n]} for the fields
    # A float32 array that takes the terms first. The field takes them only if that leaves the range.
    float32_acc: str = ""
    checks_underflow: bool = False

    def combine(self, own: Sequence[str], other: Sequence[str]) -> str:
        return self.statements.format(own=own, other=other)


def float32_term(term: Formula) -> Formula:
    """`underflow_marker` is as in reductions/reduce.cl."""
    expression = term.expression.replace("underflow_marker", "UNDERFLOW_MARKER")
    return Formula(expression, (FLOAT32,) * len(term.inputs), FLOAT32, FLOAT32)


def float64_term(term: Formula) -> Formula:
    return term._replace(expression=term.expression.replace("underflow_marker", "0"))


def accumulator_for(
    values: Values, reduction: str, number: int, dtype: DType, position: DType
) -> Accumulator:
    if reduction in _COMBINE_NAMES:
        combine = _COMBINE_NAMES[reduction]
        expression = (
            _FLOAT_COMBINES.get(combine, COMBINE_EXPRESSIONS[combine])
            if dtype is FLOAT32
            else COMBINE_EXPRESSIONS[combine]
        )
        function = values.function(combine, Formula(expression, (dtype, dtype), dtype, dtype))
        field = AccField(number, dtype, identity(combine, dtype))
        return Accumulator(
            (field,),
            f"COMBINE_{combine}" if dtype.kind == "float" else "",
            f"{{own[0]}} = {function}({{own[0]}}, {{other[0]}});",
        )
    if reduction not in ("argmax", "argmin"):
        raise NotImplementedError(f"torch-custom cannot generate the reduction {reduction}.")
    best = AccField(number, dtype, identity(f"a{reduction[3:]}", dtype))
    best_index = AccField(number + 1, position, identity("amin", position))
    # NaN wins, and then the earlier position does.
    beats = ">" if reduction == "argmax" else "<"
    expression = f"((a {beats} c) | ((a != a) & (c == c))) | (((a == c) | (a != a)) & (b < d))"
    function = values.function(
        reduction, Formula(expression, (dtype, position) * 2, dtype, position)
    )
    wins = f"wins{number}"
    return Accumulator(
        (best, best_index),
        "",
        f"const bool {wins} = {function}({{other[0]}}, {{other[1]}}, {{own[0]}}, {{own[1]}}); "
        + " ".join(f"{{own[{n}]}} = {wins} ? {{other[{n}]}} : {{own[{n}]}};" for n in (0, 1)),
    )
