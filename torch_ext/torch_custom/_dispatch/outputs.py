"""Making an op's output, or fitting the user's `out=` to it."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from custom_backend.kernels.copy.copy import copy
from custom_backend.kernels.core.bounds import CheckedOp
from custom_backend.runtime.sizes import cache_by_sizes
from custom_backend.view import (
    Ints,
    channels_last_strides,
    contiguous_strides,
    is_dense,
    strides_in_order,
)
from torch_custom._compat.private import Schema
from torch_custom._device.memory import view_of
from torch_custom._dispatch.notices import warn
from torch_custom._dispatch.placement import same_device, writable


def with_out_rules(
    schema: Schema, function: Callable[..., Any], checked: bool
) -> Callable[..., Any]:
    """`function`, made to serve an overload with `out=` arguments even if it takes none.

    A call that fails leaves them with the shapes that they had.
    """
    names = [
        argument.name
        for argument in schema.arguments
        if argument.is_out and str(argument.type) == "Tensor"
    ]
    if not names:
        return function
    fit = deliver_checked if checked else deliver

    def delivering(*args: Any, **kwargs: Any) -> Any:
        outs = [kwargs.pop(name) for name in names]
        results = function(*args, **kwargs)
        if results is NotImplemented:
            return results
        return fit(results, outs[0]) if len(outs) == 1 else tuple(map(fit, results, outs))

    serve = function if _takes(function, names[0]) else delivering

    def run(*args: Any, **kwargs: Any) -> Any:
        outs = [out for name in names if (out := kwargs[name]).layout is torch.strided]
        before = [(out.shape, out.stride()) for out in outs]
        try:
            return serve(*args, **kwargs)
        except Exception:
            for out, (shape, strides) in zip(outs, before, strict=True):
                if out.shape != shape:
                    out.as_strided_(shape, strides)
            raise

    return run


def _takes(function: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(
        parameter.name == name or parameter.kind is parameter.VAR_KEYWORD
        for parameter in parameters
    )


def deliver_checked(result: Tensor, out: Tensor) -> Tensor:
    """After a check: an error that was deferred leaves `out` as it was."""
    target = view_of(result_for(result, tuple(result.shape), result.dtype, out))
    with target.device.lock, CheckedOp(target.device, "aten::copy_") as check:
        copy(target, view_of(result), check.flag)
    return out


def check_out(out: Tensor | None, dtype: torch.dtype, *inputs: Tensor) -> None:
    """The rules for an `out=` that is written in no particular order."""
    if out is None:
        return
    same_device(*inputs, out)
    _check_dtype(out, dtype)
    writable(out, *inputs)


def _check_dtype(out: Tensor, dtype: torch.dtype) -> None:
    if out.dtype != dtype:
        raise RuntimeError(
            f"Expected out tensor to have dtype {dtype}, but got {out.dtype} instead"
        )


def output(
    out: Tensor | None,
    shape: Ints,
    dtype: torch.dtype,
    device: torch.device,
    strides: Ints | None = None,
) -> Tensor:
    """A fresh tensor, or `out` with the right shape. `strides` applies unless `out` already fits."""
    if out is None:
        if strides is None:
            return torch.empty(shape, dtype=dtype, device=device)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    if out.shape != shape:
        if out.numel():
            warn(
                f"An output with one or more elements was resized since it had shape "
                f"{list(out.shape)}, which does not match the required output shape {list(shape)}. "
                "The out tensor will be resized."
            )
        out.resize_(shape)
        if strides is not None:
            out.as_strided_(shape, strides)
    return out


def result_for(self: Tensor, shape: Ints, dtype: torch.dtype, out: Tensor | None) -> Tensor:
    """A fresh tensor beside `self`, or a checked `out` of that shape. It may overlap the inputs."""
    if out is None:
        return self.new_empty(shape, dtype=dtype)
    device = same_device(self, out)
    _check_dtype(out, dtype)
    writable(output(out, shape, dtype, device))
    return out


def deliver(result: Tensor, out: Tensor | None) -> Tensor:
    """For an op that is composed of others, and so cannot write straight to `out`."""
    if out is None:
        return result
    return result_for(result, tuple(result.shape), result.dtype, out).copy_(result)


def elementwise_strides(shape: Ints, tensors: Sequence[Tensor], has_number: bool = False) -> Ints:
    """Those that the CPU gives an elementwise result of `shape`, even along dimensions of size 1."""
    return _elementwise_strides(
        shape, tuple([(tensor.shape, tensor.stride()) for tensor in tensors]), has_number
    )


@cache_by_sizes(4096)
def _elementwise_strides(
    shape: Ints, layouts: tuple[tuple[Ints, Ints], ...], has_number: bool
) -> Ints:
    if not has_number and all(sizes == shape for sizes, _ in layouts):
        usual = [contiguous_strides(shape)]
        if len(shape) == 4:
            usual.append(channels_last_strides(shape))
        for wanted in usual:
            if 0 in shape or all(_agree(shape, own, wanted) for _, own in layouts):
                return wanted
        if all(layout == layouts[0] for layout in layouts) and is_dense(shape, layouts[0][1]):
            return layouts[0][1]
    inputs = []
    for sizes, strides in layouts:
        own = zip(sizes, strides, shape[len(shape) - len(sizes) :], strict=True)
        kept = [stride if size == whole else 0 for size, stride, whole in own]
        inputs.append((0,) * (len(shape) - len(sizes)) + tuple(kept))
    return strides_following(shape, *inputs)


def _agree(shape: Ints, first: Ints, second: Ints) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(shape, first, second, strict=True))


@cache_by_sizes(4096)
def strides_following(shape: Ints, *inputs: Ints) -> Ints:
    """Dense strides in the order of the inputs' own, as PyTorch picks for elementwise results."""

    def is_outside(first: int, second: int) -> bool | None:
        for strides in inputs:
            if strides[first] and strides[second]:
                if strides[first] != strides[second]:
                    return strides[first] > strides[second]
                if shape[first] > shape[second]:
                    return True
        return None

    # An insertion sort that passes over pairs which broadcasting leaves undecided.
    inner_first = list(reversed(range(len(shape))))
    for start in range(1, len(shape)):
        moving = start
        for other in reversed(range(start)):
            verdict = is_outside(inner_first[other], inner_first[moving])
            if verdict:
                inner_first[other], inner_first[moving] = inner_first[moving], inner_first[other]
                moving = other
            elif verdict is not None:
                break
    return strides_in_order(shape, inner_first[::-1])
