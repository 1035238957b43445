"""What compiled code calls on the result of an eager kernel."""

import re
from math import prod
from typing import Any

import torch
from torch import Tensor

_OWN_OP = re.compile(r"\b(aten|prims)\.")  # and not an input, or a user's op with a wrong fake
_assert_size_stride = torch._C._dynamo.guards.assert_size_stride


def assert_size_stride(tensor: Tensor, sizes: Any, strides: Any, *op: str) -> None:
    """Tracing foretells strides from PyTorch's meta kernels, which follow CUDA where ours follow the CPU."""
    try:
        _assert_size_stride(tensor, sizes, strides, *op)
    except AssertionError:
        if tensor.numel() != prod(sizes) or not (op and _OWN_OP.search(op[0])):
            raise
        tensor.set_(tensor.new_empty_strided(sizes, strides).copy_(tensor.reshape(sizes)))  # type: ignore[call-overload]


def assert_alignment(*_: Any) -> None:
    """Our kernels need none, and inputs are not copied to get it."""
