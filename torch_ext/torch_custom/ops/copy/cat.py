"""Concatenation."""

from functools import reduce

import torch
from torch import Tensor

from custom_backend.kernels.copy.cat import concatenate
from custom_backend.kernels.copy.copy import apart_from
from torch_custom._device.memory import view_of
from torch_custom._dispatch.outputs import output
from torch_custom._dispatch.placement import same_device, writable
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core import checks
from torch_custom.ops.core.memory_formats import is_channels_last, strides_for


@kernel("cat", "cat.out")
def cat(tensors: list[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
    if not tensors:
        raise ValueError("torch.cat(): expected a non-empty list of Tensors")
    device = same_device(*tensors, out)
    promoted = reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    dtype = promoted if out is None else out.dtype
    if not torch.can_cast(promoted, dtype):
        name = checks.type_name(dtype)
        raise TypeError(f"torch.cat(): input types can't be cast to the desired output type {name}")
    for position, tensor in enumerate(tensors):
        if tensor.dim() == 0:
            raise RuntimeError(
                f"zero-dimensional tensor (at position {position}) cannot be concatenated"
            )
    parts = [
        tensor for tensor in tensors if tensor.shape != (0,)
    ]  # such a tensor may join any shape
    if not parts:
        return output(out, (0,), dtype, device)

    shape, dim = list(parts[0].shape), checks.wrap_dim(dim, parts[0].dim())
    for part in parts:
        if part.dim() != len(shape) or any(
            size != shape[d] for d, size in enumerate(part.shape) if d != dim
        ):
            raise RuntimeError(
                f"Sizes of tensors must match except in dimension {dim}. "
                f"Expected {shape} but got {list(part.shape)}."
            )
    shape[dim] = sum(part.shape[dim] for part in parts)
    if out is not None:
        writable(out, *tensors)
    strides = strides_for(tuple(shape), all(map(is_channels_last, tensors)))
    out = output(out, tuple(shape), dtype, device, strides)
    target = view_of(out)
    concatenate(target, [apart_from(target, view_of(part)) for part in parts], dim)
    return out
