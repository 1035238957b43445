"""Channels first or last."""

import torch
from torch import Tensor

from custom_backend.runtime.sizes import cache_by_sizes
from custom_backend.view import Ints, channels_last_strides, contiguous_strides
from torch_custom._compat.private import onednn_dtypes


def is_channels_last(tensor: Tensor) -> bool:
    """PyTorch's `suggest_memory_format`, which its Python interface lacks."""
    return has_channels_last_strides(tensor.shape, tensor.stride())


@cache_by_sizes(1024)
def has_channels_last_strides(shape: Ints, strides: Ints) -> bool:
    if len(shape) not in (4, 5) or not strides[1]:
        return False
    least = 0
    for dim in (1, *range(len(shape) - 1, 1, -1), 0):
        if not shape[dim] or strides[dim] < least or (dim == 0 and least == strides[1]):
            return False
        least = strides[dim] * shape[dim]
    return True


def convolution_keeps_format(rank: int, dtype: torch.dtype) -> bool:
    """The CPU keeps a volume's channels last only in the dtypes that oneDNN has on this processor."""
    return rank < 5 or dtype in onednn_dtypes()


def strides_for(shape: Ints, channels_last: bool) -> Ints:
    return channels_last_strides(shape) if channels_last else contiguous_strides(shape)
