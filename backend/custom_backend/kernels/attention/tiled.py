"""Launches attention on the gpu schedule: attention_tiled.cl, attention_group_decode.cl and split-KV."""

from collections.abc import Sequence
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
from custom_backend.kernels.matmul.partition import UNTILED_COST, launch_chunks, split_length
from custom_backend.kernels.matmul.tiles import Tiling, dot_tiling, tiling
from custom_backend.runtime.buffer import Argument
from custom_backend.runtime.device import Device
from custom_backend.runtime.sizes import cache_by_sizes
from custom_backend.view import View, scratch

_FILE = "attention/attention_tiled.cl"
_SPLITS = block("attention/attention_split_kv.cl", "Splits")
_PARTIAL_ACCS = 2  # as in attention_split_kv.cl
_MAX_LOCAL_BYTES = 32 << 10  # more would leave a compute unit room for too few groups


class _Config(NamedTuple):
    """The sizes of attention_tiled.cl."""

    tiles: Tiling
    block_m: int
    stage: int
    slice: int
    tables: int

    @property
    def macros(self) -> Macros:
        sizes = {
            "BLOCK_M": self.block_m,
            "STAGE": self.stage,
            "SLICE": self.slice,
            "TABLES": self.tables,
        }
        unused = ("TILE_ROWS", "TILE_COLUMNS", "DEPTH_UNIT")
        return {
            name: value for name, value in self.tiles.macros.items() if name not in unused
        } | sizes

    def local_bytes(self, word_bytes: int) -> int:
        tiles, block_m, stage, columns, tables = self
        spare = 16 // word_bytes
        lines = max(block_m + stage, columns) * (tiles.depth + spare)
        weights = tables * block_m * (stage // tiles.pack + spare)
        finished = (block_m if tiles.isa else max(tiles.schedule.group // 16, 1)) * columns
        words = (
            max(lines, tables * block_m * (stage + 1), finished)
            + weights
            + tiles.schedule.group
            + block_m
        )
        return words * word_bytes + 256  # each array is aligned

    def tasks(self, problem: Attention, owned: View, width: int) -> int:
        return problem.blocks(owned, self.block_m) * ceil_div(width, self.slice)


def forward(build: Build, problem: Attention, more: Sequence[Argument]) -> None:
    config = _config(problem, tables=1)
    program = build(_FILE, "forward", problem.macros | config.macros)
    tasks = config.tasks(problem, problem.query, problem.value.sizes[3])
    cost = config.block_m * (problem.query.sizes[3] + config.slice)
    _launch_split_kv(program, problem, tasks, config.stage, cost, more)


def decode(problem: Attention) -> None:
    macros = problem.macros | {"WIDTH": problem.width_class}
    program = problem.build("attention/attention_group_decode.cl", "group_decode", macros)
    query, cost = problem.query, UNTILED_COST * 2 * problem.width_class
    _launch_split_kv(program, problem, prod(query.sizes[:3]), query.device.schedule.group, cost, [])


def gradient(
    name: str, problem: Attention, results: Sequence[View], more: Sequence[Argument],
    grads: Sequence[View],
) -> None:  # fmt: skip
    config, query, key = _config(problem, tables=2), problem.query, problem.key
    program = problem.build(_FILE, name, problem.macros | config.macros)
    tasks = config.tasks(problem, results[0], max(result.sizes[3] for result in results))
    group_rows = query.sizes[1] // key.sizes[1] * query.sizes[2]
    others = key.sizes[2] if name == "query_gradient" else group_rows
    cost = 2 * config.block_m * (problem.width_class + config.slice) * others
    arguments = problem.arguments(grads)
    for count, chunk in launch_chunks(query.device.schedule, tasks, cost, query.dtype):
        query.device.launch(program, config.tiles.items(count), *arguments, chunk, *more)


def _launch_split_kv(
    program: cl.Kernel, problem: Attention, tasks: int, stage: int, cost: int,
    more: Sequence[Argument],
) -> None:  # fmt: skip
    """Each task takes `stage` keys at a time, and `cost` multiplications for each."""
    out, stats, keys = problem.out, problem.stats, problem.key.sizes[2]
    device, schedule = out.device, out.device.schedule
    # Splits for the sake of length alone would make memory grow as the square of the sequence.
    is_split = tasks < schedule.units and not problem.sequences
    length = split_length(schedule, tasks, keys) if is_split else keys
    length = ceil_div(length, stage) * stage
    count = ceil_div(keys, length)
    splits, partials = _SPLITS.pack(count=count, length=length), stats
    if count > 1:
        partials = scratch(
            device, (*out.sizes[:3], count, _PARTIAL_ACCS + out.sizes[3]), stats.dtype
        )
    arguments, tiles = problem.arguments(), tiling(device, out.dtype)
    for groups, chunk in launch_chunks(schedule, tasks * count, cost * length, out.dtype):
        items = tiles.items(groups)
        device.launch(program, items, *arguments, chunk, splits, partials.buffer, *more)
    if count > 1:
        macros: Macros = {"T": out.dtype, "MASK": out.dtype}
        device.launch(
            problem.build("attention/attention_split_kv.cl", "combine_splits", macros),
            work_items(schedule, out.numel),
            problem.params(),
            splits,
            *(view.buffer for view in (partials, out, stats)),
        )


def _config(problem: Attention, tables: int) -> _Config:
    device, dtype = problem.query.device, problem.query.dtype
    choices = (dot_tiling(device, dtype), dot_tiling(device, dtype, allow_pairs=False))
    widest = min(problem.width_class, device.schedule.sizes.attention_slice)
    return _largest_config(device, choices, dtype, widest, tables)


@cache_by_sizes(256)
def _largest_config(
    device: Device, choices: tuple[Tiling, ...], dtype: DType, widest: int, tables: int
) -> _Config:
    """The largest tiles that fit local memory. Each work-item has up to 32 words of accumulators for each result."""
    word_bytes, room = dtype.widened.size, device.info.handle.local_mem_size
    block_m = max(choices[0].schedule.group // word_bytes, 1)
    for tiles, columns, stage in product(choices, (widest, 64), (64 // tables, 32, 16)):
        config = _Config(tiles._replace(depth=64 // word_bytes), block_m, stage, columns, tables)
        is_whole = stage >= 16 * tiles.pack  # patches of group_tile.cl
        if is_whole and config.local_bytes(word_bytes) <= min(room, _MAX_LOCAL_BYTES):
            return config
    raise UnsupportedError(f"{device.info.name} has too little local memory for attention.")
