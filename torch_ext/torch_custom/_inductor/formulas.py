"""Finds the eager kernel's own formula for a pointwise op, or for one of Inductor's primitive ops."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import _disable_current_modes

from custom_backend.dtypes import BY_NAME, DType
from custom_backend.kernels.pointwise.pointwise import Formula
from torch_custom._compat import private
from torch_custom._compat.private import OpOverload
from torch_custom._device.memory import DTYPES, TORCH_DTYPES
from torch_custom.ops.core.scalars import require_fit
from torch_custom.ops.pointwise import activations, arithmetic, division, elementary
from torch_custom.ops.pointwise._elementwise import (
    INTEGER_KINDS,
    ORDERED_KINDS,
    POINTWISE_SPECS,
    PointwiseSpec,
    formula_for,
    type_of,
)

_SYMBOLIC = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}
_Choice = tuple[PointwiseSpec | None, list[Any]]


def _power(base: Any, exponent: Any) -> _Choice:
    if type(exponent) in _SYMBOLIC and not base.is_floating_point():  # it may become negative
        return None, []
    is_number = isinstance(exponent, int | float) and isinstance(base, Tensor)
    if is_number and not base.is_floating_point():  # it has refusals of its own
        return elementary.COMMON_POWERS.get(exponent) if exponent in (2, 3) else None, [
            base,
            exponent,
        ]
    spec = elementary.COMMON_POWERS.get(exponent) if is_number else None
    return spec or elementary.POWER, [base, exponent]


def _quotient(a: Any, b: Any, rounding_mode: str | None = None) -> _Choice:
    is_number = not isinstance(b, Tensor) or not b.dim()
    return division.QUOTIENTS.get((rounding_mode or "", is_number), POINTWISE_SPECS["div"]), [a, b]


def _clamp(a: Tensor, low: Any = None, high: Any = None) -> _Choice:
    spec = arithmetic.CLAMPS.get((low is not None, high is not None))
    return spec, [operand for operand in (a, low, high) if operand is not None]


# The ops whose kernel is a function that picks a PointwiseSpec, with their arguments in the schema's order.
_CHOICES: dict[str, Callable[..., _Choice]] = {
    "abs": lambda a: (arithmetic.ABS, [a]),
    "clamp": _clamp,
    "clamp_max": lambda a, high: _clamp(a, None, high),
    "clamp_min": _clamp,
    "div": _quotient,
    "floor_divide": lambda a, b: _quotient(a, b, "floor"),
    "gelu": lambda a, approximate: (activations.gelu_specs(approximate)[0], [a]),
    "gelu_backward": lambda a, b, approximate: (activations.gelu_specs(approximate)[1], [a, b]),
    "mul": lambda a, b: (arithmetic.MUL, [a, b]),
    "pow": _power,
    "round": lambda a, decimals=0: (None if decimals else POINTWISE_SPECS["round"], [a]),
    "rsub": lambda a, b, alpha: (arithmetic.SUB, [b, a, alpha]),
}
_DIVISIONS = ("div", "floor_divide", "fmod", "remainder")
_FUSED_HEADER = PointwiseSpec.header  # the others hold long loops, which gain nothing


def names_in(text: str) -> frozenset[str]:
    return frozenset(text.split())


class Call(NamedTuple):
    name: str
    formula: Formula
    operands: list[Any]


def call_of(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Call | None:
    """None unless the op is one formula that needs no check on the device. The tensors need hold no data."""
    name, arguments = op.overloadpacket.__name__, private.schema_of(op).arguments
    if op.namespace != "aten" or any(argument.is_write for argument in arguments):
        return None
    if name not in _CHOICES and name not in POINTWISE_SPECS:
        return None
    given = [
        *args,
        *(kwargs.get(argument.name, argument.default_value) for argument in arguments[len(args) :]),
    ]
    try:
        spec, operands = (
            _CHOICES[name](*given) if name in _CHOICES else (POINTWISE_SPECS[name], given)
        )
        return (
            None if spec is None or spec.header != _FUSED_HEADER else _checked(name, spec, operands)
        )
    except (RuntimeError, TypeError):  # the eager kernel will say what is wrong
        return None


def surely_fits(number: Any, dtype: torch.dtype) -> bool:
    """Whether the eager kernel would accept it, whatever a symbolic number turns out to be."""
    if isinstance(number, Tensor | torch.SymBool) or dtype in (torch.bool, torch.float64):
        return True
    if isinstance(number, torch.SymInt) and not dtype.is_complex:
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        bounds = number >= int(limits.min), number <= int(limits.max)
        return limits.max >= 2**63 - 1 or all(map(statically_known_true, bounds))
    if type(number) in _SYMBOLIC:
        return False
    try:
        with _disable_current_modes():  # it tries the number on a real tensor
            require_fit(number, dtype)
    except RuntimeError:
        return False
    return True


def _may_be_zero(divisor: Any, dtype: torch.dtype) -> bool:
    """The spec's own check covers a constant."""
    if isinstance(divisor, torch.SymInt):
        return not (statically_known_true(divisor != 0) and surely_fits(divisor, dtype))
    return not isinstance(divisor, int)


