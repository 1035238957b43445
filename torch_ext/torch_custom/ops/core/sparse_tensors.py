"""Making a sparse result."""

from collections.abc import Sequence

import torch
from torch import Tensor


def coo(indices: Tensor, values: Tensor, shape: Sequence[int], is_coalesced: bool) -> Tensor:
    """Over these very tensors, whose indices are not checked."""
    options = {"device": values.device, "check_invariants": False, "is_coalesced": is_coalesced}
    return torch.sparse_coo_tensor(indices, values, shape, **options)  # type: ignore[arg-type]
