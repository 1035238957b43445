"""Launches deformable.cl, which describes the arrays. The images and the columns are fresh, and none is empty."""

from collections.abc import Sequence
from math import gcd, prod
from typing import NamedTuple

from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.lines import items_for
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import ceil_div
from custom_backend.kernels.matmul.partition import UNTILED_COST, serial_chunks
from custom_backend.runtime.buffer import Argument
from custom_backend.view import Ints, View

_FILE = "vision/deformable.cl"
_PARAMS = block(_FILE, "DeformParams")
_CORNERS = 4
# A gradient's tasks are few, since each owns whole planes.
_CPU_LANES, _CPU_GRADIENT_LANES = 512, 64


class Deformation(NamedTuple):
    offsets: View
    mask: View | None
    filter: Ints
    stride: Ints
    padding: Ints
    dilation: Ints
    groups: int
    offset_groups: int

    def segment(self, channels: int) -> int:
        return channels * gcd(self.groups, self.offset_groups) // (self.groups * self.offset_groups)

    def blocks(self, channels: int, lanes: int) -> int:
        return channels // self.segment(channels) * ceil_div(self.segment(channels), lanes)

    @property
    def positions(self) -> int:
        return prod(self.offsets.sizes[2:])


def im2col(columns: View, images: View, how: Deformation) -> None:
    count, *_, channels = images.sizes
    lanes = _CPU_LANES if images.device.schedule.is_cpu else 1
    tasks = count * how.positions * how.blocks(channels, lanes)
    _launch("deformable_im2col", columns, images, how, tasks, lanes, [])


def col2im(images: View, columns: View, how: Deformation) -> None:
    schedule, (count, *_, channels) = images.device.schedule, images.sizes
    lanes = _CPU_GRADIENT_LANES if schedule.is_cpu else 1
    cost = _CORNERS * prod(how.filter) * UNTILED_COST * schedule.group
    for chunk in serial_chunks(schedule, how.positions, cost):
        tasks = count * how.blocks(channels, lanes)
        _launch("deformable_col2im", columns, images, how, tasks, lanes, longs(*chunk))


def offset_gradient(
    grad_offsets: View, grad_mask: View, grad_columns: View, images: View, how: Deformation
) -> None:
    tasks = images.sizes[0] * how.offset_groups * how.positions
    results = [grad_offsets.buffer, grad_mask.buffer]
    _launch("offset_gradient", grad_columns, images, how, tasks, 1, results)


def _launch(
    name: str, columns: View, images: View, how: Deformation, tasks: int, lanes: int,
    more: Sequence[Argument],
) -> None:  # fmt: skip
    device, (count, height, width, channels) = images.device, images.sizes
    mask, (out_height, out_width) = how.mask or how.offsets, how.offsets.sizes[2:]
    params = _PARAMS.pack(
        images=count, channels=channels, height=height, width=width,
        out_height=out_height, out_width=out_width,
        filter_height=how.filter[0], filter_width=how.filter[1],
        stride_y=how.stride[0], stride_x=how.stride[1], pad_y=how.padding[0], pad_x=how.padding[1],
        dilation_y=how.dilation[0], dilation_x=how.dilation[1],
        groups=how.groups, offset_groups=how.offset_groups, segment=how.segment(channels),
        has_mask=how.mask is not None, first_offset=how.offsets.offset, first_mask=mask.offset,
    )  # fmt: skip
    device.launch(
        kernel(device, _FILE, name, T=images.dtype, LANES=lanes),
        items_for(device.schedule, tasks, _CORNERS * columns.numel // tasks),
        params,
        *(view.buffer for view in (images, how.offsets, mask, columns)),
        *more,
    )
