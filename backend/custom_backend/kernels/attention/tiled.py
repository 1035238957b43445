"""Launches attention on the gpu schedule: attention_tiled.cl, attention_group_decode.cl and their parts."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

import pyopencl as cl

from custom_backend.dtypes import DType
from custom_backend.errors import UnsupportedError
from custom_backend.kernels.attention.operands import Attention, Build
from custom_backend.kernels.core.library import Macros
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import ceil_div, work_items
from custom_backend.kernels.matmul.partition import UNTILED_COST, split_length, launch_chunks
from custom_backend.kernels.matmul.tiles import Tiling, dot_tiling, tiling
from custom_backend.runtime.buffer import Argument
from custom_backend.runtime.device import Device
from custom_backend.view import View, scratch

_FILE = "attention/attention_tiled.cl"
_PARTS = block("attention/attention_parts.cl", "Parts")
_PART_TOTALS = 2  # as in attention_parts.cl
_MOST_LOCAL_BYTES = 32 << 10  # more would leave a compute unit room for too few groups


class _Cut(NamedTuple):
    """The sizes of attention_tiled.cl."""

    tiles: Tiling
    own: int
    stage: int
    slice: int
    tables: int

    @property
    def macros(self) -> Macros:
        sizes = {"OWN": self.own, "STAGE": self.stage, "SLICE": self.slice, "TABLES": self.tables}
        unused = ("TILE_ROWS", "TILE_COLUMNS", "DEPTH_UNIT")
        return {name: one for name, one in self.tiles.macros.items() if name not in unused} | sizes

    def local_bytes(self, word_bytes: int) -> int:
        tiles, own, stage, columns, tables = self
        spare = 16 // word_bytes
        lines = max(own + stage, columns) * (tiles.depth + spare)
        weights = tables * own * (stage // tiles.pack + spare)
        finished = (own if tiles.isa else max(tiles.schedule.group // 16, 1)) * columns
        words = (
            max(lines, tables * own * (stage + 1), finished) + weights + tiles.schedule.group + own
        )
        return words * word_bytes + 256  # each array is aligned

    def tasks(self, own: View, width: int) -> int:
        batch, heads, rows, _ = own.sizes
        return batch * heads * ceil_div(rows, self.own) * ceil_div(width, self.slice)


def forward(build: Build, problem: Attention, more: Sequence[Argument]) -> None:
    cut = _cut(problem, tables=1)
    program = build(_FILE, "forward", problem.macros | cut.macros)
    tasks = cut.tasks(problem.query, problem.value.sizes[3])
    cost = cut.own * (problem.query.sizes[3] + cut.slice)
    _launch_in_parts(program, problem, tasks, cut.stage, cost, more)


def decode(problem: Attention) -> None:
    macros = problem.macros | {"WIDTH": problem.width_class}
    program = problem.build("attention/attention_group_decode.cl", "group_decode", macros)
    query, cost = problem.query, UNTILED_COST * 2 * problem.width_class
    _launch_in_parts(program, problem, prod(query.sizes[:3]), query.device.schedule.group, cost, [])


def gradient(
    name: str, problem: Attention, results: Sequence[View], more: Sequence[Argument],
    grads: Sequence[View],
) -> None:  # fmt: skip
    cut, query, key = _cut(problem, tables=2), problem.query, problem.key
    program = problem.build(_FILE, name, problem.macros | cut.macros)
    tasks = cut.tasks(results[0], max(one.sizes[3] for one in results))
    sharers = query.sizes[1] // key.sizes[1] * query.sizes[2]
    others = key.sizes[2] if name == "query_gradient" else sharers
    cost = 2 * cut.own * (problem.width_class + cut.slice) * others
    arguments = problem.arguments(grads)
    for count, chunk in launch_chunks(query.device.schedule, tasks, cost, query.dtype):
        query.device.launch(program, cut.tiles.items(count), *arguments, chunk, *more)


def _launch_in_parts(
    program: cl.Kernel, problem: Attention, tasks: int, stage: int, cost: int,
    more: Sequence[Argument],
) -> None:  # fmt: skip
    """Each task takes `stage` keys at a time, and `cost` multiplications for each."""
    out, norms, keys = problem.out, problem.norms, problem.key.sizes[2]
    device, schedule = out.device, out.device.schedule
    # Parts for the sake of length alone would make memory grow as the square of the sequence.
    length = split_length(schedule, tasks, keys) if tasks < schedule.units else keys
    length = ceil_div(length, stage) * stage
    count = ceil_div(keys, length)
    parts, partials = _PARTS.pack(count=count, length=length), norms
    if count > 1:
        partials = scratch(
            device, (*out.sizes[:3], count, _PART_TOTALS + out.sizes[3]), norms.dtype
        )
    arguments, tiles = problem.arguments(), tiling(device, out.dtype)
    for groups, chunk in launch_chunks(schedule, tasks * count, cost * length, out.dtype):
        items = tiles.items(groups)
        device.launch(program, items, *arguments, chunk, parts, partials.buffer, *more)
    if count > 1:
        macros: Macros = {"T": out.dtype, "MASK": out.dtype}
        device.launch(
            problem.build("attention/attention_parts.cl", "join_parts", macros),
            work_items(schedule, out.numel),
            problem.params(),
            parts,
            *(view.buffer for view in (partials, out, norms)),
        )


def _cut(problem: Attention, tables: int) -> _Cut:
    device, dtype = problem.query.device, problem.query.dtype
    choices = (dot_tiling(device, dtype), dot_tiling(device, dtype, allow_pairs=False))
    widest = min(problem.width_class, device.schedule.sizes.attention_slice)
    return _largest_cut(device, choices, dtype, widest, tables)


@lru_cache(maxsize=256)
def _largest_cut(
    device: Device, choices: tuple[Tiling, ...], dtype: DType, widest: int, tables: int
) -> _Cut:
    """That local memory has room for. Each item holds up to 32 words of totals for each table."""
    word_bytes, room = dtype.widened.size, device.info.handle.local_mem_size
    own = max(choices[0].schedule.group // word_bytes, 1)
    for tiles, columns, stage in product(choices, (widest, 64), (64 // tables, 32, 16)):
        cut = _Cut(tiles._replace(depth=64 // word_bytes), own, stage, columns, tables)
        is_whole = stage >= 16 * tiles.pack  # patches of group_tile.cl
        if is_whole and cut.local_bytes(word_bytes) <= min(room, _MOST_LOCAL_BYTES):
            return cut
    raise UnsupportedError(f"{device.info.name} has too little local memory for attention.")
