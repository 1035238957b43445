"""Variances and vector norms."""

import math
from functools import partial
from string import ascii_lowercase

import torch
from torch import Tensor

from custom_backend.dtypes import DType
from custom_backend.kernels.pointwise.pointwise import Formula, apply
from custom_backend.kernels.reductions.reduce import ReductionSpec, run_reduction, squared
from custom_backend.view import View, contiguous_strides, scratch
from torch_custom._compat.installed_cpu import dtype_refusal
from torch_custom._device.memory import DTYPES, view_of
from torch_custom._dispatch.notices import warn
from torch_custom._dispatch.outputs import result_for
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core import checks
from torch_custom.ops.core.dtypes import INEXACT, require_dtype
from torch_custom.ops.core.scalars import Number, element_bytes
from torch_custom.ops.reductions._reduction import Axes, Dims, axes_of, reduce_into

_HIGHEST_UNSCALED = 6  # a higher power of a float32 can leave even float64's range


def _squared(value: str, dtype: DType) -> str:
    if dtype.kind == "complex":
        return f"{squared(f'({value}).x')} + {squared(f'({value}).y')}"
    return squared(value)


def _std_var(
    op: str,
    self: Tensor,
    dim: Dims = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    if not (self.is_floating_point() or self.is_complex()):
        text = "std and var only support floating point and complex dtypes"
        raise dtype_refusal(text, torch.var, self.dtype)
    require_dtype(op, self.dtype, INEXACT)
    real = self.dtype.to_real()
    if out is not None and not torch.can_cast(real, out.dtype):
        raise RuntimeError(
            f"result type {real} can't be cast to the desired output type {out.dtype}"
        )
    axes, source = axes_of(self, dim, keepdim), view_of(self)
    element_bytes(correction or 0, torch.float64)  # refuses a complex one
    degrees_of_freedom = axes.terms - (1 if correction is None else correction)
    if degrees_of_freedom <= 0:
        warn(
            f"{op}(): degrees of freedom is <= 0. Correction should be strictly less than the "
            "reduction factor (input numel divided by output numel)."
        )
    out = result_for(self, axes.shape, real if out is None else out.dtype, out)
    if not axes.terms:
        return out.fill_(math.nan)

    # Measuring from the first element keeps a large mean harmless, and a constant's variance zero.
    # Half of the mean distance from it is sure to be finite.
    wide = source.dtype.widened
    sizes = [1 if d in axes.dims else size for d, size in enumerate(source.sizes)]
    first, centre = source.shaped(sizes, source.strides), scratch(source.device, sizes, wide)
    shifted_mean = ReductionSpec("sum", wide, (wide,) * 2, "a - b", "acc / (2 * q)")
    run_reduction(shifted_mean, centre, [source, first], axes.dims, q=axes.terms)
    project = "sqrt(acc / q)" if op == "std" else "acc / q"
    spec = ReductionSpec(
        "sum", DTYPES[real].widened, (wide,) * 3, _squared("a - b - 2 * c", wide), project
    )
    return reduce_into(out, spec, [source, first, centre], axes, q=max(degrees_of_freedom, 0))


def _std_var_mean(
    op: str,
    self: Tensor,
    dim: Dims = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> tuple[Tensor, Tensor]:
    return _std_var(op, self, dim, correction=correction, keepdim=keepdim), self.mean(dim, keepdim)


for _op in ("var", "std"):
    kernel(f"{_op}.correction", f"{_op}.correction_out")(partial(_std_var, _op))
    kernel(f"{_op}_mean.correction")(partial(_std_var_mean, _op))


def norm_into(
    out: Tensor, order: float, dtype: torch.dtype, sources: list[View], axes: Axes, value: str = "a"
) -> Tensor:
    """The norm of `value`, an expression over the sources, which are converted to `dtype`."""
    if axes.terms <= 1 and order:  # a power and its root would only round
        order = 1
    spec, numbers = _norm_spec(order, dtype, value), (order, 1 / (order or 1))
    spec = spec._replace(inputs=spec.inputs * len(sources))
    if not _HIGHEST_UNSCALED < abs(order) < math.inf:
        return reduce_into(out, spec, sources, axes, *numbers)
    device, real = sources[0].device, spec.compute
    sizes = [1 if d in axes.dims else size for d, size in enumerate(sources[0].sizes)]
    extremes, ratios = (scratch(device, sizes, real) for _ in range(2))
    size, extreme = _abs_expression(value, dtype), ascii_lowercase[len(sources)]
    reduction_type = "amax" if order > 0 else "amin"
    run_reduction(
        ReductionSpec(reduction_type, real, spec.inputs, size), extremes, sources, axes.dims
    )
    term = f"{size} == {extreme} ? 1 : pow({size} / {extreme}, p)"
    scaled = ReductionSpec("sum", real, (*spec.inputs, real), term, "pow(acc, q)")
    run_reduction(scaled, ratios, [*sources, extremes], axes.dims, *numbers)
    results = [
        view.shaped(axes.shape, contiguous_strides(axes.shape)) for view in (extremes, ratios)
    ]
    apply(Formula("a * b", (real, real), real, real), view_of(out), results)
    return out


def _abs_expression(value: str, dtype: torch.dtype) -> str:
    return f"hypot({value}.x, {value}.y)" if dtype.is_complex else f"fabs({value})"


def _norm_spec(order: float, dtype: torch.dtype, value: str) -> ReductionSpec:
    """Takes the order as p and its reciprocal as q."""
    input_dtype, real = DTYPES[dtype], DTYPES[dtype.to_real()].widened
    size = _abs_expression(value, dtype)
    if math.isinf(order):
        return ReductionSpec("amax" if order > 0 else "amin", real, (input_dtype,), size)
    if order == 0:
        return ReductionSpec("sum", real, (input_dtype,), f"{size} != 0")
    if order == 1:
        return ReductionSpec("sum", real, (input_dtype,), size)
    if order == 2:
        return ReductionSpec("sum", real, (input_dtype,), _squared(value, input_dtype), "sqrt(acc)")
    return ReductionSpec(
        "sum",
        real,
        (input_dtype,),
        f"pow({size}, p) + ({size} != 0 ? underflow_marker : 0)",
        "pow(acc, q)",
    )


def _check_norm(op: str, self: Tensor, order: Number, dtype: torch.dtype | None) -> None:
    if isinstance(order, complex):
        raise RuntimeError(f"{op}: Expected a non-complex scalar as the order of norm.")
    for checked_dtype in (self.dtype, dtype or self.dtype):
        if not (checked_dtype.is_floating_point or checked_dtype.is_complex):
            text = f"{op}: Expected a floating point or complex tensor as input. Got "
            raise dtype_refusal(
                text + checks.type_name(checked_dtype), torch.linalg.vector_norm, checked_dtype
            )
    if dtype is not None and (
        dtype.is_complex != self.is_complex() or torch.promote_types(self.dtype, dtype) != dtype
    ):
        raise RuntimeError(
            f"{op}: the input's dtype {self.dtype} must widen to dtype {dtype}, and both must be "
            "real or both complex"
        )


@kernel("linalg_vector_norm.out", "norm.out", "norm.dtype_out")
def vector_norm(
    self: Tensor,
    ord: float | None = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor,
) -> Tensor:
    order = 2 if ord is None else ord
    _check_norm("linalg.vector_norm", self, order, dtype)
    axes, source, dtype = axes_of(self, dim, keepdim), view_of(self), dtype or self.dtype
    require_dtype("norm", dtype, (*INEXACT, torch.complex32))
    if (order < 0 or order == math.inf) and not axes.terms:
        raise RuntimeError(
            f"linalg.vector_norm cannot compute the {order} norm on an empty dimension because the "
            "operation does not have an identity"
        )
    out = result_for(self, axes.shape, dtype.to_real(), out)
    return norm_into(out, order, dtype, [source], axes)
