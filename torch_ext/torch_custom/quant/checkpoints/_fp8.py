"""Decodes FP8 weights whose scales are floats: one for the tensor, for each row or for each block."""

from collections.abc import Sequence

import torch
from torch import Tensor

DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_USUAL_BLOCK = 128  # DeepSeek's, which the other exporters follow


def decoded(codes: Tensor, scales: Tensor, known_blocks: Sequence[tuple[int, int]]) -> Tensor:
    """In float32. `known_blocks` are those that the folder's configuration names."""
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    if not scales.is_floating_point() or scales.dtype == torch.float4_e2m1fn_x2:
        raise TypeError(f"Its scales are {scales.dtype}.")
    grid = _as_grid(scales.float(), codes.shape)
    if not (grid.is_meta or grid.isfinite().all()):
        raise ValueError("Its scales are not all finite.")
    for dim, block in zip((-2, -1), _block_of(codes, grid, known_blocks), strict=True):
        if 1 < grid.shape[dim] < codes.shape[dim]:
            grid = grid.repeat_interleave(block, dim).narrow(dim, 0, codes.shape[dim])
    return codes.float().mul_(grid)


def _as_grid(scales: Tensor, shape: torch.Size) -> Tensor:
    """With a dimension for each of the codes'."""
    grid, missing = scales, len(shape) - scales.dim()
    if scales.numel() == 1:
        return scales.reshape([1] * len(shape))
    if missing == -2 and scales.shape[-3] == scales.shape[-1] == 1:
        grid = scales.squeeze((-3, -1))  # ModelOpt's [down, 1, across, 1]
    elif missing > 0 and scales.dim() == 1:
        grid = scales.reshape(-1, *[1] * missing)
    elif missing == 1 and (scales.shape[-1] == 1 or scales.shape[-1] == shape[-2] != shape[-1]):
        grid = scales.unsqueeze(-1)
    elif missing == 1 and scales.shape[-1] == shape[-1] != shape[-2]:
        grid = scales.unsqueeze(-2)  # for experts that have their input dimension first
    is_by_row = scales.dim() != 1 or len(scales) == shape[0]
    if not (
        is_by_row
        and grid.dim() == len(shape)
        and all(size in (1, full) for size, full in zip(grid.shape[:-2], shape, strict=False))
        and all(0 < grid.shape[dim] <= shape[dim] for dim in (-2, -1))
    ):
        raise ValueError(f"Its scales of shape {list(scales.shape)} do not fit {list(shape)}.")
    return grid


def _block_of(codes: Tensor, grid: Tensor, known: Sequence[tuple[int, int]]) -> Sequence[int]:
    """The last block may be short, so the shapes alone do not always tell."""
    sides = list(zip(codes.shape[-2:], grid.shape[-2:], strict=True))
    for block in known:
        if all(_fits(size, *side) for size, side in zip(block, sides, strict=True)):
            return block
    sizes = []
    for length, count in sides:
        least = -(-length // count)
        guesses = {1 << (least - 1).bit_length(), *([least] if length % count == 0 else [])}
        fitting = {size for size in guesses if _fits(size, length, count)}
        if count > 1 and len(fitting) != 1 and _USUAL_BLOCK not in fitting:
            raise ValueError(
                f"Nothing tells the size of its blocks, of which {count} cover {length} values."
            )
        sizes.append(max(fitting))
    return sizes


def _fits(block: int, length: int, count: int) -> bool:
    return -(-length // block) == count
