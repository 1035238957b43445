"""The pointwise table for arithmetic, comparisons and logic. A new op is one row.

Its expression may use kernels/arithmetic.cl, and elementary.cl or complex.cl.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from custom_backend.kernels.core.numbers import FUSED_COMPLEX_PRODUCT
from torch_custom._compat.installed_cpu import accepts, dtype_refusal
from torch_custom._device.memory import DTYPES
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core.checks import type_name
from torch_custom.ops.core.scalars import Number, integer_limit, require_fit
from torch_custom.ops.pointwise._elementwise import (
    INTEGER_KINDS,
    NUMBER_KINDS,
    ORDERED_KINDS,
    Operand,
    PointwiseSpec,
    compute,
    register,
)

BITWISE = "bool int uint"
_INSTEAD_OF_SUBTRACTION = {
    1: ("a bool tensor", "If you are trying to invert a mask, use the `~` or `logical_not()`"),
    2: ("two bool tensors", "Use the `^` or `logical_xor()`"),
}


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
    bool_count = sum(
        isinstance(operand, bool) or getattr(operand, "dtype", None) == torch.bool
        for operand in operands[:2]
    )
    if bool_count:
        subject, advice = _INSTEAD_OF_SUBTRACTION[bool_count]
        text = f"Subtraction, the `-` operator, with {subject} is not supported. {advice} operator instead."
        raise dtype_refusal(text, torch.sub, torch.bool, torch.bool)
    _check_alpha(operands, dtype)


def _check_condition(operands: Sequence[Operand], _: torch.dtype) -> None:
    condition = operands[0]
    if isinstance(condition, Tensor) and condition.dtype not in (torch.bool, torch.uint8):
        raise RuntimeError(
            "where expected condition to be a boolean tensor, but got a tensor with dtype "
            + type_name(condition.dtype)
        )


def _check_one_dtype(operands: Sequence[Operand], _: torch.dtype) -> None:
    found = [operand.dtype for operand in operands if isinstance(operand, Tensor) and operand.dim()]
    if len(set(found)) > 1:
        raise RuntimeError(f"expected one dtype for all operands, but got {found}")


def _check_addcdiv(operands: Sequence[Operand], _: torch.dtype) -> None:
    if not any(
        isinstance(operand, Tensor) and (operand.is_floating_point() or operand.is_complex())
        for operand in operands[1:3]
    ):
        raise RuntimeError(
            "Integer division with addcdiv is no longer supported. Use addcmul with a quotient."
        )


def _shift(name: str, operator: str, expression: str) -> tuple[str, PointwiseSpec]:
    overloads = [
        f"__{prefix}{operator}__.{other}" for prefix in ("", "i") for other in ("Tensor", "Scalar")
    ]
    return " ".join([f"{name}.Tensor_out", *overloads]), PointwiseSpec(expression, INTEGER_KINDS)


def _compare(name: str, expression: str, kinds: str = ORDERED_KINDS) -> tuple[str, PointwiseSpec]:
    return f"{name}.Tensor_out {name}.Scalar_out", PointwiseSpec(expression, kinds, "bool")


SUB = PointwiseSpec(
    "add_scaled(a, b, negate(c))", inputs="a b c:converted", check=_check_subtraction
)
TABLE: list[tuple[str, PointwiseSpec]] = [
    (
        "add.out add.Tensor add_.Tensor",
        PointwiseSpec("add_scaled(a, b, c)", inputs="a b c:converted", check=_check_alpha),
    ),
    ("sub.out sub.Tensor", SUB),
    ("div.out div.Tensor", PointwiseSpec("divide(a, b)", promotion="float", inputs="a b:wide")),
    (
        "_add_relu.Tensor _add_relu.out _add_relu_.Tensor _add_relu.Scalar _add_relu_.Scalar",
        PointwiseSpec("maximum(add_scaled(a, b, c), 0)", "int float", inputs="a b c:converted"),
    ),
    (
        "addcmul.out",
        PointwiseSpec(
            "add(a, multiply(multiply(d, b), c))", NUMBER_KINDS, inputs="a b c d:setting"
        ),
    ),
    (
        "addcdiv.out",
        PointwiseSpec(
            "add(a, divide(multiply(d, b), c))",
            "int uint float complex",
            inputs="a b c d:setting",
            check=_check_addcdiv,
        ),
    ),
    (
        "lerp.Scalar_out lerp.Tensor_out",
        PointwiseSpec(
            "interpolated(a, b, c)", "float complex", inputs="a b c:setting", check=_check_one_dtype
        ),
    ),
    ("sign.out", PointwiseSpec("(a > 0) - (a < 0)", ORDERED_KINDS, inputs="a", casts_out=False)),
    (
        "sgn.out",
        PointwiseSpec(
            {ORDERED_KINDS: "(a > 0) - (a < 0)", "complex": "is_zero(a) ? 0 : a / modulus(a)"},
            inputs="a",
            casts_out=False,
        ),
    ),
    (
        "conj_physical.out conj_physical_",
        PointwiseSpec({ORDERED_KINDS: "a", "complex": "conjugate(a)"}, inputs="a", casts_out=False),
    ),
    ("copysign.out", PointwiseSpec("copysign(a, b)", "float", "float")),
    ("nextafter.out", PointwiseSpec("next_after(a, b)", "float")),
    ("fmax.out", PointwiseSpec("a != a || a < b ? b : a", ORDERED_KINDS)),
    ("fmin.out", PointwiseSpec("a != a || b < a ? b : a", ORDERED_KINDS)),
    _shift("bitwise_left_shift", "lshift", "shifted_left(a, b)"),
    _shift("bitwise_right_shift", "rshift", "shifted_right(a, b)"),
    ("neg.out", PointwiseSpec("negate(a)", NUMBER_KINDS, inputs="a", casts_out=False)),
    ("maximum.out", PointwiseSpec("maximum(a, b)", ORDERED_KINDS)),
    ("minimum.out", PointwiseSpec("minimum(a, b)", ORDERED_KINDS)),
    _compare("eq", "equal(a, b)", f"{ORDERED_KINDS} complex"),
    _compare("ne", "!equal(a, b)", f"{ORDERED_KINDS} complex"),
    _compare("lt", "a < b"),
    _compare("le", "a <= b"),
    _compare("gt", "a > b"),
    _compare("ge", "a >= b"),
    ("isnan", PointwiseSpec("!equal(a, a)", promotion="bool", inputs="a")),
    (
        "where.self where.self_out",
        PointwiseSpec("a ? b : c", inputs="a:boolean b c", casts_out=False, check=_check_condition),
    ),
    ("bitwise_and.Tensor_out", PointwiseSpec("a & b", BITWISE)),
    ("bitwise_or.Tensor_out", PointwiseSpec("a | b", BITWISE)),
    ("bitwise_xor.Tensor_out", PointwiseSpec("a ^ b", BITWISE)),
    (
        "bitwise_not.out",
        PointwiseSpec({"bool": "!a", "int uint": "~a"}, inputs="a", casts_out=False),
    ),
    ("logical_not.out", PointwiseSpec("equal(a, (Value)0)", promotion="bool", inputs="a")),
    (
        "logical_and.out",
        PointwiseSpec("!equal(a, (Value)0) & !equal(b, (Value)0)", promotion="bool"),
    ),
    (
        "logical_or.out",
        PointwiseSpec("!equal(a, (Value)0) | !equal(b, (Value)0)", promotion="bool"),
    ),
    (
        "logical_xor.out",
        PointwiseSpec("equal(a, (Value)0) != equal(b, (Value)0)", promotion="bool"),
    ),
]

for _names, _spec in TABLE:
    register(_names, _spec)

MUL = PointwiseSpec("multiply(a, b)", inputs="a b:wide")
_SCALAR_COMPLEX_MUL = PointwiseSpec(FUSED_COMPLEX_PRODUCT)
ABS = PointwiseSpec({"int uint": "magnitude(a)", "float": "fabs(a)"}, inputs="a", casts_out=False)
_MODULUS = PointwiseSpec("modulus(a)", "complex", "real", inputs="a")
_HEAVISIDE = PointwiseSpec("a == 0 ? b : a > 0", ORDERED_KINDS)
CLAMPS = {
    (True, True): PointwiseSpec("minimum(maximum(a, b), c)", ORDERED_KINDS, inputs="a b c"),
    (True, False): PointwiseSpec("maximum(a, b)", ORDERED_KINDS),
    (False, True): PointwiseSpec("minimum(a, b)", ORDERED_KINDS),
}
_NAN_TO_NUM = PointwiseSpec(
    {
        "bool int uint": "a",
        "float": "a != a ? b : a == INFINITY ? c : a == -INFINITY ? d : a",
        "complex": "a != a ? b.x : a == INFINITY ? c.x : a == -INFINITY ? d.x : a",
    },
    inputs="a b:converted c:converted d:converted",
    casts_out=False,
)


def _register_test(name: str, floats: str, others: str) -> None:
    """Unlike a comparison, it writes only to a bool tensor."""
    spec = PointwiseSpec({"float": floats, BITWISE: others}, promotion="bool", inputs="a")

    @kernel(f"{name}.out")
    def test(self: Tensor, *, out: Tensor) -> Tensor:
        if self.is_complex():
            text = f"{name} does not support complex inputs."
            raise dtype_refusal(text, getattr(torch, name), self.dtype)
        if out.dtype != torch.bool:
            raise RuntimeError(f"{name} does not support non-boolean outputs.")
        return compute(name, spec, [self], out)


_register_test("signbit", "signbit(a)", "a < 0")
_register_test("isposinf", "a == INFINITY", "0")
_register_test("isneginf", "a == -INFINITY", "0")


@kernel("rsub.Tensor", parameters=["other", "alpha"])
def rsub(self: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    return compute("rsub", SUB, [other, self, alpha], None)


@kernel("mul.Tensor", "mul.out", in_place=["mul_.Tensor"], parameters=["self", "other"])
def mul(self: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """The CPU rounds one product of complex128 as its scatter does, and a vector of them otherwise."""
    is_lone = all(
        isinstance(operand, Tensor) and operand.dtype is torch.complex128 and not operand.dim()
        for operand in (self, other)
    )
    return compute("mul", _SCALAR_COMPLEX_MUL if is_lone else MUL, [self, other], out)


@kernel("abs", "abs.out")
def abs_(self: Tensor, *, out: Tensor | None = None) -> Tensor:
    """A modulus may go to any float, or to its operand's own dtype."""
    if self.is_complex() and out is not None and out.is_complex() and out.dtype != self.dtype:
        raise RuntimeError(
            f"Found dtype {type_name(out.dtype)} but expected {type_name(self.dtype)}"
        )
    return compute("abs", _MODULUS if self.is_complex() else ABS, [self], out)


