"""Launches attention on the gpu schedule: attention_tiled.cl and attention_group_decode.cl."""

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import NamedTuple

import pyopencl as cl

from custom_backend.dtypes import DType
from custom_backend.errors import UnsupportedError
from custom_backend.kernels.attention.operands import Attention, Build
from custom_backend.kernels.attention.split_kv import GPU_DECODE_SPLIT, in_splits
from custom_backend.kernels.core.library import Macros
from custom_backend.kernels.core.walk import ceil_div
from custom_backend.kernels.matmul.partition import UNTILED_COST, launch_chunks, split_length
from custom_backend.kernels.matmul.tiles import Tiling, dot_tiling, tiling
from custom_backend.runtime.buffer import Argument
from custom_backend.runtime.device import Device
from custom_backend.runtime.sizes import cache_by_sizes
from custom_backend.view import View

_FILE = "attention/attention_tiled.cl"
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
    schedule, keys = problem.query.device.schedule, problem.key.sizes[2]
    # Splits for the sake of length alone would make memory grow as the square of the sequence.
    is_split = tasks < schedule.units and not problem.sequences
    length = split_length(schedule, tasks, keys) if is_split else keys
    _launch_split_kv(
        program, problem, tasks, ceil_div(length, config.stage) * config.stage, cost, more
    )


def decode(problem: Attention) -> None:
    macros = problem.macros | {"WIDTH": problem.width_class}
    program = problem.build("attention/attention_group_decode.cl", "group_decode", macros)
    query, cost = problem.query, UNTILED_COST * 2 * problem.width_class
    _launch_split_kv(program, problem, prod(query.sizes[:3]), GPU_DECODE_SPLIT, cost, [])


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
    program: cl.Kernel, problem: Attention, tasks: int, length: int, cost: int,
    more: Sequence[Argument],
) -> None:  # fmt: skip
    """Each task takes `length` keys, and `cost` multiplications for each."""
    device, dtype = problem.out.device, problem.out.dtype
    arguments, tiles = problem.arguments(), tiling(device, dtype)

    def launch(count: int, splits: list[Argument]) -> None:
        for groups, chunk in launch_chunks(device.schedule, tasks * count, cost * length, dtype):
            device.launch(program, tiles.items(groups), *arguments, chunk, *splits, *more)

    in_splits(problem, length, launch)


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
