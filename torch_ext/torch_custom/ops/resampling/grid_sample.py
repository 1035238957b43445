"""Sampling images and volumes at the points of a grid."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from custom_backend.kernels.resampling.grid_sample import (
    Sampling,
    grid_gradient,
    sample,
    source_gradient,
)
from torch_custom._compat.installed_cpu import accepts
from torch_custom._device.memory import view_of
from torch_custom._dispatch.placement import same_device
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core import checks
from torch_custom.ops.core.dtypes import FLOATS, require_dtype
from torch_custom.ops.resampling._spatial import check_gradient

_TAPS = {0: 2, 1: 1, 2: 4}  # bilinear, nearest, bicubic


def _checked(
    axes: int, input: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool
) -> tuple[Sampling, tuple[int, ...]]:
    same_device(input, grid)
    shapes = f"input with sizes {list(input.shape)} and grid with sizes {list(grid.shape)}"
    for holds, expected in (
        (input.shape[:1] == grid.shape[:1], "grid and input to have same batch size"),
        (input.dim() == grid.dim() == axes + 2, f"{axes + 2}D input and grid"),
        (grid.shape[-1:] == (axes,), f"grid to have size {axes} in last dimension"),
        (0 not in input.shape[2:], "input to have non-empty spatial dimensions"),
    ):
        if not holds:
            raise RuntimeError(f"grid_sampler(): expected {expected}, but got {shapes}")
    if mode not in _TAPS or padding not in range(3):
        raise RuntimeError(
            f"grid_sampler(): no interpolation mode {mode} with padding mode {padding}"
        )
    if axes == 3 and _TAPS[mode] == 4 and not accepts("bicubic volumes"):
        raise RuntimeError("grid_sampler(): bicubic interpolation only supports 4D input")
    require_dtype(f"grid_sampler_{axes}d", input.dtype, FLOATS)
    if grid.dtype != input.dtype:
        wanted, found = (checks.type_name(tensor.dtype) for tensor in (input, grid))
        raise RuntimeError(f"expected scalar type {wanted} but found {found}")
    return Sampling(_TAPS[mode], padding, align_corners), (*input.shape[:2], *grid.shape[1:-1])


def _sample(
    axes: int, input: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool
) -> Tensor:
    how, shape = _checked(axes, input, grid, mode, padding, align_corners)
    out = input.new_empty(shape)
    if out.numel():
        sample(view_of(out), view_of(input), view_of(grid.contiguous()), how)
    return out


def _sample_backward(
    axes: int, grad_output: Tensor, input: Tensor, grid: Tensor, mode: int, padding: int,
    align_corners: bool, output_mask: Sequence[bool],
) -> tuple[Tensor | None, Tensor]:  # fmt: skip
    how, shape = _checked(axes, input, grid, mode, padding, align_corners)
    check_gradient(f"grid_sampler_{axes}d_backward", grad_output, shape, input)
    if not grad_output.numel():
        return input.new_zeros(input.shape) if output_mask[0] else None, grid.new_zeros(grid.shape)
    gradient, points = view_of(grad_output.contiguous()), view_of(grid.contiguous())
    grad_input, grad_grid = None, grid.new_empty(grid.shape)
    if output_mask[0]:
        grad_input = input.new_empty(input.shape)
        source_gradient(view_of(grad_input), gradient, points, how)
    grid_gradient(view_of(grad_grid), gradient, view_of(input), points, how)
    return grad_input, grad_grid


for _axes in (2, 3):
    kernel(f"grid_sampler_{_axes}d")(partial(_sample, _axes))
    kernel(f"grid_sampler_{_axes}d_backward")(partial(_sample_backward, _axes))
