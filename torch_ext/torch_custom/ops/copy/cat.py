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
    promoted = reduce(torch.promote_types, dict.fromkeys(tensor.dtype for tensor in tensors))
    dtype = promoted if out is None else out.dtype
    if not torch.can_cast(promoted, dtype):
        name = checks.type_name(dtype)
        raise TypeError(f"torch.cat(): input types can't be cast to the desired output type {name}")
    parts = []
    for position, part in enumerate(map(view_of, tensors)):
        if not part.sizes:
            raise RuntimeError(
                f"zero-dimensional tensor (at position {position}) cannot be concatenated"
            )
        if part.sizes != (0,):  # such a tensor may join any shape
            parts.append(part)
    if not parts:
        return output(out, (0,), dtype, device)

    shape, dim = list(parts[0].sizes), checks.wrap_dim(dim, len(parts[0].sizes))
    others = parts[0].sizes[:dim], parts[0].sizes[dim + 1 :]
    for _, _, sizes, *_ in parts:
        if len(sizes) != len(shape) or (sizes[:dim], sizes[dim + 1 :]) != others:
            raise RuntimeError(
                f"Sizes of tensors must match except in dimension {dim}. "
                f"Expected {shape} but got {list(sizes)}."
            )
    shape[dim] = sum(part.sizes[dim] for part in parts)
    if out is not None:
        writable(out, *tensors)
    strides = strides_for(tuple(shape), all(map(is_channels_last, tensors)))
    result = output(out, tuple(shape), dtype, device, strides)
    target = view_of(result)
    if out is not None:  # resizing it may have moved a part that shares its storage
        parts = [apart_from(target, view_of(part)) for part in tensors if part.shape != (0,)]
    concatenate(target, parts, dim)
    return result
