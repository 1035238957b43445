"""Layer, RMS and group norm."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from custom_backend.kernels.normalization.rows import Rows, normalize, normalize_backward, packed
from custom_backend.kernels.reductions.reduce import ReductionSpec, run_reduction
from custom_backend.runtime.sizes import cache_by_sizes
from custom_backend.view import Ints, View, contiguous_strides
from torch_custom._compat.installed_cpu import accepts
from torch_custom._device.memory import view_of
from torch_custom._dispatch.placement import same_device
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core.dtypes import FLOATS, HALVES, require_dtype

_Gradients = tuple[Tensor | None, ...]


def _view(tensor: Tensor | None) -> View | None:
    return None if tensor is None else view_of(tensor)


def _parameter_dtype(
    op: str, input: Tensor, shape: Ints, *parameters: Tensor | None
) -> torch.dtype:
    """Checks weights and biases. They may be float32 beside a narrower input."""
    own, device, found = input.dtype, input.device, None
    require_dtype(op, own, FLOATS)
    for parameter in parameters:
        if parameter is None:
            continue
        if parameter.device != device:
            same_device(input, parameter)
        if parameter.shape != shape:
            raise RuntimeError(
                f"{op}: Expected weight and bias to be of shape {list(shape)}, but got "
                f"{list(parameter.shape)}"
            )
        dtype = parameter.dtype
        fits = dtype == own or (dtype == torch.float32 and own in HALVES)
        if not fits or found not in (None, dtype):
            raise RuntimeError(f"{op}: mixed dtype: a {own} input with a {dtype} parameter")
        found = dtype
    return found or own


@cache_by_sizes(1024)
def _trailing_rows(shape: Ints, normalized: Ints) -> tuple[Rows, Ints]:
    """The rows, and the shape of their moments."""
    if not normalized:
        raise RuntimeError(
            "Expected normalized_shape to be at least 1-dimensional, i.e., containing at least one "
            "element, but got normalized_shape = []"
        )
    leading = tuple(shape[: -len(normalized)])
    if shape != leading + normalized:
        raise RuntimeError(
            f"Given normalized_shape={list(normalized)}, expected input with shape "
            f"[*, {', '.join(map(str, normalized))}], but got input of size{list(shape)}"
        )
    return Rows(math.prod(leading), math.prod(normalized)), leading + (1,) * len(normalized)


def _forward(
    rows: Rows,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    mean: Tensor | None,
    rstd: Tensor,
) -> Tensor:
    source = view_of(input)
    out = input.new_empty(source.sizes)
    if rows.number and rows.length:
        moments = _view(mean), view_of(rstd)
        normalize(rows, view_of(out), *moments, source, _view(weight), _view(bias), eps)
    else:
        rstd.fill_(math.nan)
        if mean is not None:
            mean.zero_()
    return out


def _backward(
    rows: Rows,
    grad: Tensor,
    input: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    weight: Tensor | None,
    parameter: tuple[Ints, torch.dtype],
    wanted: Sequence[bool],
) -> _Gradients:
    """For the input, the weight and, if `wanted` has a third entry, the bias."""
    same_device(grad, input, mean, rstd)
    if (grad.shape, grad.dtype) != (input.shape, input.dtype):
        raise RuntimeError("The gradient of a norm must have the shape and dtype of its input")
    for statistic in (mean, rstd):
        if statistic is not None and (statistic.numel(), statistic.dtype) != (
            rows.number,
            rstd.dtype,
        ):
            raise RuntimeError(f"Expected a mean and rstd of one dtype, for {rows.number} rows")
    if rstd.dtype not in (input.dtype, torch.promote_types(input.dtype, torch.float32)):
        raise RuntimeError(f"A {rstd.dtype} rstd does not belong to a {input.dtype} input")
    results = [input.new_empty(input.shape) if wanted[0] else None]
    results += [
        input.new_empty(parameter[0], dtype=parameter[1]) if is_wanted else None
        for is_wanted in wanted[1:]
    ]
    if not input.numel():
        return tuple(None if result is None else result.zero_() for result in results)

    dy, x, scale = (packed(view_of(tensor)) for tensor in (grad, input, rstd))
    centre = None if mean is None else packed(view_of(mean))
    if results[0] is not None:
        normalize_backward(rows, view_of(results[0]), dy, x, centre, scale, _view(weight))

    # Samples, groups, channels and each channel's area. Without groups, an element is a channel.
    groups, channels = rows.groups or 1, rows.channels or rows.length
    sizes = (rows.number // groups, groups, channels, rows.length // channels)
    sources = [view.shaped(sizes, contiguous_strides(sizes)) for view in (dy, x)]
    sources += [
        view.shaped((*sizes[:2], 1, 1), (groups, 1, 0, 0)) for view in (scale, centre) if view
    ]
    wide = x.dtype.widened
    terms = ("a * ((b / 2 - d / 2) * (2 * c))" if centre else "a * (b * c)", len(sources)), ("a", 1)
    for result, (term, count) in zip(results[1:], terms, strict=False):
        if result is not None:
            target = view_of(result).shaped((groups, channels), (channels, 1))
            run_reduction(
                ReductionSpec("sum", wide, (wide,) * count, term), target, sources[:count], (0, 3)
            )
    return tuple(results)


@kernel("native_layer_norm")
def layer_norm(
    input: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    normalized = tuple(normalized_shape)
    rows, moments = _trailing_rows(input.shape, normalized)
    dtype = _parameter_dtype("layer_norm", input, normalized, weight, bias)
    mean, rstd = input.new_empty(moments, dtype=dtype), input.new_empty(moments, dtype=dtype)
    return _forward(rows, input, weight, bias, eps, mean, rstd), mean, rstd


@kernel("native_layer_norm_backward")
def layer_norm_backward(
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: list[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    output_mask: list[bool],
) -> _Gradients:
    normalized = tuple(normalized_shape)
    rows, _ = _trailing_rows(input.shape, normalized)
    dtype = _parameter_dtype("layer_norm", input, normalized, weight, bias)
    return _backward(rows, grad_out, input, mean, rstd, weight, (normalized, dtype), output_mask)


@kernel("_fused_rms_norm")
def rms_norm(
    input: Tensor, normalized_shape: list[int], weight: Tensor | None, eps: float | None
) -> tuple[Tensor, Tensor]:
    normalized = tuple(normalized_shape)
    rows, moments = _trailing_rows(input.shape, normalized)
    if input.is_complex():
        return torch.ops.aten._fused_rms_norm.default.decompose(input, normalized, weight, eps)
    _parameter_dtype("rms_norm", input, normalized, weight)
    rstd = input.new_empty(moments, dtype=torch.promote_types(input.dtype, torch.float32))
    eps = torch.finfo(rstd.dtype).eps if eps is None else eps
    return _forward(rows, input, weight, None, eps, None, rstd), rstd


@kernel("_fused_rms_norm_backward")
def rms_norm_backward(
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: list[int],
    rstd: Tensor,
    weight: Tensor | None,
    output_mask: list[bool],
) -> _Gradients:
    normalized = tuple(normalized_shape)
    rows, _ = _trailing_rows(input.shape, normalized)
    dtype = _parameter_dtype("rms_norm", input, normalized, weight)
    return _backward(rows, grad_out, input, None, rstd, weight, (normalized, dtype), output_mask)


def _grouped_rows(input: Tensor, samples: int, channels: int, area: int, groups: int) -> Rows:
    if groups <= 0:
        raise RuntimeError(f"Expected num groups to be greater than 0, got {groups}")
    if channels % groups:
        raise RuntimeError(
            "Expected number of channels in input to be divisible by num_groups, but got input of "
            f"shape {list(input.shape)} and num_groups={groups}"
        )
    if min(samples, channels, area) < 0 or input.numel() != samples * channels * area:
        raise RuntimeError(
            f"group_norm: N={samples}, C={channels} and HxW={area} do not describe an input of "
            f"shape {list(input.shape)}"
        )
    return Rows(samples * groups, channels // groups * area, channels // groups, groups)


def _in_format_of(input: Tensor, result: Tensor) -> Tensor:
    """Group norm keeps the channels last where its input has them so."""
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(input.dim())
    if layout and not input.is_contiguous() and input.is_contiguous(memory_format=layout):
        return result.contiguous(memory_format=layout)
    return result


@kernel("native_group_norm", sizes=["N", "HxW"])
def group_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    samples: int,
    channels: int,
    area: int,
    group: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    is_dense = input.is_contiguous() or input.movedim(1, -1).is_contiguous()
    if not (is_dense or accepts("group norm with gaps")):
        raise RuntimeError("native_group_norm expects a contiguous or channels-last input")
    rows = _grouped_rows(input, samples, channels, area, group)
    dtype = _parameter_dtype("group_norm", input, (channels,), weight, bias)
    mean, rstd = (input.new_empty((samples, group), dtype=dtype) for _ in range(2))
    return _in_format_of(input, _forward(rows, input, weight, bias, eps, mean, rstd)), mean, rstd


@kernel("native_group_norm_backward", sizes=["N", "HxW"])
def group_norm_backward(
    grad_out: Tensor,
    input: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    samples: int,
    channels: int,
    area: int,
    group: int,
    output_mask: list[bool],
) -> _Gradients:
    rows = _grouped_rows(input, samples, channels, area, group)
    _parameter_dtype("group_norm", input, (channels,), weight)
    parameter = (channels,), rstd.dtype
    dx, *rest = _backward(rows, grad_out, input, mean, rstd, weight, parameter, output_mask)
    return None if dx is None else _in_format_of(input, dx), *rest
