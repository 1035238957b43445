"""Parts ggml's blocks, which each hold their scales beside their codes, into a ScaledTensor's parts."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Blocks(NamedTuple):
    """Both functions take a row of bytes for each of ggml's blocks."""

    nbytes: int
    codes: Callable[[Tensor], Tensor]  # a byte for each
    scales: Callable[[Tensor], Tensor]  # their bytes, in our order


def _spread(stored: Tensor, run: int, bits: int) -> Tensor:
    """Each `run` bytes hold the next `run` codes in their lowest bits, and further runs above."""
    runs = stored.unflatten(1, (-1, run))
    fields = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.stack(fields, 2).flatten(1)


def _k_scales(stored: Tensor) -> Tensor:
    """Twelve bytes hold eight 6-bit scales and as many offsets."""
    factors, scales, offsets, rest = stored[:, :16].split(4, 1)
    later_scales, later_offsets = rest & 15 | scales >> 6 << 4, rest >> 4 | offsets >> 6 << 4
    return torch.cat([factors, scales & 63, later_scales, offsets & 63, later_offsets], 1)


def _first(count: int) -> Callable[[Tensor], Tensor]:
    return lambda stored: stored[:, :count]


BLOCKS = {
    "MXFP4": Blocks(17, lambda b: _spread(b[:, 1:], 16, 4), _first(1)),
    # What E4M3 takes for NaN, ggml takes for zero.
    "NVFP4": Blocks(
        36, lambda b: _spread(b[:, 4:], 8, 4), lambda b: b[:, :4].masked_fill(b[:, :4] == 0x7F, 0)
    ),
    "Q8_0": Blocks(34, lambda b: b[:, 2:], _first(2)),
    "Q4_0": Blocks(18, lambda b: _spread(b[:, 2:], 16, 4), _first(2)),
    "Q5_0": Blocks(
        22, lambda b: _spread(b[:, 6:], 16, 4) | _spread(b[:, 2:6], 1, 1) << 4, _first(2)
    ),
    "Q4_K": Blocks(144, lambda b: _spread(b[:, 16:], 32, 4), _k_scales),
    "Q5_K": Blocks(
        176, lambda b: _spread(b[:, 48:], 32, 4) | _spread(b[:, 16:48], 32, 1) << 4, _k_scales
    ),
    "Q6_K": Blocks(
        210,
        lambda b: _spread(b[:, :128], 64, 4) | _spread(b[:, 128:192], 32, 2) << 4,
        lambda b: b[:, 192:],
    ),
}
