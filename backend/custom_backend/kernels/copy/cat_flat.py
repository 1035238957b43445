"""Launches cat_flat.cl. It spends little on each part, since a ragged batch has hundreds."""

from collections.abc import Sequence
from itertools import accumulate

from custom_backend.kernels.core.library import kernel
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import ONE_CORE_BYTES, work_items
from custom_backend.view import View, contiguous_strides

_PARAMS = block("copy/cat_flat.cl", "FlatParts")
_PARTS = 32  # in a launch, as in cat_flat.cl
_MIN_PARTS = 9


def copy_end_to_end(target: View, parts: Sequence[View], dim: int) -> bool:
    """Copies the parts, if they are many, and are joined along the first dimension of a contiguous target."""
    dtype, strides = target.dtype, target.strides
    if (
        dim
        or len(parts) < _MIN_PARTS
        or not target.numel
        or strides != contiguous_strides(target.sizes)
    ):
        return False
    if not all(part.dtype is dtype and part.strides == strides for part in parts):
        return False
    device, lengths = target.device, [part.sizes[0] * strides[0] for part in parts]
    program = kernel(device, "copy/cat_flat.cl", "cat_flat", T=target.bits().dtype)
    starts = list(accumulate(lengths, initial=0))
    for first in range(0, len(parts), _PARTS):
        batch, bounds = parts[first : first + _PARTS], starts[first : first + _PARTS + 1]
        unused = _PARTS - len(batch)
        layout = _PARAMS.pack(
            bounds=[target.offset + bound for bound in bounds + bounds[-1:] * unused],
            source=[part.offset for part in batch] + [0] * unused,
        )
        buffers = [part.buffer for part in batch] + [device.placeholder] * unused
        count = bounds[-1] - bounds[0] + 1
        is_light = device.schedule.is_cpu and count * dtype.size <= ONE_CORE_BYTES
        items = 1 if is_light else work_items(device.schedule, count)
        device.launch(program, items, layout, target.buffer, *buffers)
    return True
