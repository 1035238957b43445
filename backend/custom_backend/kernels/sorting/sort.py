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

_LINE = block("sorting/sort.cl", "Line")
_TILE = 512
_SHORT_LINE = 64
_MOST_KEPT = 8
_COST = 8  # of ordering an element, against adding one
_LEAST_ROOM = 48  # beyond those wanted; order_lines admits up to 32 at a time


def order(values: View, indices: View, source: View, dim: int, descending: bool) -> None:
    """Sort stably along `dim`, keeping as many as the outputs hold. They do not overlap `source`."""
    if 0 in values.sizes:
        return
    device, schedule = source.device, source.device.schedule
    views = [with_last(view, dim) for view in (source, values, indices)]
    walk, length, wanted = over_lines(views), views[0].sizes[-1], views[1].sizes[-1]
    key, place = UINT64 if source.dtype.size == 8 else UINT32, UINT32 if length < 2**31 else INT64
    macros: Macros = {
        "T": source.dtype,
        "KEY": key,
        "KEY_NAME": scalar_name(key),
        "PLACE": place,
        "TILE": _TILE,
        "UNIT_STEP": schedule.is_cpu and views[0].strides[-1] == 1,
        **walk.macros,
        "STEPS": 0,  # unused, so not worth a kernel for each
    }

    def program(name: str, **more: int) -> cl.Kernel:
        return kernel(device, "sorting/sort.cl", name, **macros, **more)

    def line_of(length: int) -> Packed:
        steps = [view.strides[-1] for view in views]
        return _LINE.pack(length=length, wanted=wanted, flip=-descending, step=steps)

    lines, line = walk.at(*[view.offset for view in views]), line_of(length)
    buffers = [view.buffer for view in views]
    arguments: tuple[Argument, ...]
    if key is UINT32 and wanted <= _MOST_KEPT and length <= _SHORT_LINE:
        macros["KEPT"] = 2 if wanted <= 2 else _MOST_KEPT
        items = items_for(schedule, walk.count, length * _COST)
        device.launch(program("select_few"), items, lines, line, *buffers)
        return
    if schedule.is_cpu:
        room = ceil_div(min(length, 2 * wanted + _LEAST_ROOM), 16) * 16
        items = items_for(schedule, walk.count, length * _COST)
        items = ceil_div(walk.count, ceil_div(walk.count, items))  # an idle item needs no room
        keys, places = (scratch(device, [2 * room * items], dtype) for dtype in (key, place))
        arguments = (lines, line, *buffers, keys.buffer, places.buffer, *longs(room))
        device.launch(program("order_lines"), items, *arguments)
        return

    pairs: list[View] = []
    while True:
        width = min(1 << (length - 1).bit_length(), _TILE)
        kept = wanted if wanted <= _TILE // 2 else width
        kept_length = length // width * kept + min(length % width, kept)
        earlier, pairs = (
            pairs,
            [scratch(device, [walk.count * kept_length], dtype) for dtype in (key, place)],
        )
        tiles = ceil_div(walk.count * ceil_div(length, width) * width, _TILE)
        device.launch(
            program("order_tiles", AGAIN=bool(earlier)),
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
