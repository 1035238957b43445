"""Sums, products, extremes and truth tests over any dimensions."""

from functools import partial

import torch
from torch import Tensor

from custom_backend.dtypes import BOOL, FLOAT64, INT64, UINT64
from custom_backend.kernels.copy.copy import apart_from
from custom_backend.kernels.core.casts import converted
from custom_backend.kernels.core.numbers import wider_dtype
from custom_backend.kernels.reductions.reduce import ReductionSpec, run_reduction
from custom_backend.view import View, scratch
from torch_custom._compat import private
from torch_custom._compat.installed_cpu import accepts, dtype_refusal
from torch_custom._compat.private import share_storage
from torch_custom._device.memory import DTYPES, view_of
from torch_custom._dispatch.outputs import result_for
from torch_custom._dispatch.placement import no_overlap, overlap, same_device
from torch_custom._dispatch.registration import composite, kernel, op_named
from torch_custom.ops.core import checks
from torch_custom.ops.core.dtypes import INEXACT, INTEGERS, ORDERED, require_dtype, roomier_dtype
from torch_custom.ops.reductions._reduction import Axes, Dims, axes_of, reduce_into, require_terms

_NUMBERS = (*ORDERED, *INEXACT, torch.complex32)


def accumulated_dtype(self: Tensor, dtype: torch.dtype | None, out: Tensor | None) -> torch.dtype:
    if dtype is not None:
        return dtype
    if out is not None:
        return out.dtype
    return self.dtype if self.is_floating_point() or self.is_complex() else torch.int64


