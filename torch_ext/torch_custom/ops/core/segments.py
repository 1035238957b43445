"""From where consecutive segments end to the segment of each position."""

import torch
from torch import Tensor

from custom_backend.kernels.indexing.segment_ids import segment_ids
from torch_custom._device.memory import view_of


def ids_of_positions(ends: Tensor, count: int, dtype: torch.dtype = torch.int64) -> Tensor:
    """For each line of `ends`. A position beyond the last end gets the number of segments."""
    if ends.dim() > 1:
        positions = torch.arange(count, device=ends.device).expand(*ends.shape[:-1], count)
        return torch.searchsorted(ends, positions, right=True).to(dtype)
    ids = ends.new_empty(count, dtype=dtype)
    segment_ids(view_of(ids), view_of(ends))
    return ids
