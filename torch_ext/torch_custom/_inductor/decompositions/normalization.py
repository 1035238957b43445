"""Layer, RMS, group and batch norm. PyTorch's decompositions overflow in the variance, and in powers of its inverse."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from torch_custom._inductor.decompositions.indexing import along
from torch_custom._inductor.decompositions.reductions import has_floats, widened
from torch_custom._inductor.decompositions.registry import register_decomposition
from torch_custom.ops.fusion.moments import moments

aten = torch.ops.aten


def _normalized(x: Tensor, mean: Tensor | None, rstd: Tensor) -> Tensor:
    """In halves, because a distance can exceed the largest value."""
    return widened(x) * rstd if mean is None else (widened(x) * 0.5 - mean * 0.5) * (2 * rstd)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _summed(x: Tensor, dims: list[int]) -> Tensor:
    return x.sum(dims, keepdim=True) if dims else x


def _gradients(
    grad: Tensor,
    x: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    weight: Tensor | None,
    dims: Sequence[int],
    shared: Sequence[int],
) -> tuple[Tensor, Tensor, Tensor]:
    """For the input, weight and bias. Statistics were taken along `dims`, and `shared` have one weight."""
    grad, xhat = widened(grad), _normalized(x, mean, rstd)
    both, rest = [dim for dim in dims if dim in shared], [dim for dim in dims if dim not in shared]
    sum_grad_xhat, sum_grad = _summed(grad * xhat, both), _summed(grad, both)
    count = prod(x.shape[dim] for dim in dims)
    mean_grad_xhat, mean_grad = (
        _summed(_affine(part, weight, None), rest) / count for part in (sum_grad_xhat, sum_grad)
    )
    grad_input = _affine(grad, weight, None) - xhat * mean_grad_xhat
    grad_input = (grad_input if mean is None else grad_input - mean_grad) * rstd
    others = [dim for dim in shared if dim not in both]
    return grad_input, _summed(sum_grad_xhat, others), _summed(sum_grad, others)


def _wanted(
    gradients: Sequence[Tensor], x: Tensor, like: Tensor | None, shape: Any, mask: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    dtype = (x if like is None else like).dtype
    results = [gradients[0].reshape(x.shape).to(x.dtype)]
    results += [part.reshape(shape).to(dtype) for part in gradients[1:]]
    return tuple(
        part if is_wanted else None for part, is_wanted in zip(results, mask, strict=False)
    )


def _trailing(x: Tensor, shape: Sequence[int]) -> tuple[list[int], list[int]]:
    """The dimensions of a row, and the others."""
    split = x.dim() - len(shape)
    return list(range(split, x.dim())), list(range(split))


@register_decomposition(aten.native_layer_norm.default)
def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Any:
    if not has_floats(x):
        return NotImplemented
    x = x.contiguous()
    mean, _, _, rstd = moments(widened(x), _trailing(x, shape)[0], True, 0, eps)
    return _affine(_normalized(x, mean, rstd), weight, bias).to(x.dtype), mean, rstd


@register_decomposition(aten.native_layer_norm_backward.default)
def _layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Sequence[bool],
) -> Any:
    if not has_floats(x):
        return NotImplemented
    sizes = [*x.shape[: x.dim() - len(shape)], *[1] * len(shape)]
    statistics = widened(mean).reshape(sizes), widened(rstd).reshape(sizes)
    found = _gradients(grad.contiguous(), x.contiguous(), *statistics, weight, *_trailing(x, shape))
    return _wanted(found, x, bias if weight is None else weight, shape, mask)


@register_decomposition(aten._fused_rms_norm.default)
def _rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None) -> Any:
    if not has_floats(x):
        return NotImplemented
    wide = widened(x).contiguous()
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    rstd = moments(wide, _trailing(x, shape)[0], False, 0, eps)[3]
    return _affine(wide * rstd, weight, None).to(x.dtype), rstd


def _in_groups(x: Tensor | None, samples: int, groups: int, channels: int) -> Any:
    """As samples, groups, each group's channels, and their areas."""
    return None if x is None else x.reshape(samples, groups, channels // groups, -1)


@register_decomposition(aten.native_group_norm.default)
def _group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    samples: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> Any:
    if not has_floats(x):
        return NotImplemented
    rows = _in_groups(x, samples, groups, channels)
    mean, _, _, rstd = moments(widened(rows), [2, 3], True, 0, eps)
    weight, bias = (_in_groups(part, 1, groups, channels) for part in (weight, bias))
    result = _affine(_normalized(rows, mean, rstd), weight, bias).reshape(x.shape)
    return tuple(part.to(x.dtype) for part in (result, mean.squeeze([2, 3]), rstd.squeeze([2, 3])))


@register_decomposition(aten.native_group_norm_backward.default)
def _group_norm_backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    samples: int,
    channels: int,
    area: int,
    groups: int,
    mask: Sequence[bool],
) -> Any:
    if not has_floats(x):
        return NotImplemented
    grad, rows = (_in_groups(part, samples, groups, channels) for part in (grad, x))
    mean, rstd = (widened(part).reshape(samples, groups, 1, 1) for part in (mean, rstd))
    scales = _in_groups(weight, 1, groups, channels)
    found = _gradients(grad, rows, mean, rstd, scales, [2, 3], [0, 3])
    return _wanted(found, x, weight, [channels], mask)


