"""Where an op's tensors may lie: on one device, and apart from what the op writes."""

import torch
from torch import Tensor

from custom_backend.view import is_dense
from torch_custom._compat.private import share_storage
from torch_custom._dispatch.notices import warn


def same_device(*tensors: Tensor | None) -> torch.device:
    device, *others = (tensor.device for tensor in tensors if tensor is not None)
    for other in others:
        if other != device:
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{device} and {other}!"
            )
    return device


def is_expanded(tensor: Tensor) -> bool:
    strides = tensor.stride()
    return (
        0 in strides
        and not tensor.is_contiguous()
        and any(size > 1 and not stride for size, stride in zip(tensor.shape, strides, strict=True))
    )


def warn_if_expanded(op: str, tensor: Tensor) -> None:
    if is_expanded(tensor):
        warn(
            f"Use of {op} on expanded tensors is deprecated. "
            "Please clone() the tensor before performing this operation."
        )


def writable(target: Tensor, *sources: Tensor | None, in_step: bool = False) -> None:
    """Refuse an expanded target, and sources that overlap it."""
    if is_expanded(target):
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a "
            "single memory location. Please clone() the tensor before performing the operation."
        )
    no_overlap(target, *sources, in_step=in_step)


def no_overlap(target: Tensor, *sources: Tensor | None, in_step: bool = False) -> None:
    """Refuse the overlap that the CPU refuses. `in_step` allows a source laid out as the target.

    The CPU lets layouts with gaps through unexamined; kernels copy those with `apart_from`.
    """
    for source in sources:
        if source is None or not share_storage(target, source):
            continue
        alike = _dense_bytes(target) == _dense_bytes(source) and target.stride() == source.stride()
        if overlap(target, source) and not (in_step and alike):
            raise RuntimeError(
                "unsupported operation: some elements of the input tensor and the written-to "
                "tensor refer to a single memory location. Please clone() the tensor before "
                "performing the operation."
            )


def overlap(first: Tensor, second: Tensor) -> bool:
    """As far as the CPU can tell."""
    if first is second or not share_storage(first, second):
        return first is second
    (start, end), (other_start, other_end) = _dense_bytes(first), _dense_bytes(second)
    return max(start, other_start) < min(end, other_end)


def is_same_view(first: Tensor, second: Tensor) -> bool:
    def appearance(tensor: Tensor) -> tuple[object, ...]:
        return (
            tensor.storage_offset(),
            tensor.shape,
            tensor.stride(),
            tensor.dtype,
            tensor.is_conj(),
            tensor.is_neg(),
        )

    return share_storage(first, second) and appearance(first) == appearance(second)


def _dense_bytes(tensor: Tensor) -> tuple[int, int]:
    """The start and the end. Both are 0 for a layout with gaps, or without elements."""
    if not (tensor.numel() and is_dense(tuple(tensor.shape), tensor.stride())):
        return 0, 0
    start = int(tensor.storage_offset()) * tensor.element_size()
    return start, start + tensor.numel() * tensor.element_size()


def unexpanded(tensor: Tensor) -> Tensor:
    """Each element once, so that a copy of it is no larger than the user's memory."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
