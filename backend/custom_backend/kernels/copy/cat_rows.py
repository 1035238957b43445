"""Launches cat_rows.cl."""

from collections.abc import Sequence
from typing import NamedTuple

from custom_backend.kernels.core.library import kernel
from custom_backend.kernels.core.lines import items_for
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import ONE_CORE_BYTES, dims_of, merged
from custom_backend.view import View

_PARAMS = block("copy/cat_rows.cl", "RowParts")
_PARTS = 8  # in a launch, as in cat_rows.cl
_LONG_COLUMN = 1024
_BYTES_A_RUN = 64  # starting a run costs about as much as copying these


class _Layout(NamedTuple):
    rows: int
    target_stride: int
    source_stride: int
    width: int


def copy_by_rows(pairs: Sequence[tuple[View, View]], dim: int) -> bool:
    """Copies each part to its destination, if all are contiguous within rows, and there are enough of those."""
    pairs = [pair for pair in pairs if pair[1].numel]
    if not pairs or not pairs[0][0].device.schedule.is_cpu:
        return False
    target = pairs[0][0]
    order = sorted(range(len(target.sizes)), key=lambda d: -target.strides[d])
    layouts = []
    for destination, part in pairs:
        layout = _as_rows(destination, part, order, order.index(dim))
        if not layout or layout.rows < target.device.schedule.chunks:
            return False
        layouts.append(layout)
    if layouts[0].rows >= _LONG_COLUMN and all(layout.width == 1 for layout in layouts):
        return False  # each part is then one long strided run
    for first in range(0, len(pairs), _PARTS):
        _launch(pairs[first : first + _PARTS], layouts[first : first + _PARTS])
    return True


def _as_rows(destination: View, part: View, order: list[int], split: int) -> _Layout | None:
    """The dimensions before `split` in `order` number the rows."""
    layout = (part.sizes, destination.strides, part.strides)
    outer, inner = (
        merged(dims_of(*(tuple(values[d] for d in dims) for values in layout)))
        for dims in (order[:split], order[split:])
    )
    is_contiguous = not inner or (len(inner) == 1 and inner[0].strides == (1, 1))
    if len(outer) != 1 or not is_contiguous or part.dtype is not destination.dtype:
        return None
    count, (target_stride, source_stride) = outer[0]
    return _Layout(count, target_stride, source_stride, inner[0].size if inner else 1)


def _launch(pairs: Sequence[tuple[View, View]], layouts: list[_Layout]) -> None:
    (target, source), unused = pairs[0], _PARTS - len(pairs)
    device, widths, zeros = target.device, [layout.width for layout in layouts], [0] * unused
    rows, cost = layouts[0].rows, sum(widths) * target.dtype.size + _BYTES_A_RUN * len(pairs)
    device.launch(
        kernel(device, "copy/cat_rows.cl", "cat_rows", T=target.bits().dtype),
        1 if cost * rows <= ONE_CORE_BYTES // 2 else items_for(device.schedule, rows, cost),
        _PARAMS.pack(
            rows=rows,
            row_stride=layouts[0].target_stride,
            target=[destination.offset for destination, _ in pairs] + zeros,
            source=[part.offset for _, part in pairs] + zeros,
            source_stride=[layout.source_stride for layout in layouts] + zeros,
            width=widths + zeros,
        ),
        target.buffer,
        *(part.buffer for _, part in pairs),
        *[source.buffer] * unused,
    )
