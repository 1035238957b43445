"""Launches reduce.cl, as a tree of launches whose shape depends only on the layout."""

from functools import lru_cache

from custom_backend.dtypes import DType
from custom_backend.kernels.casts import rounded
from custom_backend.kernels.combine import EXPRESSIONS
from custom_backend.kernels.library import kernel, longs
from custom_backend.kernels.walk import Dim, Walk, ceil_div, dims_of, walk_pair, work_items
from custom_backend.runtime.device import Device
from custom_backend.runtime.schedule import Schedule
from custom_backend.view import Ints, View, scratch

# Inputs that one task joins. Each running total then sees at most 128, which keeps sums accurate.
_PART_ALONG_INPUTS = 8192
_PART_ALONG_OUTPUTS = 128
_SHORT_ROW = 8


def reduce(out: View, source: View, name: str, identity: bytes, via: DType | None = None) -> None:
    """Join `source` along the dimensions where `out`, of equal rank, has size 1. Neither is empty.

    Each input is first converted to `via`, by default the output's dtype. `identity` is an element
    of its widened dtype.
    """
    device, via = out.device, via or out.dtype
    outputs, inputs, along_inputs = _plan(
        device, device.schedule, out.sizes, out.strides, source.sizes, source.strides
    )
    part_length = _PART_ALONG_INPUTS if along_inputs else _PART_ALONG_OUTPUTS
    parts = ceil_div(inputs.count, part_length)
    target = out
    if parts > 1:
        partials = scratch(device, (parts, *out.sizes), via.widened)
        target = partials.shaped(out.sizes, partials.strides[1:])
        outputs, inputs, _ = _plan(
            device, device.schedule, out.sizes, target.strides, source.sizes, source.strides
        )

    program = kernel(
        device,
        "reduce.cl",
        "reduce",
        T=via.widened,
        INPUT=source.dtype,
        OUT=target.dtype,
        COMBINE=EXPRESSIONS[name],
        ALONG_INPUTS=along_inputs,
        **{"CONVERTED(loaded)": rounded("loaded", source.dtype, via)},
        **(inputs if along_inputs else outputs).macros,
    )
    schedule, tasks = device.schedule, outputs.count * parts
    if not schedule.is_cpu and along_inputs:
        tasks *= schedule.group
    device.launch(
        program,
        work_items(schedule, source.numel if schedule.is_cpu else tasks),
        outputs.at(target.offset, source.offset),
        inputs.at(0, 0),
        target.buffer,
        source.buffer,
        *longs(part_length, out.numel),
        identity,
    )
    if parts > 1:
        reduce(
            out.shaped((1, *out.sizes), (0, *out.strides)), partials, name, identity, via.widened
        )


@lru_cache(maxsize=1024)
def _plan(
    device: Device, _: Schedule, out_sizes: Ints, out_strides: Ints, sizes: Ints, strides: Ints
) -> tuple[Walk, Walk, bool]:
    kept = dims_of(out_sizes, out_strides, strides)
    joined = [
        Dim(size, (0, stride))
        for size, stride, left in zip(sizes, strides, out_sizes, strict=True)
        if size != left
    ]
    for dims in (kept, joined):
        dims.sort(key=lambda dim: -dim.strides[1])
    outputs, inputs = walk_pair(device, kept, joined)
    inputs_are_nearer = inputs.inner.strides[1] < outputs.inner.strides[1]
    along_inputs = outputs.count == 1 or (inputs_are_nearer and inputs.inner.size >= _SHORT_ROW)
    return outputs, inputs, along_inputs