def _accumulate(
    reduction_type: str,
    term: str,
    self: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    dtype, axes = accumulated_dtype(self, dtype, out), axes_of(self, dim, keepdim)
    require_dtype(reduction_type, dtype, _NUMBERS)
    input_dtype, source = DTYPES[dtype], view_of(self)
    out = result_for(self, axes.shape, dtype, out)
    # A product can pass through the subnormals and leave no trace, so it is wide from the start.
    compute = (
        wider_dtype(source.device, input_dtype) if reduction_type == "prod" else input_dtype.widened
    )
    term = converted(term, input_dtype.widened, compute) if reduction_type == "prod" else term
    return reduce_into(
        out, ReductionSpec(reduction_type, compute, (input_dtype,), term), [source], axes
    )


kernel("sum", "sum.dim_IntList", "sum.IntList_out")(partial(_accumulate, "sum", "a"))
kernel("prod", "prod.int_out")(partial(_accumulate, "prod", "a"))


@kernel("nansum", "nansum.out")
def nansum(
    self: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    if self.is_complex():
        raise dtype_refusal("nansum does not support complex inputs", torch.nansum, torch.complex64)
    if self.is_floating_point() and not accumulated_dtype(self, dtype, out).is_floating_point:
        self = self.masked_fill(self.isnan(), 0)  # converting would lose the NaNs
    term = "a == a ? a : 0"
    return _accumulate("sum", term, self, dim, keepdim, dtype=dtype, out=out)


@kernel("mean.dim", "mean.out")
def mean(
    self: Tensor,
    dim: Dims,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    result_dtype = (dtype or self.dtype) if out is None else out.dtype
    for checked_dtype in (dtype or self.dtype, result_dtype):
        if not (checked_dtype.is_floating_point or checked_dtype.is_complex):
            text = (
                "mean(): could not infer output dtype. Input dtype must be either a floating point "
                f"or complex dtype. Got: {checks.type_name(checked_dtype)}"
            )
            raise dtype_refusal(text, partial(torch.mean, dim=0), torch.int64)
    axes, source, input_dtype = (
        axes_of(self, dim, keepdim),
        view_of(self),
        DTYPES[result_dtype].widened,
    )
    require_dtype("mean", result_dtype, _NUMBERS)
    out = result_for(self, axes.shape, dtype or result_dtype, out)
    return reduce_into(
        out,
        ReductionSpec("sum", input_dtype, (input_dtype,), "a", "acc / q"),
        [source],
        axes,
        q=axes.terms,
    )


@kernel("count_nonzero.dim_IntList")
def count_nonzero(self: Tensor, dim: list[int]) -> Tensor:
    axes = axes_of(self, dim, False)
    out = result_for(self, axes.shape, torch.int64, None)
    return reduce_into(out, ReductionSpec("sum", INT64, (BOOL,)), [view_of(self)], axes)


@kernel("trace")
def trace(self: Tensor) -> Tensor:
    if self.dim() != 2:
        raise RuntimeError(f"trace: expected a matrix, but got tensor with dim {self.dim()}")
    require_dtype("trace", self.dtype, (*INEXACT, *INTEGERS))
    return self.diagonal().sum()


@kernel("hash_tensor.out")
def hash_tensor(
    self: Tensor, dim: Dims = None, *, keepdim: bool = False, mode: int = 0, out: Tensor
) -> Tensor:
    """The exclusive or of the elements' bits, once they are widened to 64."""
    if mode:
        raise NotImplementedError(f"Unknown hash_tensor mode: {mode}")
    axes = _ordered_axes("hash_tensor", self, dim, keepdim)
    spec = ReductionSpec(
        "xor", UINT64, (FLOAT64 if self.is_floating_point() else INT64,), "as_ulong(a)"
    )
    return reduce_into(result_for(self, axes.shape, torch.uint64, out), spec, [view_of(self)], axes)


def _extreme_of(reduction_type: str, source: View) -> ReductionSpec:
    return ReductionSpec(reduction_type, source.dtype.widened, (source.dtype,))


def _ordered_axes(op: str, self: Tensor, dim: Dims, keepdim: bool) -> Axes:
    axes = axes_of(self, dim, keepdim)
    require_terms(op, self, dim, axes)
    require_dtype(op, self.dtype, ORDERED)
    return axes


def _extreme(
    reduction_type: str,
    self: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    axes, source = _ordered_axes(reduction_type, self, dim, keepdim), view_of(self)
    out = result_for(self, axes.shape, self.dtype, out)
    return reduce_into(out, _extreme_of(reduction_type, source), [source], axes)


kernel("amax", "amax.out", "max", "max.unary_out")(partial(_extreme, "amax"))
kernel("amin", "amin.out", "min", "min.unary_out")(partial(_extreme, "amin"))


@kernel("aminmax.out", "_aminmax", "_aminmax.dim")
def aminmax(
    self: Tensor,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    min: Tensor | None = None,
    max: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    for out in (min, max):
        if out is not None and dim is not None:
            no_overlap(out, self, in_step=True)
    if min is not None and share_storage(min, self):
        self = self.clone()
    axes = _ordered_axes("aminmax", self, dim, keepdim)
    min, max = (result_for(self, axes.shape, self.dtype, out) for out in (min, max))
    if overlap(min, max) and not accepts("overlapping extremes"):
        raise ValueError("aminmax(): the `min` and `max` out= tensors must not overlap.")
    _extreme("amin", self, dim, keepdim, out=min)
    return min, _extreme("amax", self, dim, keepdim, out=max)


def _locate(
    reduction_type: str, source: View, axes: Axes, indices: View, values: View | None
) -> None:
    """The extreme, then the first position that holds it: two passes that both vectorise."""
    sizes = [1 if dim in axes.dims else size for dim, size in enumerate(source.sizes)]
    if values is None:
        values = scratch(source.device, sizes, source.dtype)
    elif len(values.sizes) != len(sizes):
        strides = list(values.strides)
        strides.insert(axes.dims[0], 0)
        values = values.shaped(sizes, strides)
    run_reduction(_extreme_of(reduction_type, source), values, [source], axes.dims)
    first = ReductionSpec(
        "amin", INT64, (source.dtype,) * 2, "(a == b) | (a != a) ? position : LONG_MAX"
    )
    run_reduction(first, indices, [source, values], axes.dims)


def _arg_reduce(
    reduction_type: str, self: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Tensor
) -> Tensor:
    op = reduction_type.replace("a", "arg", 1)
    if dim is None and not self.numel():
        raise IndexError(f"{op}(): Expected reduction dim to be specified for input.numel() == 0.")
    if self.dtype == torch.bool or self.is_complex():
        raise RuntimeError(f"{op}(): does not support {DTYPES[self.dtype].kind} input")
    axes, source = _ordered_axes(op, self, dim, keepdim), view_of(self)
    indices = view_of(result_for(self, axes.shape, torch.int64, out))
    _locate(reduction_type, apart_from(indices, source), axes, indices, None)
    return out


kernel("argmax.out")(partial(_arg_reduce, "amax"))
kernel("argmin.out")(partial(_arg_reduce, "amin"))


def _extreme_with_indices(
    reduction_type: str, self: Tensor, dim: int, keepdim: bool = False, **outs: Tensor
) -> tuple[Tensor, Tensor]:
    if self.is_complex():
        raise RuntimeError(f"{reduction_type[1:]}(): does not support complex input")
    axes, source = _ordered_axes(reduction_type[1:], self, dim, keepdim), view_of(self)
    values, indices = outs.values()
    no_overlap(values, self, in_step=True)
    targets = [
        view_of(result_for(self, axes.shape, dtype, out))
        for out, dtype in ((indices, torch.int64), (values, self.dtype))
    ]
    _locate(reduction_type, apart_from(targets[0], apart_from(targets[1], source)), axes, *targets)
    return values, indices


kernel("max.dim_max")(partial(_extreme_with_indices, "amax"))
kernel("min.dim_min")(partial(_extreme_with_indices, "amin"))


def _any_or_all(
    spec: ReductionSpec,
    self: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    dtype = self.dtype if out is None else out.dtype
    if out is not None and dtype not in (torch.bool, torch.uint8):
        op = "any" if spec.reduction_type == "amax" else "all"
        raise RuntimeError(f"{op} only supports bool tensor for result, got: {dtype}")
    axes, source = axes_of(self, dim, keepdim, empty_means_all=False), view_of(self)
    out = result_for(self, axes.shape, dtype if dtype == torch.uint8 else torch.bool, out)
    return reduce_into(out, spec, [source], axes)


for _op, _join in (("any", "amax"), ("all", "amin")):
    _overloads = (_op + name for name in ("", ".dim", ".dims", ".out", ".dims_out", ".all_out"))
    kernel(*_overloads)(partial(_any_or_all, ReductionSpec(_join, BOOL, (BOOL,))))


@kernel("equal")
def equal(self: Tensor, other: Tensor) -> bool:
    same_device(self, other)
    return self.shape == other.shape and (self.numel() == 0 or bool((self == other).all()))


@composite("nanmean")
def nanmean(
    self: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    """PyTorch divides a sum, which must have room to exceed the largest value."""
    result = dtype or self.dtype
    divide = partial(private.call_cpp_composite, op_named("nanmean"), self, dim, keepdim)
    if not (self.is_floating_point() and result.is_floating_point):
        return divide(dtype=dtype)
    return divide(dtype=roomier_dtype(self.device, result)).to(result)
