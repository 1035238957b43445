"""The pointwise table for powers, logarithms, trigonometry and complex parts."""

from dataclasses import replace

import torch
from torch import Tensor

from custom_backend.dtypes import INT32
from custom_backend.kernels.copy.copy import apart_from
from custom_backend.kernels.pointwise.pointwise import Formula, apply
from torch_custom._device.memory import DTYPES, view_of
from torch_custom._dispatch.outputs import check_out, elementwise_strides, output
from torch_custom._dispatch.placement import no_overlap
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core import checks
from torch_custom.ops.core.scalars import Number, element_bytes
from torch_custom.ops.pointwise._elementwise import (
    Operand,
    PointwiseSpec,
    compute,
    prepare,
    register,
)


def function(
    real: str, complex: str = "", inputs: str = "a", promotion: str = "float"
) -> PointwiseSpec:
    """A row whose real expression suits vectors. Integers become floats."""
    expressions = {"float": real, "complex": complex} if complex else {"float": real}
    return PointwiseSpec(expressions, promotion=promotion, inputs=inputs, on_vectors=True)  # type: ignore[arg-type]


def _simple(*arguments: str, **options: str) -> PointwiseSpec:
    """A row that a loop vectorises by itself, which is faster than explicit vectors."""
    return replace(function(*arguments, **options), on_vectors=False)


_SHARED_NAMES = (
    *("expm1", "log", "log1p"),
    *("sin", "tan", "sinh", "cosh"),
    *("asin", "acos", "atan", "asinh", "acosh", "atanh"),
)
TABLE = [
    *((f"{name}.out", function(f"{name}(a)", f"complex_{name}(a)")) for name in _SHARED_NAMES),
    ("tanh.out", replace(function("tanh_of(a)", "complex_tanh(a)"), on_vectors=torch.float64)),
    ("sqrt.out", _simple("sqrt(a)", "complex_sqrt(a)")),
    ("exp.out", replace(function("exp_of(a)", "complex_exp(a)"), on_vectors=torch.float64)),
    ("cos.out", function("cosine_of(a)", "complex_cos(a)")),
    ("exp2.out", function("exp2(a)", "complex_exp(a * LN_2)")),
    ("log2.out", function("log2(a)", "complex_log(a) / LN_2")),
    ("log10.out", function("log10(a)", "complex_log(a) / LN_10")),
    ("rsqrt.out", _simple("1 / sqrt(a)", "divide(ONE, complex_sqrt(a))")),
    ("reciprocal.out", _simple("1 / a", "divide(ONE, a)")),
    ("sigmoid.out", function("sigmoid_of(a)", "divide(ONE, plus(complex_exp(-a), 1))")),
    (
        "sinc.out",
        function(
            "a == 0 ? 1 : sin(PI * a) / (PI * a)",
            "is_zero(a) ? ONE : divide(complex_sin(a * REAL_PI), a * REAL_PI)",
        ),
    ),
    ("erf.out", replace(function("erf_of(a)"), on_vectors=torch.float64)),
    ("erfc.out", function("erfc(a)")),
    ("lgamma.out", replace(function("lgamma(a)"), in_float64=True, narrow="log_gamma(a)")),
    ("atan2.out", function("atan2(a, b)", inputs="a b")),
    ("hypot.out", function("hypot(a, b)", "", "a b", "common")),
    (
        "logaddexp.out",
        function("log_add_exp(a, b, 1)", "complex_log_add_exp(a, b)", "a b", "common"),
    ),
    ("logaddexp2.out", function("log_add_exp(a, b, LN_2)", "", "a b", "common")),
    ("xlogy.OutTensor", function("times_logarithm(a, log(b), b)", inputs="a b")),
    ("special_xlog1py.out", function("times_logarithm(a, log1p(b), b)", inputs="a b")),
    ("special_entr.out", function("a < 0 ? -INFINITY : a == 0 ? 0 : -a * log(a)")),
    (
        "angle angle.out",
        _simple("a < 0 ? PI : a != a ? a : 0", "atan2(a.y, a.x)", promotion="real float"),
    ),
]
for _names, _spec in TABLE:
    register(_names, _spec)

_POWERS = {"int uint complex": "power(a, b)", "float": "pow(a, b)"}
POWER = PointwiseSpec(_POWERS, on_vectors=True)
COMMON_POWERS: dict[Number, PointwiseSpec] = {
    1: PointwiseSpec("a"),
    2: PointwiseSpec("multiply(a, a)"),
    3: PointwiseSpec("multiply(multiply(a, a), a)"),
    0.5: _simple("sqrt(a)", "complex_sqrt(a)", "a b"),
    -0.5: _simple("1 / sqrt(a)", "divide(ONE, complex_sqrt(a))", "a b"),
    -1: _simple("1 / a", "divide(ONE, a)", "a b"),
    -2: _simple("1 / (a * a)", "divide(ONE, multiply(a, a))", "a b"),
}
_TRUTH_POWER = PointwiseSpec("a || !b", "bool")
_MANTISSA = PointwiseSpec("mantissa_of(a)", "float", inputs="a", casts_out=False)
_LOGIT = function("logit_of(a)")
_BOUNDED_LOGIT = function("logit_of(clamped(a, b, 1 - b))", inputs="a b:setting")


