"""What compiled code calls on its inputs, and on the result of each eager kernel."""

import warnings
from math import prod
from typing import Any

import torch
from torch import Tensor

_assert_size_stride = torch._C._dynamo.guards.assert_size_stride


def assert_size_stride(tensor: Tensor, sizes: Any, strides: Any, op: str = "") -> None:
    """layouts.py predicts the strides of our kernels. Should it be wrong, that costs a copy."""
    if tensor.stride() == strides and tensor.shape == sizes:
        return
    name = ".".join(op.split(".")[-3:])  # Inductor puts a module's name in front
    if not name.startswith(("aten.", "prims.")) or tensor.numel() != prod(sizes):
        _assert_size_stride(tensor, sizes, strides, op)
    elif _lies_otherwise(tensor, sizes, strides):
        warnings.warn(
            f"torch.compile copies the result of {name} in each call, because its strides are "
            f"{tensor.stride()} and not {strides}.",
            stacklevel=1,
        )
        tensor.set_(tensor.new_empty_strided(sizes, strides).copy_(tensor.reshape(sizes)))  # type: ignore[call-overload]


def assert_tensor_metadata(
    tensor: Tensor | None, sizes: Any, strides: Any, dtype: torch.dtype, op: str = ""
) -> None:
    """What later versions of Inductor call in its place."""
    if tensor is not None:
        if tensor.dtype != dtype:
            raise RuntimeError(f"{op} gave a {tensor.dtype}, but its fake kernel gave a {dtype}.")
        assert_size_stride(tensor, sizes, strides, op)


def _lies_otherwise(tensor: Tensor, sizes: Any, strides: Any) -> bool:
    if tensor.shape != sizes:
        return True
    steps = zip(sizes, strides, tensor.stride(), strict=True)
    return 0 not in sizes and any(size > 1 and wanted != found for size, wanted, found in steps)


def assert_alignment(*_: Any) -> None:
    """Our kernels need none, and inputs are not copied to get it."""
