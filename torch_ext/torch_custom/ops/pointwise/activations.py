"""The pointwise table for activations and their gradients. In a backward op, a is the gradient."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_custom._device.memory import DTYPES
from torch_custom._dispatch.placement import unexpanded
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core import checks
from torch_custom.ops.core.scalars import Number, integer_limit
from torch_custom.ops.pointwise._elementwise import (
    REAL_KINDS,
    Operand,
    PointwiseSpec,
    compute,
    register,
)


def _smooth(expression: str, inputs: str, on_vectors: bool | torch.dtype = True) -> PointwiseSpec:
    return PointwiseSpec(expression, "float", inputs=inputs, casts_out=False, on_vectors=on_vectors)


def _piecewise(expression: str, inputs: str, kinds: str = "float") -> PointwiseSpec:
    return PointwiseSpec(expression, kinds, inputs=inputs, casts_out=False)


def _check_softshrink(operands: Sequence[Operand], dtype: torch.dtype) -> None:
    largest = torch.finfo(dtype).max
    if not 0 <= operands[1].real <= largest:
        raise RuntimeError(f"lambda must be in range [0, {largest}] for input dtype {dtype}")


def _check_slope(slope: Operand, is_result: Operand) -> None:
    if is_result and slope.real < 0:
        raise RuntimeError(
            "In-place backward calculation is triggered with a negative slope, which is not "
            "supported. Please call the out-of-place version instead."
        )


TABLE = [
    ("relu relu_", _piecewise("a <= 0 ? 0 : a", "a", REAL_KINDS)),
    ("threshold_backward.grad_input", _piecewise("b <= c ? 0 : a", "a b c:setting", REAL_KINDS)),
    (
        "hardtanh_backward hardtanh_backward.grad_input",
        _piecewise("b <= c || b >= d ? 0 : a", "a b c:setting d:setting"),
    ),
    ("hardshrink.out", _piecewise("a >= -b && a <= b ? 0 : a", "a b:converted")),
    (
        "softshrink.out",
        PointwiseSpec(
            "a > b ? a - b : a < -b ? a + b : a * 0",
            "float",
            inputs="a b:setting",
            check=_check_softshrink,
        ),
    ),
    (
        "hardshrink_backward.grad_input softshrink_backward.grad_input",
        _piecewise("b >= -c && b <= c ? 0 : a", "a b c:converted"),
    ),
    ("hardsigmoid.out", _piecewise("clamped(a + 3, 0, 6) / 6", "a")),
    (
        "hardsigmoid_backward.grad_input",
        _piecewise("b > -3 && b < 3 ? a * ((Value)1 / 6) : 0", "a b"),
    ),
    ("hardswish hardswish.out hardswish_", _piecewise("a * clamped(a + 3, 0, 6) / 6", "a")),
    ("hardswish_backward", _piecewise("b <= -3 ? 0 : b < 3 ? a * (b / 3 + 0.5f) : a", "a b")),
    ("leaky_relu.out", _piecewise("a > 0 ? a : a * b", "a b:setting")),
    (
        "leaky_relu_backward.grad_input",
        PointwiseSpec(
            "b > 0 ? a : a * c",
            "float",
            inputs="a b c:setting d:boolean",
            check=lambda x, _: _check_slope(*x[2:]),
        ),
    ),
    ("_prelu_kernel", _piecewise("a > 0 ? a : a * b", "a b")),
    (
        "elu.out",
        _smooth("a <= 0 ? expm1(a * d) * (b * c) : a * c", "a b:setting c:setting d:setting"),
    ),
    ("softplus.out", _smooth("a * b > c ? a : softplus_of(a * b) / b", "a b:setting c:setting")),
    (
        "softplus_backward.grad_input",
        _smooth("b * c > d ? a : a * sigmoid_of(b * c)", "a b c:setting d:setting"),
    ),
    (
        "silu.out",
        PointwiseSpec(
            {"float": "a / (1 + exp(-a))", "complex": "divide(a, plus(complex_exp(-a), 1))"},
            inputs="a",
            casts_out=False,
            on_vectors=True,
        ),
    ),
    ("silu_backward silu_backward.grad_input", _smooth("a * silu_derivative(b)", "a b")),
    ("mish.out", _smooth("a * mish_gate(a)", "a")),
    ("mish_backward", _smooth("a * mish_derivative(b)", "a b")),
    (
        "log_sigmoid_backward log_sigmoid_backward.grad_input",
        _smooth("a * log_sigmoid_derivative(b)", "a b c:ignored"),
    ),
    (
        "sigmoid_backward.grad_input",
        PointwiseSpec(
            {"float": "a * (1 - b) * b", "complex": "multiply(a, conjugate(multiply(ONE - b, b)))"}
        ),
    ),
    (
        "tanh_backward.grad_input",
        PointwiseSpec(
            {
                "float": "a * exact_fma(-b, b, 1)",
                "complex": "multiply(a, conjugate(ONE - multiply(b, b)))",
            }
        ),
    ),
]
for _names, _spec in TABLE:
    register(_names, _spec)

_THRESHOLD = _piecewise("a <= b ? c : a", "a b:setting c:converted", REAL_KINDS)
_GELU = {
    "none": (
        _smooth("a * normal_cdf(a)", "a", torch.float64),
        _smooth("a * gelu_derivative(b)", "a b", torch.float64),
    ),
    "tanh": (
        _smooth("a * gelu_gate(a)", "a"),
        _smooth("a * gelu_tanh_derivative(b)", "a b"),
    ),
}
_ELU_FROM_INPUT = _smooth(
    "b <= 0 ? a * e * (c * d) * exp(b * e) : a * d", "a b c:setting d:setting e:setting"
)
_ELU_FROM_RESULT = _piecewise(
    "b <= 0 ? a * e * (b + c * d) : a * d", "a b c:setting d:setting e:setting"
)
_LOG_SIGMOID = _smooth("(a < 0 ? a : 0) - softplus_of(-fabs(a))", "a")
_HARDTANH = _piecewise("minimum(maximum(a, b), c)", "a b:converted c:converted", REAL_KINDS)
_LOGIT_BACKWARD = _piecewise(
    "b < c || b > 1 - c ? d : a / (b * (1 - b))", "a b c:setting d:setting"
)
_PRELU_BACKWARD = (
    _piecewise("a > 0 ? c : c * b", "a b c"),
    _piecewise("a > 0 ? 0 : c * a", "a b c"),
)
_GATED = _smooth("a * sigmoid_of(b)", "a b")
_GLU_GATE_BACKWARD = _smooth("(1 - sigmoid_of(c)) * sigmoid_of(c) * b * a", "a b c")


def gelu_specs(approximate: str) -> tuple[PointwiseSpec, PointwiseSpec]:
    if approximate not in _GELU:
        raise RuntimeError("approximate argument must be either none or tanh.")
    return _GELU[approximate]


@kernel("gelu.out")
def gelu(self: Tensor, *, approximate: str = "none", out: Tensor) -> Tensor:
    return compute("gelu", gelu_specs(approximate)[0], [self], out)


@kernel("gelu_backward.grad_input")
def gelu_backward(
    grad_output: Tensor, self: Tensor, *, approximate: str = "none", grad_input: Tensor
) -> Tensor:
    return compute("gelu_backward", gelu_specs(approximate)[1], [grad_output, self], grad_input)


@kernel("elu_backward.grad_input")
def elu_backward(
    grad_output: Tensor,
    alpha: Number,
    scale: Number,
    input_scale: Number,
    is_result: bool,
    self_or_result: Tensor,
    *,
    grad_input: Tensor,
) -> Tensor:
    _check_slope(alpha, is_result)
    operands: list[Operand] = [grad_output, self_or_result, alpha, scale, input_scale]
    spec = _ELU_FROM_RESULT if is_result else _ELU_FROM_INPUT
    return compute("elu_backward", spec, operands, grad_input)


@kernel("log_sigmoid_forward", "log_sigmoid_forward.output")
def log_sigmoid_forward(
    self: Tensor, *, output: Tensor | None = None, buffer: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The gradient needs no buffer."""
    result = compute("log_sigmoid", _LOG_SIGMOID, [self], output)
    return result, self.new_empty(0) if buffer is None else buffer


