"""Batch norm in all of aten's forms. PyTorch builds instance norm from it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from custom_backend.kernels.normalization.batch_norm import Vectors, batch_norm, batch_norm_backward
from custom_backend.view import View
from torch_custom._device.memory import view_of
from torch_custom._dispatch.outputs import check_out
from torch_custom._dispatch.placement import same_device, writable
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core.dtypes import FLOATS, HALVES, require_dtype
from torch_custom.ops.core.memory_formats import is_channels_last
from torch_custom.ops.resampling._spatial import check_gradient, result_like

OptionalTensor = Tensor | None


def _view(tensor: OptionalTensor) -> View | None:
    if tensor is None:
        return None
    return view_of(tensor if tensor.dim() == 1 else tensor.view(-1))


def _parameter_dtype(input: Tensor, **vectors: OptionalTensor) -> torch.dtype:
    """Checks the operands. Narrow activations may have float32 vectors."""
    given = {name: vector for name, vector in vectors.items() if vector is not None}
    same_device(input, *given.values())
    require_dtype("batch_norm", input.dtype, FLOATS)
    channels = input.size(1)
    dtype = next(iter(given.values()), input).dtype
    for name, vector in given.items():
        if vector.numel() != channels:
            raise RuntimeError(f"{name} should contain {channels} elements not {vector.numel()}")
        if vector.dtype != dtype or not (
            dtype == input.dtype or (dtype == torch.float32 and input.dtype in HALVES)
        ):
            raise RuntimeError(
                f"mixed dtype: {name} is {vector.dtype} and the input {input.dtype}. All parameters "
                "must have the input's dtype, or float32 for a float16 or bfloat16 input."
            )
    return dtype


def _channels_last(input: Tensor) -> bool:
    return not input.is_contiguous() and is_channels_last(input)


def _check_statistics(
    input: Tensor, mean: OptionalTensor, var: OptionalTensor, training: bool
) -> None:
    if not training:
        if mean is None or var is None:
            raise RuntimeError("running_mean and running_var must be defined in evaluation mode")
        return
    if (mean is None) != (var is None):
        raise ValueError("running_mean and running_var must either both be None or neither be None")
    if not input.numel():
        raise RuntimeError(
            f"input tensor must have at least one element, but got input_sizes = {list(input.shape)}"
        )
    if mean is not None and var is not None:
        writable(mean)
        writable(var)


@kernel(
    "native_batch_norm",
    "native_batch_norm.out",
    "_native_batch_norm_legit",
    "_native_batch_norm_legit.out",
)
def normalise(
    input: Tensor, weight: OptionalTensor, bias: OptionalTensor, running_mean: OptionalTensor,
    running_var: OptionalTensor, training: bool, momentum: float, eps: float, *, out: OptionalTensor = None,
    save_mean: OptionalTensor = None, save_invstd: OptionalTensor = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    dtype = _parameter_dtype(
        input, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var
    )
    _check_statistics(input, running_mean, running_var, training)
    for saved in (save_mean, save_invstd):
        check_out(saved, dtype, input)
    out = result_like(input, input.shape, out, None, _channels_last(input))
    count = (input.shape[1] if training else 0,)
    save_mean = result_like(input, count, save_mean, dtype, False)
    save_invstd = result_like(input, count, save_invstd, dtype, False)
    if input.numel():
        operands = [weight, bias, running_mean, running_var] + [save_mean, save_invstd] * training
        vectors = Vectors(*map(_view, operands))
        batch_norm(view_of(out), view_of(input), vectors, training, momentum, eps)
    return out, save_mean, save_invstd


@kernel("_native_batch_norm_legit.no_stats", "_native_batch_norm_legit.no_stats_out")
def without_statistics(
    input: Tensor, weight: OptionalTensor, bias: OptionalTensor, training: bool, momentum: float, eps: float,
    **outs: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    return normalise(input, weight, bias, None, None, training, momentum, eps, **outs)


@kernel("_batch_norm_with_update", "_batch_norm_with_update.out")
def with_update(
    input: Tensor, weight: OptionalTensor, bias: OptionalTensor, running_mean: Tensor, running_var: Tensor,
    momentum: float, eps: float, *, reserve: OptionalTensor = None, **outs: Tensor,
) -> tuple[Tensor, ...]:  # fmt: skip
    results = normalise(input, weight, bias, running_mean, running_var, True, momentum, eps, **outs)
    return *results, input.new_empty(0, dtype=torch.uint8) if reserve is None else reserve


@kernel("_batch_norm_no_update")  # PyTorch's composite calls the CPU's kernel directly
def without_update(
    input: Tensor, weight: OptionalTensor, bias: OptionalTensor, running_mean: OptionalTensor,
    running_var: OptionalTensor, momentum: float, eps: float,
) -> tuple[Tensor, ...]:  # fmt: skip
    results = normalise(input, weight, bias, running_mean, running_var, False, momentum, eps)
    return *results, input.new_empty(0, dtype=torch.uint8)


@kernel("batch_norm_update_stats")
def update_statistics(
    input: Tensor, running_mean: OptionalTensor, running_var: OptionalTensor, momentum: float
) -> tuple[Tensor, Tensor]:
    dtype = _parameter_dtype(input, running_mean=running_mean, running_var=running_var)
    _check_statistics(input, running_mean, running_var, True)
    mean, var = (input.new_empty(input.shape[1], dtype=dtype) for _ in range(2))
    vectors = Vectors(*map(_view, (None, None, running_mean, running_var, mean, None, var)))
    batch_norm(None, view_of(input), vectors, True, momentum, 0)
    return mean, var


@kernel("native_batch_norm_backward", "batch_norm_backward")
def backward(
    grad_out: Tensor, input: Tensor, weight: OptionalTensor, running_mean: OptionalTensor, running_var: OptionalTensor,
    save_mean: OptionalTensor, save_invstd: OptionalTensor, train: bool, eps: float, output_mask: Sequence[bool],
    _reserve: OptionalTensor = None,
) -> tuple[OptionalTensor, OptionalTensor, OptionalTensor]:  # fmt: skip
    mean, invstd_or_var = (save_mean, save_invstd) if train else (running_mean, running_var)
    if mean is None or invstd_or_var is None:
        names = "save_mean and save_invstd" if train else "running_mean and running_var"
        raise RuntimeError(f"native_batch_norm_backward: {names} must be defined")
    dtype = _parameter_dtype(input, weight=weight, mean=mean, variance=invstd_or_var)
    check_gradient("native_batch_norm_backward", grad_out, input.shape, input)
    make = input.new_empty if input.numel() else input.new_zeros
    grad_weight, grad_bias = (
        make(input.shape[1], dtype=dtype) if on else None for on in output_mask[1:]
    )
    grad_input = None
    if output_mask[0]:
        grad_input = result_like(input, input.shape, None, None, _channels_last(input))
    if input.numel():
        outs = (
            None if grad_input is None else view_of(grad_input),
            _view(grad_weight),
            _view(grad_bias),
        )
        vectors = Vectors(*map(_view, (weight, None, mean, invstd_or_var, mean, invstd_or_var)))
        batch_norm_backward(outs, view_of(grad_out), view_of(input), vectors, train, eps)
    return grad_input, grad_weight, grad_bias
