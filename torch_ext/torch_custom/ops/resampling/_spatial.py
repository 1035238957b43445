"""What ops on batches of signals, images and volumes share: their checks and memory formats."""

from collections.abc import Sequence

import torch
from torch import Tensor

from custom_backend.view import Ints
from torch_custom._dispatch.outputs import check_out, output
from torch_custom._dispatch.placement import same_device
from torch_custom.ops.core.memory_formats import is_channels_last, strides_for

_MAX_ARGUMENT = 2**31 - 1


def check_planes(op: str, tensor: Tensor, axes: int) -> None:
    """Channels of `axes` dimensions, with or without a batch. Only the batch may be empty."""
    if tensor.dim() not in (axes + 1, axes + 2) or 0 in tensor.shape[-axes - 1 :]:
        raise RuntimeError(
            f"{op}: Expected {axes + 1}D or {axes + 2}D (batch mode) tensor with possibly 0 batch "
            f"size and other non-zero dimensions for input, but got: {list(tensor.shape)}"
        )


def check_gradient(op: str, gradient: Tensor, shape: Sequence[int], like: Tensor) -> None:
    same_device(gradient, like)
    if gradient.dtype != like.dtype:
        raise RuntimeError(
            f"{op}: expected dtype {like.dtype} for `grad_output` but got dtype {gradient.dtype}"
        )
    if gradient.shape != tuple(shape):
        raise RuntimeError(
            f"{op}: Expected grad_output to have the shape {list(shape)}, but got {list(gradient.shape)}"
        )


def per_axis(op: str, name: str, values: Sequence[int], axes: int, least: int) -> Ints:
    """One value for each axis, from as many or from one."""
    if len(values) not in (1, axes):
        raise RuntimeError(f"{op}: {name} must either be a single int, or a tuple of {axes} ints")
    if min(values) < least:
        bound = "greater than zero" if least else "non-negative"
        raise RuntimeError(f"{op}: {name} must be {bound}, but got {list(values)}")
    if max(values) > _MAX_ARGUMENT:
        raise RuntimeError(f"{op}: {name} must be at most {_MAX_ARGUMENT}, but got {list(values)}")
    return tuple(values) * (axes // len(values))


def keeps_channels_last(tensor: Tensor, axes: int) -> bool:
    return tensor.dim() == axes + 2 and is_channels_last(tensor)


def result_like(
    like: Tensor,
    shape: Sequence[int],
    out: Tensor | None = None,
    dtype: torch.dtype | None = None,
    channels_last: bool | None = None,
) -> Tensor:
    """A fresh tensor in the memory format of `like`, or the checked `out`."""
    shape, dtype = tuple(shape), dtype or like.dtype
    check_out(out, dtype, like)
    if channels_last is None:
        channels_last = is_channels_last(like)
    return output(out, shape, dtype, like.device, strides_for(shape, channels_last))
