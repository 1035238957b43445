"""Deformable convolution and its gradients, as matmuls over sampled columns."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from custom_backend.kernels.vision import deformable
from custom_backend.kernels.vision.deformable import Deformation
from torch_custom._device.memory import view_of
from torch_custom.ops.vision._operands import widened


def _require(condition: bool, cause: str) -> None:
    if not condition:
        raise RuntimeError(f"deform_conv2d: {cause}")


def _checked(
    input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *settings: Any
) -> tuple[Tensor, Tensor, Tensor, Deformation]:
    """The input, the weight and the bias in the kernels' dtype."""
    *pairs, groups, offset_groups, use_mask = settings
    stride, padding, dilation = (tuple(pairs[n : n + 2]) for n in (0, 2, 4))
    # Without a mask, torchvision passes a stand-in.
    input, weight, offset, *masks = widened(
        "deform_conv2d", input, weight, offset, *[mask] * use_mask
    )
    _require(
        input.dim() == weight.dim() == offset.dim() == 4, "input, weight and offset must be 4-D"
    )
    (images, channels, *size), (filters, group_width, *filter) = input.shape, weight.shape
    _require(
        min(*filter, *stride, *dilation, groups, offset_groups) > 0 and min(padding) >= 0,
        "the filter's sizes, strides, dilations and groups must be positive, and padding not negative",
    )
    _require(
        group_width * groups == channels and not filters % groups and not channels % offset_groups,
        "the input's channels must be the weight's times the groups, and the groups must divide them evenly",
    )
    out_size = [
        (size[n] + 2 * padding[n] - dilation[n] * (filter[n] - 1) - 1) // stride[n] + 1
        for n in (0, 1)
    ]
    _require(out_size[0] > 0 and out_size[1] > 0, "the input is smaller than the filter")
    taps = offset_groups * prod(filter)
    shapes = [("offset", offset, (images, 2 * taps, *out_size)), ("bias", bias, (filters,))]
    for name, tensor, shape in shapes + [("mask", mask, (images, taps, *out_size))] * use_mask:
        if tuple(tensor.shape) != shape:
            _require(False, f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")
    factors = view_of(masks[0].contiguous()) if masks else None
    how = Deformation(
        view_of(offset.contiguous()),
        factors,
        tuple(filter),
        stride,
        padding,
        dilation,
        groups,
        offset_groups,
    )
    return input, weight, bias.to(input.dtype), how


def _channels_last(input: Tensor) -> Tensor:
    permuted = input.permute(0, 2, 3, 1)
    return input.new_empty(permuted.shape).copy_(permuted)


def _filters(weight: Tensor, images: int, groups: int) -> Tensor:
    """A matrix for each group of each image."""
    rows = weight.permute(0, 2, 3, 1).reshape(1, groups, weight.shape[0] // groups, -1)
    return rows.expand(images, -1, -1, -1).reshape(images * groups, *rows.shape[2:])


def _columns(images: Tensor, how: Deformation) -> Tensor:
    count, *_, channels = images.shape
    depth = prod(how.filter) * channels // how.groups
    columns = images.new_empty(count * how.groups, how.positions, depth)
    deformable.im2col(view_of(columns), view_of(images), how)
    return columns


def deform_conv2d(*arguments: Any) -> Tensor:
    input, weight, bias, how = _checked(*arguments)
    shape = (input.shape[0], weight.shape[0], *how.offsets.sizes[2:])
    if input.numel() and weight.numel():
        columns = _columns(_channels_last(input), how)
        out = torch.bmm(_filters(weight, shape[0], how.groups), columns.transpose(1, 2)).view(shape)
    else:
        out = input.new_zeros(shape)
    return out.add_(bias.view(-1, 1, 1)).to(arguments[0].dtype)


def deform_conv2d_backward(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    input, weight, _, how = _checked(*arguments)
    operands, count = arguments[:5], input.shape[0]
    shape = (count, weight.shape[0], *how.offsets.sizes[2:])
    _require(tuple(grad.shape) == shape, "the gradient must have the result's shape")
    grad = widened("deform_conv2d", grad, operands[0])[0]
    gradients = [input.new_zeros(operand.shape) for operand in operands[:4]]
    if input.numel() and weight.numel():
        images, grad_rows = (
            _channels_last(input),
            grad.reshape(count * how.groups, -1, how.positions),
        )
        grad_filters = torch.bmm(grad_rows, _columns(images, how))
        grad_filters = grad_filters.view(count, shape[1], *how.filter, -1).sum(0)
        gradients[1].copy_(grad_filters.permute(0, 3, 1, 2))

        grad_columns = view_of(
            torch.bmm(grad_rows.transpose(1, 2), _filters(weight, count, how.groups))
        )
        grad_offsets, grad_mask = map(view_of, gradients[2:])
        deformable.offset_gradient(grad_offsets, grad_mask, grad_columns, view_of(images), how)
        deformable.col2im(view_of(images.zero_()), grad_columns, how)
        gradients[0].copy_(images.permute(0, 3, 1, 2))
    pairs = zip((*gradients, grad.sum((0, 2, 3))), operands, strict=True)
    return tuple(gradient.to(operand.dtype) for gradient, operand in pairs)
