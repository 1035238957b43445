"""Launches pad.cl: reflection and replication padding of the last one to three axes, and their gradients."""

from collections.abc import Sequence

from custom_backend.kernels.copy.copy import apart_from, copy, fill_zero
from custom_backend.kernels.core.library import kernel
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import GRAIN, in_memory_order
from custom_backend.kernels.resampling.resample import coordinate, without_axes
from custom_backend.runtime.variables import joined
from custom_backend.view import View, scratch_like

_AXIS = block("resampling/pad.cl", "Axis")
_AXES = block("resampling/pad.cl", "Axes")


def pad(out: View, source: View, padding: Sequence[int], reflects: bool) -> None:
    """`padding` has what goes before and after each axis, the last axis first. A negative amount crops."""
    _launch("pad", out.bits(), source.bits(), source, padding, reflects)


def pad_backward(out: View, gradient: View, padding: Sequence[int], reflects: bool) -> None:
    if gradient.numel >= GRAIN and gradient.strides[-1] == 1 and out.strides[-1] != 1:
        alike = scratch_like(out, gradient.sizes, gradient.dtype)
        copy(alike, gradient)
        gradient = alike
    if gradient.numel:
        _launch("pad_backward", out, gradient, out, padding, reflects)
    else:
        fill_zero(out)


def _launch(
    name: str, out: View, source: View, unpadded: View, padding: Sequence[int], reflects: bool
) -> None:
    if not out.numel:
        return
    source, rank = apart_from(out, source), len(out.sizes)
    dims = range(rank - len(padding) // 2, rank)
    spare = 3 - len(dims)
    axes = [_AXIS.pack(size=1, before=0, after=0, stride=0)] * spare
    for dim in dims:
        before, after = padding[2 * (rank - 1 - dim) :][:2]
        size, stride = unpadded.sizes[dim], source.strides[dim]
        axes.append(_AXIS.pack(size=size, before=before, after=after, stride=stride))
    places = [coordinate(out, dim) for dim in [-1] * spare + list(dims)]
    walk = in_memory_order(out, without_axes(source, out.sizes, dims), *places)
    out.device.launch(
        kernel(
            out.device, "resampling/pad.cl", name, T=out.dtype, REFLECTS=reflects, **walk.macros
        ),
        walk.items,
        walk.at(out.offset, source.offset, 0, 0, 0),
        out.buffer,
        source.buffer,
        _AXES.pack(axis=joined(axes)),
    )
