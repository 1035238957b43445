"""The pointwise table. A new op is one row; its expression may use kernels/arithmetic.cl."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_custom.ops._checks import type_name
from torch_custom.ops._elementwise import Operand, Row, register

NUMBERS = "int uint float complex"
ORDERED = "bool int uint float"
BITWISE = "bool int uint"


def _check_alpha(operands: Sequence[Operand], dtype: torch.dtype) -> None:
    alpha = operands[2]
    if isinstance(alpha, bool) and dtype != torch.bool:
        raise RuntimeError("Boolean alpha only supported for Boolean results.")
    if isinstance(alpha, complex) and not dtype.is_complex:
        raise RuntimeError(
            "For non-complex input tensors, argument alpha must not be a complex number."
        )
    if isinstance(alpha, float) and not (dtype.is_floating_point or dtype.is_complex):
        raise RuntimeError(
            "For integral input tensors, argument alpha must not be a floating point number."
        )


def _check_subtraction(operands: Sequence[Operand], dtype: torch.dtype) -> None:
    if any(
        isinstance(one, bool) or getattr(one, "dtype", None) == torch.bool for one in operands[:2]
    ):
        raise RuntimeError("Subtraction, the `-` operator, with a bool tensor is not supported.")
    _check_alpha(operands, dtype)


def _check_condition(operands: Sequence[Operand], _: torch.dtype) -> None:
    condition = operands[0]
    if isinstance(condition, Tensor) and condition.dtype not in (torch.bool, torch.uint8):
        raise RuntimeError(
            "where expected condition to be a boolean tensor, but got a tensor with dtype "
            + type_name(condition.dtype)
        )


def _compare(name: str, expression: str, kinds: str = ORDERED) -> tuple[str, Row]:
    return f"{name}.Tensor_out {name}.Scalar_out", Row(expression, kinds, "bool")


TABLE: list[tuple[str, Row]] = [
    ("add.out", Row("add_scaled(a, b, c)", roles="PPC", check=_check_alpha)),
    ("sub.out", Row("add_scaled(a, b, negate(c))", roles="PPC", check=_check_subtraction)),
    ("mul.out", Row("multiply(a, b)", roles="PW")),
    ("div.out", Row("divide(a, b)", promotion="float", roles="PW")),
    ("neg.out", Row("negate(a)", NUMBERS, roles="P", casts_out=False)),
    ("maximum.out", Row("maximum(a, b)", ORDERED)),
    ("minimum.out", Row("minimum(a, b)", ORDERED)),
    _compare("eq", "equal(a, b)", f"{ORDERED} complex"),
    _compare("ne", "!equal(a, b)", f"{ORDERED} complex"),
    _compare("lt", "a < b"),
    _compare("le", "a <= b"),
    _compare("gt", "a > b"),
    _compare("ge", "a >= b"),
    ("isnan", Row("!equal(a, a)", promotion="bool", roles="P")),
    (
        "where.self where.self_out",
        Row("a ? b : c", roles="BPP", casts_out=False, check=_check_condition),
    ),
    ("bitwise_and.Tensor_out", Row("a & b", BITWISE)),
    ("bitwise_or.Tensor_out", Row("a | b", BITWISE)),
    ("bitwise_xor.Tensor_out", Row("a ^ b", BITWISE)),
    ("bitwise_not.out", Row({"bool": "!a", "int uint": "~a"}, roles="P", casts_out=False)),
    ("logical_not.out", Row("equal(a, (Value)0)", promotion="bool", roles="P")),
    ("logical_and.out", Row("!equal(a, (Value)0) & !equal(b, (Value)0)", promotion="bool")),
    ("logical_or.out", Row("!equal(a, (Value)0) | !equal(b, (Value)0)", promotion="bool")),
    ("logical_xor.out", Row("equal(a, (Value)0) != equal(b, (Value)0)", promotion="bool")),
]

for _names, _row in TABLE:
    register(_names, _row)