@kernel("hardtanh", "hardtanh.out", in_place=("hardtanh_",))
def hardtanh(
    self: Tensor, min_val: Number = -1, max_val: Number = 1, *, out: Tensor | None = None
) -> Tensor:
    if DTYPES[self.dtype].is_integer:
        if not all(abs(limit) <= 2**63 for limit in (min_val, max_val)):
            raise RuntimeError("value cannot be converted to type int64_t without overflow")
        min_val = integer_limit(int(min_val.real), self.dtype, False)
        max_val = integer_limit(int(max_val.real), self.dtype, True)
        if not self.dtype.is_signed and min(min_val, max_val) < 0:
            raise RuntimeError("cannot do hardtanh on an unsigned type with negative limits")
    return compute("hardtanh", _HARDTANH, [self, min_val, max_val], out)


@kernel("logit_backward.grad_input")
def logit_backward(
    grad_output: Tensor, self: Tensor, eps: float | None = None, *, grad_input: Tensor
) -> Tensor:
    margin, outside = (0.0, float("nan")) if eps is None or eps < 0 else (eps, 0.0)
    return compute(
        "logit_backward", _LOGIT_BACKWARD, [grad_output, self, margin, outside], grad_input
    )


@kernel("_prelu_kernel_backward")
def prelu_backward(grad_output: Tensor, self: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    operands = [self, weight, grad_output]  # the first decides the strides
    return tuple(compute("prelu_backward", spec, operands, None) for spec in _PRELU_BACKWARD)


def _halves(self: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    if self.dim() == 0:
        raise RuntimeError("glu does not support 0-dimensional tensors")
    half, odd = divmod(self.shape[checks.wrap_dim(dim, self.dim())], 2)
    if odd:
        raise RuntimeError(
            f"Halving dimension must be even, but dimension {dim} is size {2 * half + 1}"
        )
    return self.narrow(dim, 0, half), self.narrow(dim, half, half)


@kernel("glu.out")
def glu(self: Tensor, dim: int = -1, *, out: Tensor) -> Tensor:
    return compute("glu", _GATED, _halves(self, dim), out)


@kernel("glu_backward", "glu_backward.grad_input")
def glu_backward(
    grad_output: Tensor, self: Tensor, dim: int, *, grad_input: Tensor | None = None
) -> Tensor:
    value, gate = _halves(self, dim)
    by_value = compute("glu_backward", _GATED, [grad_output, gate], None)
    by_gate = compute("glu_backward", _GLU_GATE_BACKWARD, [grad_output, value, gate], None)
    return torch.cat([by_value, by_gate], dim, out=grad_input)


@kernel("threshold.out")
def threshold(self: Tensor, threshold: Number, value: Number, *, out: Tensor) -> Tensor:
    """It may work in place on an expanded tensor, since a second application changes nothing."""
    source, target = (unexpanded(self),) * 2 if out is self else (self, out)
    compute("threshold", _THRESHOLD, [source, threshold, value], target)
    return out
