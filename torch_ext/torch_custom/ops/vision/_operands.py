"""What torchvision's ops ask of their operands."""

import torch
from torch import Tensor

from torch_custom._dispatch.placement import same_device
from torch_custom.ops.core import checks
from torch_custom.ops.core.dtypes import FLOATS, HALVES, require_dtype


def widened(op: str, *tensors: Tensor) -> list[Tensor]:
    """They must have one dtype. The kernels take no narrow float."""
    same_device(*tensors)
    require_dtype(op, tensors[0].dtype, FLOATS)
    if len(dtypes := dict.fromkeys(tensor.dtype for tensor in tensors)) > 1:
        found = " and ".join(map(checks.type_name, dtypes))
        raise RuntimeError(f"{op}: Expected all tensors to have the same type, but got {found}")
    return [tensor.to(torch.float32) if tensor.dtype in HALVES else tensor for tensor in tensors]