@kernel("heaviside.out")
def heaviside(self: Tensor, values: Tensor, *, out: Tensor) -> Tensor:
    dtypes = {self.dtype, values.dtype, out.dtype}
    if any(dtype.is_complex for dtype in dtypes):
        text = "heaviside is not yet implemented for complex tensors."
        raise dtype_refusal(text, torch.heaviside, torch.complex64, torch.complex64)
    if len(dtypes) > 1:
        raise RuntimeError("heaviside is not yet implemented for tensors with different dtypes.")
    return compute("heaviside", _HEAVISIDE, [self, values], out)


@kernel("clamp.out", "clamp.Tensor_out", parameters=["min", "max"])
def clamp(
    self: Tensor, min: Operand | None = None, max: Operand | None = None, *, out: Tensor
) -> Tensor:
    bounds = [bound for bound in (min, max) if bound is not None]
    if not bounds:
        raise RuntimeError("torch.clamp: At least one of 'min' or 'max' must not be None")
    if DTYPES[self.dtype].is_integer and all(isinstance(bound, int) for bound in bounds):
        bounds = [
            integer_limit(bound, self.dtype, bool(is_upper))
            for is_upper, bound in enumerate((min, max))
            if isinstance(bound, int)
        ]
    elif not accepts("limits beyond a float") and not out.is_complex():
        for bound in bounds:
            if not isinstance(bound, Tensor):
                require_fit(bound, out.dtype)
    return compute("clamp", CLAMPS[min is not None, max is not None], [self, *bounds], out)


