"""Launches sort.cl."""

import pyopencl as cl

from custom_backend.dtypes import INT64, UINT32, UINT64
from custom_backend.kernels.core.library import Macros, kernel, longs
from custom_backend.kernels.core.lines import items_for, over_lines, with_last
from custom_backend.kernels.core.numbers import scalar_name
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import ceil_div
from custom_backend.runtime.buffer import Argument
from custom_backend.runtime.variables import Packed
from custom_backend.view import View, scratch

_LINE_PARAMS = block("sorting/sort.cl", "LineParams")
_TILE = 512
_SHORT_LINE = 64
_MAX_SMALL_K = 8
_COST = 8  # of ordering an element, against adding one
_MIN_SPARE_CAPACITY = 48  # beyond those wanted; sort_lines admits up to 32 at a time


def sort_first_k(values: View, indices: View, source: View, dim: int, descending: bool) -> None:
    """Sort stably along `dim`, keeping as many as the outputs hold. They do not overlap `source`."""
    if 0 in values.sizes:
        return
    device, schedule = source.device, source.device.schedule
    views = [with_last(view, dim) for view in (source, values, indices)]
    walk, length, wanted = over_lines(views), views[0].sizes[-1], views[1].sizes[-1]
    key, position = (
        UINT64 if source.dtype.size == 8 else UINT32,
        UINT32 if length < 2**31 else INT64,
    )
    macros: Macros = {
        "T": source.dtype,
        "KEY": key,
        "KEY_NAME": scalar_name(key),
        "POSITION": position,
        "TILE": _TILE,
        "UNIT_STEP": schedule.is_cpu and views[0].strides[-1] == 1,
        **walk.macros,
        "STEPS": 0,  # unused, so not worth a kernel for each
    }

    def program(name: str, **more: int) -> cl.Kernel:
        return kernel(device, "sorting/sort.cl", name, **macros, **more)

    def line_of(length: int) -> Packed:
        steps = [view.strides[-1] for view in views]
        return _LINE_PARAMS.pack(length=length, wanted=wanted, flip=-descending, step=steps)

    lines, line = walk.at(*[view.offset for view in views]), line_of(length)
    buffers = [view.buffer for view in views]
    arguments: tuple[Argument, ...]
    if key is UINT32 and wanted <= _MAX_SMALL_K and length <= _SHORT_LINE:
        macros["KEPT"] = 2 if wanted <= 2 else _MAX_SMALL_K
        items = items_for(schedule, walk.count, length * _COST)
        device.launch(program("select_few"), items, lines, line, *buffers)
        return
    if schedule.is_cpu:
        capacity = ceil_div(min(length, 2 * wanted + _MIN_SPARE_CAPACITY), 16) * 16
        items = items_for(schedule, walk.count, length * _COST)
        items = ceil_div(walk.count, ceil_div(walk.count, items))  # an idle item needs no room
        keys, positions = (
            scratch(device, [2 * capacity * items], dtype) for dtype in (key, position)
        )
        arguments = (lines, line, *buffers, keys.buffer, positions.buffer, *longs(capacity))
        device.launch(program("sort_lines"), items, *arguments)
        return

    pairs: list[View] = []
    while True:
        width = min(1 << (length - 1).bit_length(), _TILE)
        kept = wanted if wanted <= _TILE // 2 else width
        kept_length = length // width * kept + min(length % width, kept)
        earlier, pairs = (
            pairs,
            [scratch(device, [walk.count * kept_length], dtype) for dtype in (key, position)],
        )
        tiles = ceil_div(walk.count * ceil_div(length, width) * width, _TILE)
        device.launch(
            program("sort_tiles", FROM_PAIRS=bool(earlier)),
            items_for(schedule, tiles * schedule.group, 1),
            lines, line_of(length), (earlier or views)[0].buffer, *[array.buffer for array in pairs],
            *longs(width, kept, kept_length), *[array.buffer for array in earlier or pairs],
        )  # fmt: skip
        length = kept_length
        if length == wanted or kept == width:
            break
    count, line = walk.count * length, line_of(length)
    spare = [scratch(device, [count], array.dtype) for array in pairs if width < length]
    while width < length:
        arguments = (line, *longs(count), *[array.buffer for array in pairs + spare], *longs(width))
        device.launch(program("merge_runs"), items_for(schedule, count, 1), *arguments)
        pairs, spare, width = spare, pairs, 2 * width
    items = items_for(schedule, walk.count * wanted, 1)
    device.launch(program("collect"), items, lines, line, *buffers, pairs[1].buffer)