def _checked(name: str, spec: PointwiseSpec, operands: list[Any]) -> Call | None:
    pairs = zip(spec.roles, operands, strict=False)
    operands = [0 if role == "ignored" else operand for role, operand in pairs]
    plain = [_SYMBOLIC.get(type(operand), operand) for operand in operands]
    types = tuple(map(type_of, plain))
    if any(dtype.is_complex or DTYPES[dtype].kind == "opaque" for dtype, _ in types):
        return None
    formula, common, _ = formula_for(name, spec, types, None, torch.get_default_dtype(), False)
    if name in _DIVISIONS and not common.is_floating_point and _may_be_zero(operands[1], common):
        return None
    if spec.check:
        spec.check(plain, common)
    for role, number, wanted in zip(spec.roles, operands, formula.inputs, strict=False):
        must_fit = role in ("converted", "setting") or name.startswith("clamp")
        if must_fit and not surely_fits(number, TORCH_DTYPES[wanted]):
            return None
    if name in ("add", "sub", "rsub") and type(operands[2]) is int and operands[2] == 1:
        expression = "add(a, b)" if name == "add" else "add(a, negate(b))"
        return Call(
            name, formula._replace(expression=expression, inputs=formula.inputs[:2]), operands[:2]
        )
    return Call(name, formula, operands)


_INDUCTOR_OPS = {
    "abs": PointwiseSpec({"bool": "a", **arithmetic.ABS.expression}, inputs="a"),  # type: ignore[dict-item]
    "add": PointwiseSpec("add(a, b)"),
    "and_": POINTWISE_SPECS["bitwise_and"],
    "div_rn": POINTWISE_SPECS["div"],
    "floordiv": division.QUOTIENTS["floor", True],
    "fma": PointwiseSpec("add_scaled(c, a, b)", inputs="a b c"),
    "isinf": PointwiseSpec(
        {"float": "isinf(a)", "bool int uint": "0"}, promotion="bool", inputs="a"
    ),
    "lshift": POINTWISE_SPECS["bitwise_left_shift"],
    "mod": PointwiseSpec({INTEGER_KINDS: "truncated_remainder(a, b)", "float": "fmod(a, b)"}),
    "mul": arithmetic.MUL,
    "mul_rn": arithmetic.MUL,
    "or_": POINTWISE_SPECS["bitwise_or"],
    "pow": elementary.POWER,
    "relu": PointwiseSpec("a <= 0 ? 0 : a", ORDERED_KINDS, inputs="a"),
    "rshift": POINTWISE_SPECS["bitwise_right_shift"],
    "signbit": PointwiseSpec(
        {"float": "signbit(a)", "bool int uint": "a < 0"}, promotion="bool", inputs="a"
    ),
    "square": PointwiseSpec("multiply(a, a)", inputs="a"),
    "sub": PointwiseSpec("add(a, negate(b))"),
    "truediv": POINTWISE_SPECS["div"],
    "truncdiv": division.QUOTIENTS["trunc", True],
    "xor": POINTWISE_SPECS["bitwise_xor"],
}


def formula_of_inductor_op(name: str, dtypes: Sequence[DType]) -> Formula:
    """For a method of Inductor's OpsHandler."""
    spec = _INDUCTOR_OPS.get(name) or POINTWISE_SPECS.get(name)
    if spec is None or spec.header != _FUSED_HEADER:
        raise NotImplementedError(f"torch-custom cannot generate Inductor's step {name}.")
    types = tuple((TORCH_DTYPES[dtype], 2) for dtype in dtypes)
    return formula_for(name, spec, types, None, torch.float32, False)[0]


def as_text(call: Call) -> str:
    """For `inline_asm_elementwise`, the one op that carries a backend's own text through Inductor."""
    return json.dumps([call.name, *call.formula], default=repr)


def from_text(text: str) -> tuple[str, Formula]:
    name, expression, inputs, compute, result, *rest = json.loads(text)
    dtypes = tuple(BY_NAME[dtype_name] for dtype_name in inputs)
    return name, Formula(expression, dtypes, BY_NAME[compute], BY_NAME[result], *rest)
