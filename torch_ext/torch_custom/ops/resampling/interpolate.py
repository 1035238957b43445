"""Every mode of `interpolate`, and its gradient."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from custom_backend.kernels.resampling import taps
from custom_backend.kernels.resampling.resample import Axis, pick, resample
from torch_custom._device.memory import view_of
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core.dtypes import FLOATS, require_dtype
from torch_custom.ops.core.memory_formats import is_channels_last
from torch_custom.ops.resampling._spatial import check_gradient, result_like


class _Mode(NamedTuple):
    op: str
    axes: int
    rule: Callable[..., taps.Taps]
    arguments: tuple[object, ...] = ()

    @property
    def is_nearest(self) -> bool:
        return self.rule is taps.nearest


def _scalings(
    mode: _Mode, shape: Sequence[int], output_size: Sequence[int], dtype: torch.dtype, *options: Any
) -> list[taps.Scaling]:
    """`options` are align_corners, if the mode has it, and the factors that were given."""
    for name, sizes, rank in (("output", output_size, mode.axes), ("input", shape, mode.axes + 2)):
        if len(sizes) != rank:
            raise RuntimeError(
                f"It is expected {name}_size equals to {rank}, but got size {len(sizes)}"
            )
    if min(*shape[1:], *output_size) < 1:
        raise RuntimeError(
            "Input and output sizes should be greater than 0, but got input "
            f"{list(shape[1:])} and output {list(output_size)}"
        )
    align_corners, *factors = (False, *options) if mode.is_nearest else options
    factors += [None] * (mode.axes - len(factors))
    real = np.float64 if dtype == torch.float64 else np.float32
    return [
        taps.Scaling(size, length, factor, align_corners, real)
        for size, length, factor in zip(shape[2:], output_size, factors, strict=True)
    ]


def _changing(
    mode: _Mode, scalings: list[taps.Scaling], bytes_: bool
) -> list[tuple[int, taps.Scaling]]:
    """The axes to work on, last first, as the CPU nests them."""
    skips_equal = bytes_ or mode.rule in (taps.linear, taps.antialiased)
    return [
        (dim, scaling)
        for dim, scaling in reversed(list(enumerate(scalings, 2)))
        if not (skips_equal and scaling.size == scaling.length)
    ]


def _upsample(
    mode: _Mode, self: Tensor, output_size: Sequence[int], *options: Any, out: Tensor
) -> Tensor:
    scalings = _scalings(mode, self.shape, output_size, self.dtype, *options)
    takes_bytes = mode.is_nearest or mode.axes == 2
    require_dtype(mode.op, self.dtype, (*FLOATS, torch.uint8) if takes_bytes else FLOATS)
    target = view_of(result_like(self, (*self.shape[:2], *output_size), out))
    if mode.is_nearest:
        is_small = mode.axes == 2 and sum(output_size) <= 128
        trusts_sizes = is_small or (is_channels_last(self) and self.shape[1] > 3)
        axes = [
            Axis(dim, taps.nearest, (scaling, *mode.arguments, trusts_sizes))
            for dim, scaling in enumerate(scalings, 2)
        ]
        pick(target, view_of(self), axes)
        return out
    if self.dtype == torch.uint8:
        axes = [
            Axis(
                dim,
                taps.fixed_point,
                (mode.rule, scaling._replace(real=np.float64), *mode.arguments),
            )
            for dim, scaling in _changing(mode, scalings, True)
        ]
    else:
        axes = [
            Axis(dim, mode.rule, (scaling, *mode.arguments))
            for dim, scaling in _changing(mode, scalings, False)
        ]
    resample(target, view_of(self), axes)
    return out


def _upsample_backward(
    mode: _Mode,
    grad_output: Tensor,
    output_size: Sequence[int],
    input_size: Sequence[int],
    *options: Any,
    grad_input: Tensor,
) -> Tensor:
    op = f"{mode.op}_backward"
    scalings = _scalings(mode, input_size, output_size, grad_output.dtype, *options)
    check_gradient(op, grad_output, (*input_size[:2], *output_size), grad_output)
    require_dtype(op, grad_output.dtype, FLOATS)
    arguments = (*mode.arguments, True) if mode.is_nearest else mode.arguments
    axes = [
        Axis(dim, mode.rule, (scaling, *arguments), backward=True)
        for dim, scaling in reversed(_changing(mode, scalings, False))
    ]
    resample(view_of(result_like(grad_output, input_size, grad_input)), view_of(grad_output), axes)
    return grad_input


for _mode in (
    *(_Mode(f"upsample_nearest{axes}d", axes, taps.nearest, (False,)) for axes in (1, 2, 3)),
    *(_Mode(f"_upsample_nearest_exact{axes}d", axes, taps.nearest, (True,)) for axes in (1, 2, 3)),
    _Mode("upsample_linear1d", 1, taps.linear),
    _Mode("upsample_bilinear2d", 2, taps.linear),
    _Mode("upsample_trilinear3d", 3, taps.linear),
    _Mode("upsample_bicubic2d", 2, taps.cubic),
    *(
        _Mode(f"_upsample_{name}2d_aa", 2, taps.antialiased, (name,))
        for name in ("bilinear", "bicubic", "lanczos")
        if hasattr(torch.ops.aten, f"_upsample_{name}2d_aa")  # older versions lack the last
    ),
):
    kernel(f"{_mode.op}.out")(partial(_upsample, _mode))
    kernel(f"{_mode.op}_backward.grad_input", sizes=["input_size"])(
        partial(_upsample_backward, _mode)
    )


def _inter_area(self: Tensor, output_size: Sequence[int], *factors: Any, out: Tensor) -> Tensor:
    mode = _Mode("_upsample_inter_area2d", 2, taps.areas)
    scalings = _scalings(mode, self.shape, output_size, torch.float64, False, *factors)
    mode = mode._replace(arguments=(all(scaling.step >= 1 for scaling in scalings),))
    return _upsample(mode, self, output_size, False, *factors, out=out)


if hasattr(torch.ops.aten, "_upsample_inter_area2d"):  # older versions lack it
    kernel("_upsample_inter_area2d.out")(_inter_area)
    kernel("_upsample_inter_area2d")(
        lambda self, *args: _inter_area(self, *args, out=self.new_empty(0))
    )
