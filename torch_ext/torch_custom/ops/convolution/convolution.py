"""Convolution in one to three dimensions, plain and transposed, and its gradients."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from custom_backend.kernels.convolution.convolution import (
    convolve,
    convolve_transposed,
    weight_gradient,
)
from custom_backend.kernels.convolution.correlation import ConvAxis
from custom_backend.kernels.resampling.max_pool import Window
from custom_backend.view import Ints
from torch_custom._device.memory import view_of
from torch_custom._dispatch.placement import same_device
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core.dtypes import REALS, require_dtype
from torch_custom.ops.core.memory_formats import convolution_keeps_format, is_channels_last
from torch_custom.ops.resampling._spatial import check_gradient, per_axis, result_like

Sizes = Sequence[int]


def _output_channels(input: Tensor, weight: Tensor, transposed: bool, groups: int) -> int:
    sizes = list(weight.shape)
    if weight.dim() not in (3, 4, 5):
        raise RuntimeError(f"weight should have three to five dimensions, but has size {sizes}")
    if groups <= 0:
        raise RuntimeError(f"expected groups to be greater than 0, but got groups={groups}")
    if input.dim() != weight.dim():
        raise RuntimeError(
            f"Expected {weight.dim()}-dimensional input for {weight.dim()}-dimensional weight {sizes}, "
            f"but got {input.dim()}-dimensional input of size {list(input.shape)} instead"
        )
    if sizes[0] < groups or sizes[0] % groups:
        raise RuntimeError(
            f"Given groups={groups}, expected weight to be at least {groups} and divisible by "
            f"{groups} at dimension 0, but got weight of size {sizes} instead"
        )
    out_channels, in_channels = sizes[0], sizes[1] * groups
    if transposed:
        in_channels, out_channels = out_channels, in_channels
    if input.shape[1] != in_channels:
        raise RuntimeError(
            f"Given {'transposed=1' if transposed else f'groups={groups}'}, weight of size {sizes}, "
            f"expected input{list(input.shape)} to have {in_channels} channels, but got "
            f"{input.shape[1]} channels instead"
        )
    return out_channels


def geometry_of(
    input: Tensor, weight: Tensor, stride: Sizes, padding: Sizes, dilation: Sizes, transposed: bool,
    output_padding: Sizes, groups: int,
) -> tuple[list[ConvAxis], Ints]:  # fmt: skip
    """The checked sweeps, and the shape of the output."""
    same_device(input, weight)
    channels, axes = _output_channels(input, weight, transposed, groups), weight.dim() - 2
    windows = list(
        map(
            Window,
            per_axis("convolution", "kernel size", weight.shape[2:], axes, 1),
            per_axis("convolution", "stride", stride, axes, 1),
            per_axis("convolution", "padding", padding, axes, 0),
            per_axis("convolution", "dilation", dilation, axes, 1),
        )
    )
    extras = per_axis("convolution", "output_padding", output_padding or (0,), axes, 0)
    along = list(zip(windows, input.shape[2:], extras, strict=True))
    if transposed:
        if any(extra >= max(window.step, window.dilation) for window, _, extra in along):
            raise RuntimeError(
                "output padding must be smaller than either stride or dilation, but got "
                f"output_padding={list(extras)}, stride={list(stride)} and dilation={list(dilation)}"
            )
        sizes = [(size - 1) * w.step - 2 * w.padding + w.reach + extra for w, size, extra in along]
        if min(sizes) < 1:
            raise RuntimeError(
                f"Given input size per channel: {_by(input.shape[2:])}. Calculated output size per "
                f"channel: {_by(sizes)}. Output size is too small"
            )
    else:
        sizes = [window.places(size) for window, size, _ in along]
        if min(sizes) < 1:
            raise RuntimeError(
                "Calculated padded input size per channel: "
                f"{_by([size + 2 * window.padding for window, size, _ in along])}. Kernel size: "
                f"{_by([w.reach for w in windows])}. Kernel size can't be greater than actual input size"
            )
    if 0 in input.shape[2:] and 0 not in input.shape[:2]:
        raise RuntimeError(
            "Only zero batch or zero channel inputs are supported, but got input shape: "
            f"{list(input.shape)}"
        )
    _check_type("weight", weight, input)
    require_dtype("convolution", input.dtype, REALS)
    conv_axes = [ConvAxis(window.step, window.dilation, -window.padding) for window in windows]
    return conv_axes, (input.shape[0], channels if input.shape[1] else 0, *sizes)


def _by(sizes: Sizes) -> str:
    return f"({' x '.join(map(str, sizes))})"


def _check_type(name: str, tensor: Tensor, input: Tensor) -> None:
    if tensor.dtype != input.dtype:
        raise RuntimeError(
            f"Input type ({input.dtype}) and {name} type ({tensor.dtype}) should be the same"
        )


def _has_channels_last(input: Tensor, weight: Tensor) -> bool:
    is_asked_for = is_channels_last(input) or is_channels_last(weight)
    return is_asked_for and convolution_keeps_format(input.dim(), input.dtype)


@kernel("convolution", "_convolution")
def convolution(
    input: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes,
    dilation: Sizes, transposed: bool, output_padding: Sizes, groups: int, *_cudnn_flags: Any,
) -> Tensor:  # fmt: skip
    conv_axes, shape = geometry_of(
        input, weight, stride, padding, dilation, transposed, output_padding, groups
    )
    if bias is not None:
        same_device(input, bias)
        _check_type("bias", bias, input)
        channels = _output_channels(input, weight, transposed, groups)
        if bias.shape != (channels,):
            raise RuntimeError(
                f"Given weight of size {list(weight.shape)}, expected bias to be 1-dimensional with "
                f"{channels} elements, but got bias of size {list(bias.shape)} instead"
            )
    channels_last = _has_channels_last(input, weight)
    out = result_like(input, shape, channels_last=channels_last)
    if out.numel():
        run = convolve_transposed if transposed else convolve
        offsets = None if bias is None else view_of(bias)
        run(
            view_of(out), view_of(input), view_of(weight), offsets, conv_axes, groups, channels_last
        )
    return out


@kernel("convolution_backward")
def convolution_backward(
    grad_output: Tensor, input: Tensor, weight: Tensor, bias_sizes: Sizes | None, stride: Sizes,
    padding: Sizes, dilation: Sizes, transposed: bool, output_padding: Sizes, groups: int,
    output_mask: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    conv_axes, shape = geometry_of(
        input, weight, stride, padding, dilation, transposed, output_padding, groups
    )
    check_gradient("convolution_backward", grad_output, shape, input)
    channels_last = _has_channels_last(input, weight)
    grad_input, grad_weight = (
        result_like(like, like.shape, channels_last=channels_last) if wanted else None
        for like, wanted in zip((input, weight), output_mask, strict=False)
    )
    if not grad_output.numel():
        channels = _output_channels(input, weight, transposed, groups)
        grad_bias = input.new_empty(channels) if output_mask[2] else None
        for result in (grad_input, grad_weight, grad_bias):
            if result is not None:
                result.zero_()
        return grad_input, grad_weight, grad_bias
    gradient, how = view_of(grad_output), (conv_axes, groups, channels_last)
    if grad_input is not None:
        run = convolve if transposed else convolve_transposed
        run(view_of(grad_input), gradient, view_of(weight), None, *how)
    if grad_weight is not None:
        source, dense = (gradient, view_of(input)) if transposed else (view_of(input), gradient)
        weight_gradient(view_of(grad_weight), source, dense, *how)
    grad_bias = None
    if output_mask[2]:
        grad_bias = grad_output.sum([0, *range(2, input.dim())], dtype=input.dtype)
    return grad_input, grad_weight, grad_bias
