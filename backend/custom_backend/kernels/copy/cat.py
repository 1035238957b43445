"""Copies the parts of a concatenation. Several share a launch, since that costs more than a small one does."""

from collections.abc import Sequence

from custom_backend.kernels.copy.cat_flat import copy_end_to_end
from custom_backend.kernels.copy.cat_rows import copy_by_rows
from custom_backend.kernels.copy.copy import copy, copy_call
from custom_backend.kernels.core.library import kernel
from custom_backend.kernels.core.tensor_lists import steps_of
from custom_backend.kernels.core.walk import ANY_STEP, dims_of, walk_pair
from custom_backend.kernels.pointwise.pointwise import apply_each
from custom_backend.view import View

_MAX_PAIRED_NUMEL = 1024
_MAX_PAIRED_DIMS = 4  # two walks of more might not fit among a kernel's arguments


def concatenate(target: View, parts: Sequence[View], dim: int) -> None:
    """No part overlaps the target."""
    if copy_end_to_end(target, parts, dim):
        return
    pairs, start = [], 0
    for part in parts:
        pairs.append((target.shaped(part.sizes, target.strides, start * target.strides[dim]), part))
        start += part.sizes[dim]
    if copy_by_rows(pairs, dim):
        return
    pending, dense = None, []
    for destination, part in pairs:
        is_small = 0 < part.numel <= _MAX_PAIRED_NUMEL and len(part.sizes) <= _MAX_PAIRED_DIMS
        if len(parts) > 2 and steps_of([destination, part]) == (1, 1):
            dense.append(copy_call(destination, part))
        elif not is_small or part.dtype is not target.dtype:
            copy(destination, part)
        elif pending:
            _copy_two(pending, (destination, part))
            pending = None
        else:
            pending = destination, part
    if pending:
        copy(*pending)
    apply_each(dense)


def _copy_two(*pairs: tuple[View, View]) -> None:
    target = pairs[0][0]
    dims = (dims_of(part.sizes, destination.strides, part.strides) for destination, part in pairs)
    walks = walk_pair(target.device, *dims)
    macros = walks[0].macros | {"STEPS": ANY_STEP | ANY_STEP << 2}
    target.device.launch(
        kernel(target.device, "copy/cat.cl", "copy_two", T=target.bits().dtype, **macros),
        max(walk.items for walk in walks),
        *(
            walk.at(destination.offset, part.offset)
            for walk, (destination, part) in zip(walks, pairs, strict=True)
        ),
        target.buffer,
        *(part.buffer for _, part in pairs),
    )
