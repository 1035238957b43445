"""The stages of batch norm that `SyncBatchNorm` runs between its collectives. The CPU has none."""

import math

import torch
from torch import Tensor

from custom_backend.kernels.normalization.batch_norm import Vectors, batch_norm
from torch_custom._device.memory import view_of
from torch_custom._dispatch.outputs import check_out, output
from torch_custom._dispatch.placement import same_device
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core.dtypes import FLOATS, require_dtype, roomier_dtype
from torch_custom.ops.resampling._spatial import check_gradient

OptionalTensor = Tensor | None


def _wide(input: Tensor) -> torch.dtype:
    require_dtype("batch_norm", input.dtype, FLOATS)
    return torch.promote_types(input.dtype, torch.float32)


def _along_channels(input: Tensor, vector: Tensor) -> Tensor:
    same_device(input, vector)
    if vector.shape != (input.size(1),):
        raise RuntimeError(
            f"Expected one value for each of {input.size(1)} channels, but got {list(vector.shape)}"
        )
    return vector.to(_wide(input)).view(-1, *[1] * (input.dim() - 2))


def _other_dims(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


@kernel("batch_norm_stats")
def statistics(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    mean, invstd = (
        input.new_full((input.size(1),), math.nan, dtype=_wide(input)) for _ in range(2)
    )
    if input.numel():
        vectors = Vectors(saved_mean=view_of(mean), saved_invstd=view_of(invstd))
        batch_norm(None, view_of(input), vectors, True, 0, eps)
    return mean, invstd


@kernel("batch_norm_gather_stats_with_counts")
def gather_with_counts(
    input: Tensor, mean: Tensor, invstd: Tensor, running_mean: OptionalTensor, running_var: OptionalTensor,
    momentum: float, eps: float, counts: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`mean` and `invstd` have a row for each process."""
    same_device(input, mean, invstd, running_mean, running_var, counts)
    if mean.dim() != 2 or invstd.shape != mean.shape or counts.numel() != len(mean):
        raise RuntimeError(
            "Expected mean and invstd to have one row for each count, but got the shapes "
            f"{list(mean.shape)}, {list(invstd.shape)} and {list(counts.shape)}"
        )
    for running in (running_mean, running_var):
        if running is not None:
            _along_channels(mean, running)
    dtype = mean.dtype
    mean, invstd = (statistic.to(roomier_dtype(mean.device, dtype)) for statistic in (mean, invstd))
    weights = counts.to(mean.dtype).reshape(-1, 1)
    total_count = weights.sum()
    joint_mean = (mean * weights).sum(0) / total_count
    variances = invstd.pow(-2) - eps + (mean - joint_mean).square()
    squares = torch.where(weights > 0, variances * weights, 0).sum(0).clamp(min=0)
    for running, value in ((running_mean, joint_mean), (running_var, squares / (total_count - 1))):
        if running is not None:
            running.copy_((1 - momentum) * running.to(value.dtype) + momentum * value)
    return joint_mean.to(dtype), (squares / total_count + eps).rsqrt().to(dtype)


@kernel("batch_norm_gather_stats")
def gather(
    input: Tensor, mean: Tensor, invstd: Tensor, running_mean: OptionalTensor, running_var: OptionalTensor,
    momentum: float, eps: float, count: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    counts = mean.new_full(mean.shape[:1], count)
    return gather_with_counts(input, mean, invstd, running_mean, running_var, momentum, eps, counts)


def _scale(input: Tensor, invstd: Tensor, weight: OptionalTensor) -> Tensor:
    scale = _along_channels(input, invstd)
    return scale if weight is None else scale * _along_channels(input, weight)


@kernel("batch_norm_elemt", "batch_norm_elemt.out")
def normalise(
    input: Tensor, weight: OptionalTensor, bias: OptionalTensor, mean: Tensor, invstd: Tensor, eps: float, *,
    out: OptionalTensor = None,
) -> Tensor:  # fmt: skip
    check_out(out, input.dtype, input)
    result = (input - _along_channels(input, mean)).mul_(_scale(input, invstd, weight))
    if bias is not None:
        result += _along_channels(input, bias)
    if out is None:
        return result.to(input.dtype)
    return output(out, tuple(input.shape), input.dtype, input.device).copy_(result)


@kernel("batch_norm_backward_reduce")
def backward_sums(
    grad_out: Tensor, input: Tensor, mean: Tensor, invstd: Tensor, weight: OptionalTensor, input_g: bool,
    weight_g: bool, bias_g: bool,
) -> tuple[OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor]:  # fmt: skip
    check_gradient("batch_norm_backward_reduce", grad_out, input.shape, input)
    sum_dy = grad_out.sum(_other_dims(input), dtype=_wide(input))
    sum_dy_xmu = (input - _along_channels(input, mean)).mul_(grad_out).sum(_other_dims(input))
    dtype = sum_dy.dtype if weight is None else weight.dtype
    return (
        sum_dy if input_g else None,
        sum_dy_xmu if input_g else None,
        (sum_dy_xmu * _along_channels(input, invstd).view(-1)).to(dtype) if weight_g else None,
        sum_dy.to(dtype, copy=True) if bias_g else None,
    )


@kernel("batch_norm_backward_elemt")
def backward(
    grad_out: Tensor, input: Tensor, mean: Tensor, invstd: Tensor, weight: OptionalTensor, sum_dy: Tensor,
    sum_dy_xmu: Tensor, count: Tensor,
) -> Tensor:  # fmt: skip
    check_gradient("batch_norm_backward_elemt", grad_out, input.shape, input)
    channel_mean, channel_invstd, channel_dy, channel_dy_xmu = (
        _along_channels(input, vector) for vector in (mean, invstd, sum_dy, sum_dy_xmu)
    )
    positions = count.sum()
    result = (
        (channel_mean - input)
        .mul_(channel_dy_xmu * channel_invstd.square() / positions)
        .sub_(channel_dy / positions)
    )
    return result.add_(grad_out).mul_(_scale(input, invstd, weight)).to(input.dtype)