def _by_channel(x: Tensor, *vectors: Tensor | None) -> list[Any]:
    return [None if vector is None else along(widened(vector), 1, x.dim()) for vector in vectors]


def _batch_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    """The result, the mean, the inverse deviation and the variance."""
    mean, variance, deviation, rstd = moments(widened(x), _batch_dims(x), True, 0, eps)
    rstd = rstd if eps else torch.where(deviation == 0, 0, rstd)
    result = _affine(_normalized(x, mean, rstd), *_by_channel(x, weight, bias))
    return result.to(x.dtype), mean.flatten(), rstd.flatten(), variance.flatten()


@register_decomposition(aten._native_batch_norm_legit.no_stats)
def _batch_norm_alone(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, training: bool, _: float, eps: float
) -> Any:
    return _batch_norm(x, weight, bias, eps)[:3] if training and has_floats(x) else NotImplemented


@register_decomposition(aten._native_batch_norm_legit_functional.default)
def _batch_norm_with_update(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    old_mean: Tensor,
    old_variance: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    if not training:
        arguments = x, weight, bias, old_mean, old_variance, momentum, eps
        return *aten._native_batch_norm_legit_no_training(*arguments), old_mean, old_variance
    if not has_floats(x):
        return NotImplemented
    result, mean, rstd, variance = _batch_norm(x, weight, bias, eps)
    count = x.numel() // x.shape[1]
    pairs = (mean, old_mean), (variance * count / (count - 1), old_variance)
    running = [(momentum * new + (1 - momentum) * widened(old)).to(old.dtype) for new, old in pairs]
    return result, mean, rstd, *running


@register_decomposition(aten.native_batch_norm_backward.default)
def _batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    saved_mean: Tensor | None,
    saved_rstd: Tensor | None,
    training: bool,
    eps: float,
    mask: Sequence[bool],
) -> Any:
    if not has_floats(x):
        return NotImplemented
    if training:
        scales, mean, rstd = _by_channel(x, weight, saved_mean, saved_rstd)
    else:
        scales, mean, variance = _by_channel(x, weight, running_mean, running_variance)
        rstd = (variance + eps).rsqrt()
    grad_input, *rest = _gradients(grad, x, mean, rstd, scales, _batch_dims(x), _batch_dims(x))
    if not training:  # the statistics did not depend on the input
        grad_input = widened(grad) * _affine(rstd, scales, None)
    return _wanted([grad_input, *rest], x, weight, [x.shape[1]], mask)
