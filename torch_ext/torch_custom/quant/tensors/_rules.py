"""Which formats, options and parts go together."""

import ctypes
import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from custom_backend.formats import ENCODED_FORMATS, FORMATS, ROUNDINGS, Format, Recipe
from custom_backend.view import Ints
from torch_custom._dispatch.placement import same_device

SCALES = ("floor", "rceil", "dynamic_range", "ceil", "even")
VALUE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
MX_BLOCKS = range(32, 1025, 32)
_GROUPS = range(32, 1 << 31, 32)
_FLOAT32_MAX = torch.finfo(torch.float32).max


def format_named(name: str) -> Format:
    if name not in FORMATS:
        raise ValueError(f"There is no format {name!r}. Choose from {', '.join(FORMATS)}.")
    return FORMATS[name]


def encoded_format(name: str) -> Format:
    if name not in ENCODED_FORMATS:
        problem = f"There is no format {name!r}."
        if name in FORMATS:
            problem = f"{name} is only loaded, from the files of the libraries that encode it."
        raise ValueError(f"{problem} Choose from {', '.join(ENCODED_FORMATS)}.")
    return FORMATS[name]


def scale_dtype(format: Format) -> torch.dtype:
    if format.family in ("hif4", "grouped"):
        return torch.int32
    return torch.int16 if format.is_float_scaled else torch.uint8


def checked_block(format: Format, block_size: int | None) -> int:
    if block_size is None:
        return format.block
    if not isinstance(block_size, int):
        raise TypeError(f"block_size must be an integer, not {block_size!r}.")
    if format.family == "grouped":
        if block_size not in _GROUPS:
            raise ValueError(
                f"The block_size of {format.name} must be a multiple of 32, not {block_size}."
            )
    elif format.family != "mx" and block_size != format.block:
        raise ValueError(f"{format.name} has block_size {format.block}, not {block_size}.")
    if format.family == "mx" and block_size not in MX_BLOCKS:
        raise ValueError(
            f"The block_size of {format.name} must be a multiple of 32 up to 1024, not {block_size}."
        )
    return block_size


def checked_axis(axis: int, rank: int) -> int:
    if rank == 0:
        raise ValueError("A block-scaled tensor needs at least one dimension.")
    if not -rank <= axis < rank:
        raise IndexError(f"axis {axis} is out of range for a tensor of {rank} dimensions.")
    return axis % rank


def check_value_dtype(dtype: torch.dtype, what: str) -> None:
    if dtype not in VALUE_DTYPES:
        raise TypeError(f"{what} must be float32, float16 or bfloat16, not {dtype}.")


@lru_cache(maxsize=256)
def checked_recipe(
    format: Format,
    block: int,
    scale: str,
    rounding: str,
    lower_bound: float | None,
    target_max: float | None,
) -> Recipe:
    if scale not in SCALES:
        raise ValueError(f"There is no scale {scale!r}. Choose from {', '.join(SCALES)}.")
    if rounding not in ROUNDINGS:
        raise ValueError(f"There is no rounding {rounding!r}. Choose from {', '.join(ROUNDINGS)}.")
    if format.family != "mx":
        if scale != "floor":
            raise ValueError(
                f"{format.name} defines its own scales, so it takes no scale={scale!r}."
            )
        if rounding != "rint" and (format.family, rounding) != ("hif4", "round"):
            raise ValueError(
                f"{format.name} defines its own rounding, so it takes no rounding={rounding!r}."
            )
    if scale == "even" and format.is_integer:
        raise ValueError(
            f"scale='even' rounds to an element's mantissa, which {format.name} lacks."
        )
    if scale == "dynamic_range" and (format.name, block) != ("mxfp4", 32):
        raise ValueError(
            f"scale='dynamic_range' is for mxfp4 in blocks of 32, not {format.name} in blocks of {block}."
        )
    if lower_bound is not None:
        if scale != "rceil":
            raise ValueError(f"lower_bound goes with scale='rceil', not {scale!r}.")
        if not 0 <= lower_bound <= _FLOAT32_MAX:
            raise ValueError(f"lower_bound must be a finite float32, 0 or more, not {lower_bound}.")
    if target_max is not None:
        if scale != "dynamic_range":
            raise ValueError(f"target_max goes with scale='dynamic_range', not {scale!r}.")
        if not (target_max == 0 or 6 <= target_max <= 12):
            raise ValueError(f"target_max must lie in [6, 12], or be 0 for 6, not {target_max}.")
    return Recipe(scale, rounding, lower_bound or 0.0, _as_float32(target_max or 6.0))


