"""Losses that compare an input with a target element by element, in one pass with their sum."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from custom_backend.dtypes import INT32
from custom_backend.kernels.copy.copy import apart_from
from custom_backend.kernels.core.bounds import BoundsCheck, CheckedOp, ErrorSpec
from custom_backend.kernels.core.numbers import real_argument
from custom_backend.kernels.indexing.indices import run_bounds_check
from custom_backend.kernels.pointwise.pointwise import Formula, apply
from custom_backend.kernels.reductions.reduce import ReductionSpec, run_reduction
from custom_backend.view import Constant, Ints, scratch
from torch_custom._device.memory import DTYPES, view_of
from torch_custom._dispatch.outputs import elementwise_strides, result_for
from torch_custom._dispatch.placement import same_device
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core import checks
from torch_custom.ops.core.dtypes import FLOATS, require_dtype
from torch_custom.ops.reductions._reduction import MEAN, NONE, SUM, Axes, reduce_into

# Over the input a, the target b, a parameter {p} and any weights. The second of each pair is the
# derivative with respect to the input, which for the square is a quarter of it, to stay finite.
_SQUARED = "(a - b) * (a - b)", "a / 2 - b / 2"
_SMOOTH = (
    "fabs(a - b) < {p} ? (a - b) / {p} * (a - b) / 2 : fabs(a - b) - {p} / 2",
    "a - b <= -{p} ? -1 : a - b >= {p} ? 1 : (a - b) / {p}",
)
_HUBER = (
    "fabs(a - b) < {p} ? (a - b) / 2 * (a - b) : {p} * (fabs(a - b) - {p} / 2)",
    "a - b < -{p} ? -{p} : a - b > {p} ? {p} : a - b",
)
_ENTROPY = (
    "(b - 1) * maximum(log1p(-a), -100) - b * maximum(log(a), -100)",
    "(a - b) / maximum((1 - a) * a, 1e-12f)",
)

_OUTSIDE_UNIT = {
    name: ErrorSpec(RuntimeError, f"all elements of {name} should be between 0 and 1", "")
    for name in ("input", "target")
}


def _common(op: str, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Ints, torch.dtype]:
    """The tensors on the device, their shape and their dtype."""
    device = same_device(*[tensor for tensor in tensors if tensor.dim() or not tensor.is_cpu])
    dtype = torch.result_type(*tensors[:2])
    require_dtype(op, dtype, FLOATS)
    shape = checks.broadcast_shapes(*[tuple(tensor.shape) for tensor in tensors])
    return [tensor.to(device) if tensor.is_cpu else tensor for tensor in tensors], shape, dtype


def _fitted(self: Tensor, shape: Ints, dtype: torch.dtype, out: Tensor | None) -> Tensor:
    """As for a pointwise op, `out` may have any dtype that the result can be cast to."""
    if out is not None and torch.can_cast(dtype, out.dtype):
        dtype = out.dtype
    return result_for(self, shape, dtype, out)


def _elementwise(
    expression: str,
    tensors: list[Tensor],
    shape: Ints,
    dtype: torch.dtype,
    out: Tensor | None,
    **numbers: float,
) -> Tensor:
    if out is None:
        out = tensors[0].new_empty_strided(shape, elementwise_strides(shape, tensors), dtype=dtype)
    wide = DTYPES[dtype].widened
    names = dict(zip(numbers, "abcdefg"[len(tensors) :], strict=False))
    formula = Formula(expression.format(**names), (wide,) * (len(tensors) + len(names)), wide, wide)
    sources = [view_of(tensor) for tensor in tensors]
    target = view_of(_fitted(tensors[0], shape, dtype, out))
    constants = [Constant(real_argument(number, wide), wide) for number in numbers.values()]
    apply(
        formula,
        target,
        [*(apart_from(target, source, in_step=True) for source in sources), *constants],
    )
    return out


def _loss(
    op: str,
    expression: str,
    tensors: Sequence[Tensor],
    reduction: int,
    out: Tensor | None,
    p: float = 0,
) -> Tensor:
    if reduction not in (NONE, MEAN, SUM):
        raise RuntimeError(
            f"{op}: reduction must be 0 (none), 1 (mean) or 2 (sum), not {reduction}"
        )
    tensors, shape, dtype = _common(op, tensors)
    if reduction == NONE:
        return _elementwise(expression, tensors, shape, dtype, out, p=p)
    wide, sources = DTYPES[dtype].widened, [view_of(tensor).expanded(shape) for tensor in tensors]
    axes = Axes(tuple(range(len(shape))), (), sources[0].numel)
    spec = ReductionSpec("sum", wide, (wide,) * len(sources), expression.format(p="p"), "acc / q")
    out = _fitted(tensors[0], (), dtype, out)
    return reduce_into(out, spec, sources, axes, p, axes.terms if reduction == MEAN else 1)


def _gradient(
    op: str,
    derivative: str,
    grad: Tensor,
    tensors: Sequence[Tensor],
    reduction: int,
    out: Tensor | None,
    p: float = 0,
) -> Tensor:
    count = tensors[0].numel() if reduction == MEAN else 1
    factor = 4 if derivative == _SQUARED[1] else 1
    expression = f"({derivative}) * ({'abcd'[len(tensors)]} / {{count}}) * {factor}"
    return _elementwise(expression, *_common(op, [*tensors, grad]), out, p=p, count=count)


@kernel("mse_loss", "mse_loss.out")
def mse_loss(
    self: Tensor, target: Tensor, reduction: int = MEAN, *, out: Tensor | None = None
) -> Tensor:
    return _loss("mse_loss", _SQUARED[0], (self, target), reduction, out)


@kernel("smooth_l1_loss", "smooth_l1_loss.out")
def smooth_l1_loss(
    self: Tensor,
    target: Tensor,
    reduction: int = MEAN,
    beta: float = 1,
    *,
    out: Tensor | None = None,
) -> Tensor:
    if beta < 0:
        raise RuntimeError("smooth_l1_loss does not support negative values for beta.")
    return _loss("smooth_l1_loss", _SMOOTH[0], (self, target), reduction, out, beta)


@kernel("huber_loss", "huber_loss.out")
def huber_loss(
    self: Tensor,
    target: Tensor,
    reduction: int = MEAN,
    delta: float = 1,
    *,
    out: Tensor | None = None,
) -> Tensor:
    if not delta > 0:
        raise RuntimeError("huber_loss does not support non-positive values for delta.")
    loss = _loss("huber_loss", _HUBER[0], (self, target), reduction, out, delta)
    return loss.to(self.dtype) if out is None and self.is_floating_point() else loss


def _backward(
    op: str,
    derivative: str,
    grad_output: Tensor,
    self: Tensor,
    target: Tensor,
    reduction: int,
    p: float = 0,
    *,
    grad_input: Tensor | None = None,
) -> Tensor:
    return _gradient(op, derivative, grad_output, (self, target), reduction, grad_input, p)


for _op, _out, (_, _derivative) in (
    ("mse_loss_backward", "grad_input", _SQUARED),
    ("smooth_l1_loss_backward", "grad_input", _SMOOTH),
    ("huber_loss_backward", "out", _HUBER),
):
    kernel(_op, f"{_op}.{_out}")(partial(_backward, _op, _derivative))


def _weighted(
    expression: str, self: Tensor, target: Tensor, weight: Tensor | None
) -> tuple[str, list[Tensor]]:
    if weight is None:
        return expression, [self, target]
    checks.broadcasts_into(self, weight)
    return f"({expression}) * c", [self, target, weight]


@kernel("binary_cross_entropy", "binary_cross_entropy.out", checked=True)
def binary_cross_entropy(
    self: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = MEAN,
) -> Tensor:
    same_device(self, target, weight)
    if target.dtype != self.dtype:
        found, wanted = (checks.type_name(tensor.dtype) for tensor in (target, self))
        raise RuntimeError(f"Found dtype {found} but expected {wanted}")
    require_dtype("binary_cross_entropy", self.dtype, FLOATS)
    target = _shaped_like(self, target)
    device = view_of(self).device
    with device.lock, CheckedOp(device, "aten::binary_cross_entropy") as check:
        for name, tensor in (("input", self), ("target", target)):
            source, outside = view_of(tensor), scratch(check.device, (), INT32)
            spec = ReductionSpec("amax", INT32, (source.dtype,), "!((a >= 0) & (a <= 1))")
            run_reduction(spec, outside, [source], tuple(range(tensor.dim())))
            run_bounds_check(check, BoundsCheck(outside, -(2**31), 1, _OUTSIDE_UNIT[name]))
    terms = _weighted(_ENTROPY[0], self, target, weight)
    return _loss("binary_cross_entropy", *terms, reduction, None)


def _shaped_like(self: Tensor, target: Tensor) -> Tensor:
    """The CPU disregards dimensions of size one here."""
    if target.shape == self.shape:
        return target
    return target.squeeze().expand(self.squeeze().shape).reshape(self.shape)


@kernel("binary_cross_entropy_backward", "binary_cross_entropy_backward.grad_input")
def binary_cross_entropy_backward(
    grad_output: Tensor,
    self: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = MEAN,
    *,
    grad_input: Tensor | None = None,
) -> Tensor:
    derivative, tensors = _weighted(_ENTROPY[1], self, _shaped_like(self, target), weight)
    return _gradient(
        "binary_cross_entropy", derivative, grad_output, tensors, reduction, grad_input
    )


@kernel("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    self: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: int = MEAN,
) -> Tensor:
    require_dtype("binary_cross_entropy_with_logits", self.dtype, FLOATS)
    if not target.is_floating_point():
        raise RuntimeError(
            f"result type {checks.type_name(self.dtype)} can't be cast to the desired output type "
            f"{checks.type_name(target.dtype)}"
        )
    checks.broadcasts_into(target, self)
    factors = [factor for factor in (pos_weight, weight) if factor is not None]
    for factor in factors:
        checks.broadcasts_into(target, factor)
    softplus = "log1p(exp(-fabs(a)))" if reduction == NONE else "softplus_of_negative(-fabs(a))"
    expression = f"(1 - b) * a - (minimum(a, 0) - {softplus})"
    if pos_weight is not None:
        expression += " * ((c - 1) * b + 1)"
    if weight is not None:
        expression = f"({expression}) * {'cd'[len(factors) - 1]}"
    loss = _loss(
        "binary_cross_entropy_with_logits", expression, [self, target, *factors], reduction, None
    )
    return loss.to(target.dtype)
