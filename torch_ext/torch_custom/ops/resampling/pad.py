"""Reflection and replication padding, and their gradients."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from custom_backend.kernels.resampling.pad import pad, pad_backward
from custom_backend.view import Ints
from torch_custom._device.memory import view_of
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core.dtypes import COMPLEX, INEXACT, REALS, require_dtype
from torch_custom.ops.resampling._spatial import check_gradient, check_planes, result_like


def _padded(op: str, axes: int, self: Tensor, padding: Sequence[int]) -> Ints:
    if len(padding) != 2 * axes:
        raise RuntimeError(f"padding size is expected to be {2 * axes}, but got: {len(padding)}")
    check_planes(op, self, axes)
    reflects = op.startswith("reflection")
    shape = list(self.shape)
    for dim in range(self.dim())[-axes:]:
        size, (before, after) = shape[dim], padding[2 * (self.dim() - 1 - dim) :][:2]
        if reflects and max(before, after) >= size:
            raise RuntimeError(
                "Argument #4: Padding size should be less than the corresponding input dimension, "
                f"but got: padding ({before}, {after}) at dimension {dim} of input {list(self.shape)}"
            )
        shape[dim] += before + after
    if min(shape[-axes:]) < 0 or max(shape[-axes:]) < 1:
        raise RuntimeError(
            f"input {list(self.shape[-axes:])} is too small. Calculated output: {shape[-axes:]}"
        )
    return tuple(shape)


def _pad(
    op: str, axes: int, self: Tensor, padding: Sequence[int], *, out: Tensor | None = None
) -> Tensor:
    shape = _padded(op, axes, self, padding)
    require_dtype(op, self.dtype, REALS + COMPLEX)
    result = result_like(self, shape, out)
    pad(view_of(result), view_of(self), padding, op.startswith("reflection"))
    return result


def _pad_backward(
    op: str,
    axes: int,
    grad_output: Tensor,
    self: Tensor,
    padding: Sequence[int],
    *,
    grad_input: Tensor | None = None,
) -> Tensor:
    shape = _padded(op, axes, self, padding)
    check_gradient(op, grad_output, shape, self)
    require_dtype(op, self.dtype, INEXACT)
    result = result_like(self, self.shape, grad_input)
    pad_backward(view_of(result), view_of(grad_output), padding, op.startswith("reflection"))
    return result


for _kind in ("reflection", "replication"):
    for _axes in (1, 2, 3):
        _op = f"{_kind}_pad{_axes}d"
        kernel(_op, f"{_op}.out")(partial(_pad, _op, _axes))
        _op += "_backward"
        kernel(_op, f"{_op}.grad_input")(partial(_pad_backward, _op, _axes))