def _as_float32(number: float) -> float:
    return ctypes.c_float(number).value


def tensor_scale_on(device: torch.device, given: float | Tensor | None) -> Tensor | None:
    """A number is checked. A tensor is not, since that would mean waiting for the device."""
    if given is None:
        return None
    if isinstance(given, Tensor):
        if given.numel() != 1 or not given.is_floating_point():
            raise ValueError(
                f"tensor_scale must be one float, not {given.dtype} of shape {list(given.shape)}."
            )
        return given.detach().reshape(()).to(device, torch.float32)
    if not 0 < _as_float32(given) < math.inf:
        raise ValueError(f"tensor_scale must be a positive, finite float32, not {given}.")
    return torch.full((), given, dtype=torch.float32, device=device)


def row_scale_sizes(shape: Sequence[int], axis: int) -> Ints:
    """Of a tensor scale for each row, where a row runs along `axis`."""
    return (*shape[:axis], 1, *shape[axis + 1 :])


def row_scales_on(device: torch.device, given: Tensor, shape: Sequence[int], axis: int) -> Tensor:
    """`given` may have 1 for further sizes, as a scale for each matrix of a stack has."""
    wanted = row_scale_sizes(shape, axis)
    fits = given.dim() == len(wanted) and all(
        size in (1, full) for size, full in zip(given.shape, wanted, strict=True)
    )
    if not fits or not given.is_floating_point():
        raise ValueError(
            f"tensor_scale must be one float, or floats that expand to {list(wanted)}, "
            f"not {given.dtype} of shape {list(given.shape)}."
        )
    return given.detach().to(device, torch.float32).expand(wanted).contiguous()


def check_tensor_scale(format: Format, tensor_scale: Tensor | None, shape: Ints) -> None:
    if tensor_scale is None:
        if format.family == "nvfp4":
            raise ValueError("nvfp4 needs a tensor_scale.")
    elif format.family != "nvfp4":
        raise ValueError(f"{format.name} has no tensor_scale; only nvfp4 does.")
    else:
        _check_part("tensor_scale", tensor_scale, torch.float32, shape)


def check_parts(
    format: Format,
    shape: Ints,
    axis: int,
    block: int,
    elements: Tensor,
    block_scales: Tensor,
    tensor_scale: Tensor | None,
) -> None:
    """All that kernels rely on to stay in range."""
    checked_block(format, block)
    if any(size < 0 for size in shape):
        raise ValueError(f"The shape {list(shape)} has a negative size.")
    _check_part("elements", elements, torch.uint8, format.element_sizes(shape))
    scale_sizes = format.scale_sizes(shape, axis, block)
    _check_part("block_scales", block_scales, scale_dtype(format), scale_sizes)
    is_by_row = tensor_scale is not None and tensor_scale.dim()
    check_tensor_scale(format, tensor_scale, row_scale_sizes(shape, axis) if is_by_row else ())
    same_device(elements, block_scales, tensor_scale)


def checked_order(order: Tensor | None, length: int, device: torch.device) -> Tensor | None:
    if order is None:
        return None
    _check_part("order", order, torch.int32, (length,))
    if (
        not order.is_meta
        and (order.sort().values != torch.arange(length, device=order.device)).any()
    ):
        raise ValueError(f"order must hold each number below {length} once.")
    return order.detach().to(device).contiguous()


def _check_part(name: str, part: Tensor, dtype: torch.dtype, shape: Ints) -> None:
    if part.dtype != dtype:
        raise TypeError(f"{name} must be {dtype}, not {part.dtype}.")
    if part.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(part.shape)}.")
