"""Launches transpose.cl."""

from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.walk import Dim, Walk, dims_of, merged, work_items
from custom_backend.view import View, scratch_like

_MIN_NUMEL = 1 << 14  # fewer stay in cache in any order
_MIN_SIDE = 16
_MOST_COPIED_BYTES = 64 << 20


def _transposition(target: View, source: View) -> tuple[list[Dim], Dim, Dim] | None:
    """If it is a large one: the other dimensions, then those along the target's and the source's memory."""
    if target.numel < _MIN_NUMEL or target.sizes != source.sizes:
        return None
    dims = dims_of(target.sizes, target.strides, source.strides)
    dims = merged(sorted(dims, key=lambda dim: -dim.strides[0]))
    along_target = dims.pop()
    along_source = next((dim for dim in dims if dim.strides[1] == 1), None)
    if not along_source or along_target.strides[0] != 1 or abs(along_target.strides[1]) < _MIN_SIDE:
        return None
    if min(along_target.size, along_source.size) < _MIN_SIDE:
        return None
    dims.remove(along_source)
    return dims, along_target, along_source


def laid_out_like(target: View, source: View) -> View:
    """`source`, or a transposed copy of it where a CPU would otherwise gather it element by element."""
    if (
        target.strides == source.strides
        or not target.device.schedule.is_cpu
        or not _transposition(target, source)
        or source.numel * source.dtype.size > _MOST_COPIED_BYTES
    ):
        return source
    result = scratch_like(target, target.sizes, source.dtype)
    return result if copy_by_tiles(result.bits(), source.bits()) else source


def copy_by_tiles(target: View, source: View) -> bool:
    """Copy between views of one shape and dtype if that is a large transposition, and say so."""
    found = _transposition(target, source)
    if not found:
        return False
    dims, along_target, along_source = found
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