@kernel("clamp_min.out", "clamp_min.Tensor_out", parameters=["min", "max"])
def clamp_min(self: Tensor, min: Operand, *, out: Tensor) -> Tensor:
    return clamp(self, min, out=out)


@kernel("clamp_max.out", "clamp_max.Tensor_out", parameters=["min", "max"])
def clamp_max(self: Tensor, max: Operand, *, out: Tensor) -> Tensor:
    return clamp(self, None, max, out=out)


@kernel("nan_to_num.out")
def nan_to_num(
    self: Tensor,
    nan: Number | None = None,
    posinf: Number | None = None,
    neginf: Number | None = None,
    *,
    out: Tensor,
) -> Tensor:
    largest = torch.finfo(self.dtype).max if self.is_floating_point() or self.is_complex() else 0
    pairs = ((nan, 0), (posinf, largest), (neginf, -largest))
    stand_ins = [usual if given is None else given for given, usual in pairs]
    # The CPU casts them unchecked, and never looks at them for integers.
    stand_ins = [
        torch.tensor(stand_in, dtype=torch.float64, device="cpu").to(self.dtype.to_real()).item()
        if largest
        else 0
        for stand_in in stand_ins
    ]
    return compute("nan_to_num", _NAN_TO_NUM, [self, *stand_ins], out)
