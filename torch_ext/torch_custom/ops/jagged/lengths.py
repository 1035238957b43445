"""Reads the numbers that become the sizes of a jagged tensor's parts."""

from itertools import pairwise

import torch
from torch import Tensor

from custom_backend.kernels.core.transfers import read_sizes
from torch_custom._device.memory import view_of


def sizes_in(numbers: Tensor) -> list[int]:
    """One download, which counts as one of sizes."""
    return read_sizes(view_of(numbers.to(torch.int64).contiguous())) if numbers.numel() else []


def lengths_of(offsets: Tensor, rows: int) -> list[int]:
    """Of sequences that must cover all the rows."""
    bounds = sizes_in(offsets)
    lengths = [end - start for start, end in pairwise(bounds)]
    if (bounds[0], bounds[-1]) != (0, rows) or min(lengths, default=0) < 0:
        raise RuntimeError(
            "The offsets of a jagged tensor are out of range or out of order: "
            f"they must rise from 0 to its {rows} rows."
        )
    return lengths
