"""Launches transpose.cl."""

from collections.abc import Sequence

from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.walk import Dim, Walk, dims_of, merged, work_items
from custom_backend.view import Constant, View

_MIN_NUMEL = 1 << 14  # fewer stay in cache in any order
_MIN_SIDE = 16
_UNCACHED_NUMEL = 1 << 19
_SET_BYTES = 1024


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


def with_one_transposed(out: View, inputs: Sequence[View | Constant]) -> Sequence[View | Constant]:
    """For an elementwise kernel. An input that a CPU would read across its memory is first transposed into `out`.

    That pays where the lines that it crosses would not stay in cache, since they are many or share cache sets.
    """
    if not out.device.schedule.is_cpu or out.numel < _MIN_NUMEL:
        return inputs
    views = [(n, view) for n, view in enumerate(inputs) if isinstance(view, View)]
    for n, view in views:
        if view.strides == out.strides or view.dtype.size != out.dtype.size:
            continue
        found = _transposition(out, view)
        if not found or any(other.may_overlap(out) for _, other in views):
            continue
        _, along_out, _ = found
        shares_sets = along_out.strides[1] * view.dtype.size % _SET_BYTES == 0
        if out.numel >= _UNCACHED_NUMEL or shares_sets:
            copy_by_tiles(out.bits(), view.bits())
            return [*inputs[:n], out.typed(view.dtype), *inputs[n + 1 :]]
    return inputs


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
