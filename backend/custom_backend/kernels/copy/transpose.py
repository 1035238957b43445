"""Launches transpose.cl."""

from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.walk import Walk, dims_of, merged, work_items
from custom_backend.view import View

_MIN_NUMEL = 1 << 14  # fewer stay in cache in any order
_MIN_SIDE = 16


def copy_by_tiles(target: View, source: View) -> bool:
    """Copy between views of one shape and dtype if that is a large transposition, and say so."""
    if target.numel < _MIN_NUMEL or target.sizes != source.sizes:
        return False
    dims = dims_of(target.sizes, target.strides, source.strides)
    dims = merged(sorted(dims, key=lambda dim: -dim.strides[0]))
    along_target = dims.pop()
    along_source = next((dim for dim in dims if dim.strides[1] == 1), None)
    if not along_source or along_target.strides[0] != 1 or abs(along_target.strides[1]) < _MIN_SIDE:
        return False
    if min(along_target.size, along_source.size) < _MIN_SIDE:
        return False
    dims.remove(along_source)
    device = target.device
    walk = Walk(device, dims, 2)
    device.launch(
        kernel(
            device, "copy/transpose.cl", "transpose", T=target.dtype, **walk.macros | {"STEPS": 0}
        ),
        work_items(device.schedule, target.numel),
        walk.at(target.offset, source.offset),
        target.buffer,
        source.buffer,
        *longs(
            along_target.size, along_source.size, along_source.strides[0], along_target.strides[1]
        ),
    )
    return True