@kernel("pow.Tensor_Tensor_out", "pow.Tensor_Scalar_out", "pow.Scalar_out")
def pow_(self: Operand, exponent: Operand, *, out: Tensor) -> Tensor:
    spec = POWER
    if not isinstance(exponent, Tensor) and isinstance(self, Tensor):
        if (
            isinstance(exponent, int)
            and exponent < 0
            and DTYPES[self.dtype].kind not in ("float", "complex")
        ):
            raise RuntimeError("Integers to negative integer powers are not allowed.")
        if self.dtype == out.dtype == torch.bool and isinstance(exponent, int):
            return compute("pow", _TRUTH_POWER, [self, bool(exponent)], out)
        if (
            isinstance(exponent, int) and DTYPES[self.dtype].is_integer
        ) or self.dtype == out.dtype == torch.float16:
            element_bytes(exponent, self.dtype)  # refuses one that it cannot hold
        spec = COMMON_POWERS.get(exponent, spec)
    return compute("pow", spec, [self, exponent], out)


@kernel("logit", "logit.out", in_place=("logit_",))
def logit(self: Tensor, eps: float | None = None, *, out: Tensor | None = None) -> Tensor:
    if eps is None or eps < 0:
        return compute("logit", _LOGIT, [self], out)
    return compute("logit", _BOUNDED_LOGIT, [self, eps], out)


def _from_parts(expression: str, first: Tensor, second: Tensor, out: Tensor) -> Tensor:
    names = [checks.type_name(tensor.dtype) for tensor in (first, second, out)]
    if not {first.dtype, second.dtype} <= {torch.half, torch.float, torch.double}:
        raise RuntimeError(
            f"Expected both inputs to be Half, Float or Double tensors but got {names[0]} and {names[1]}"
        )
    for dtype, found, wanted, place in (
        (second.dtype, names[1], first.dtype, "second argument"),
        (out.dtype, names[2], first.dtype.to_complex(), "argument 'out'"),
    ):
        if dtype != wanted:
            raise RuntimeError(
                f"Expected object of scalar type {checks.type_name(wanted)} but got scalar type {found} for {place}"
            )
    check_out(out, out.dtype, first, second)
    shape = checks.broadcast_shapes(tuple(first.shape), tuple(second.shape))
    output(out, shape, out.dtype, out.device, elementwise_strides(shape, (first, second)))
    target, part = view_of(out), DTYPES[first.dtype]
    parts = [apart_from(target, view_of(tensor)) for tensor in (first, second)]
    apply(Formula(expression, (part, part), target.dtype, target.dtype), target, parts)
    return out


@kernel("complex.out")
def complex_(real: Tensor, imag: Tensor, *, out: Tensor) -> Tensor:
    return _from_parts("(Value)(a, b)", real, imag, out)


@kernel("polar.out")
def polar(abs: Tensor, angle: Tensor, *, out: Tensor) -> Tensor:
    return _from_parts("(Value)(a * cos(b), a * sin(b))", abs, angle, out)


@kernel("frexp.Tensor_out")
def frexp(self: Tensor, *, mantissa: Tensor, exponent: Tensor) -> tuple[Tensor, Tensor]:
    if not self.is_floating_point():
        raise RuntimeError("torch.frexp() only supports floating-point dtypes")
    if mantissa.dtype != self.dtype:
        raise RuntimeError(
            f"torch.frexp() expects mantissa to have dtype {self.dtype} but got {mantissa.dtype}"
        )
    if exponent.dtype != torch.int32:
        raise RuntimeError(
            f"torch.frexp() expects exponent to have int dtype but got {exponent.dtype}"
        )
    check_out(exponent, torch.int32, self)
    no_overlap(mantissa, self, in_step=True)
    target = view_of(output(exponent, tuple(self.shape), torch.int32, self.device))
    _, to_mantissa = prepare("frexp", _MANTISSA, [self], mantissa)
    # Only now, since resizing a result may have moved the storage that it shares with `self`.
    source, dtype = apart_from(target, view_of(self)), DTYPES[self.dtype]
    apply(Formula("exponent_of(a)", (dtype,), dtype, INT32, _MANTISSA.header), target, [source])
    apply(to_mantissa.formula, to_mantissa.out, [apart_from(to_mantissa.out, source, in_step=True)])
    return mantissa, exponent
