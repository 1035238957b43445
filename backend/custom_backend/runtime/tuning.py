"""The sizes of groups and tiles: one row for each kind of device, and what `torch-custom tune` found."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from custom_backend.runtime import processor, programs
from custom_backend.runtime.discovery import DeviceInfo

_SMALLEST_CACHE, _LARGEST_CACHE = 256 << 10, 1536 << 10  # tiles lie on a worker's stack
_INTEL = 0x8086


class Sizes(NamedTuple):
    """Tiles are counted in 32-bit words."""

    group: int  # work-items in a work-group, a power of two
    chunks_per_unit: int  # more even out units that start late, and fewer cost less to start
    groups_per_unit: int  # the most, where items stride over elements
    tile_rows: int  # of a GEMM. On the gpu schedule, rows and columns are for each work-item
    tile_columns: int
    tile_depth: int
    attention_stage: int  # keys at once on the cpu schedule, a multiple of the micro-kernel's MR
    attention_slice: int = (
        128  # columns of a head whose accumulators a group holds, on the gpu schedule
    )


def fitted_to(cache_bytes: int) -> tuple[int, int, int]:
    """Rows, columns and depth. A block of B and the accumulators take 3/8 of the cache each."""
    words = min(max(cache_bytes, _SMALLEST_CACHE), _LARGEST_CACHE) * 3 // 8 // 4
    columns = round((words / 1.5) ** 0.5 / 64) * 64
    return words // columns // 48 * 48, columns, words // columns // 64 * 64


def usual(info: DeviceInfo, schedule: str) -> Sizes:
    if schedule == "gpu":
        sizes = Sizes(128, 8, 256, 8, 4, 16, 96)
        if info.kind == "gpu" and info.vendor == _INTEL:  # whose items have half the registers
            sizes = sizes._replace(attention_slice=64)
        return sizes._replace(group=min(sizes.group, _largest_group(info)))
    if info.is_native_cpu:
        return Sizes(1, 8, 256, *fitted_to(processor.core_cache_bytes()), 96)
    return Sizes(1, 8, 256, 48, 0, 64, 96)  # private memory is small: one micro-kernel across


_CANDIDATES = {
    "cpu": {
        "tile_depth": (128, 192, 256, 320, 384, 512),
        "tile_columns": (128, 192, 256, 384, 512),
        "tile_rows": (96, 192, 288, 384, 576, 768),
        "attention_stage": (48, 96, 144, 192),
        "chunks_per_unit": (1, 2, 4, 8, 16),
    },
    "gpu": {
        "group": (32, 64, 128, 256),
        "tile_rows": (4, 8),
        "tile_depth": (8, 16, 32),
        "attention_slice": (64, 128),
        "groups_per_unit": (16, 64, 256, 1024),
        "chunks_per_unit": (2, 8, 32),
    },
}


def tunable(info: DeviceInfo, schedule: str) -> list[str]:
    return [] if schedule == "cpu" and not info.is_native_cpu else list(_CANDIDATES[schedule])


def candidates(info: DeviceInfo, schedule: str, sizes: Sizes, name: str) -> Iterator[Sizes]:
    """Those that differ from `sizes` in that field alone, and that the device has room for."""
    for value in _CANDIDATES[schedule][name]:
        candidate = sizes._replace(**{name: value})
        words = (candidate.tile_rows + candidate.tile_depth) * candidate.tile_columns
        if (
            candidate != sizes
            and candidate.group <= _largest_group(info)
            and 4 * words <= _LARGEST_CACHE * 3 // 4
        ):
            yield candidate


def current(info: DeviceInfo, schedule: str) -> Sizes:
    """A stored row counts only while the usual one, from which it was found, stays as it is."""
    sizes = usual(info, schedule)
    stored = programs.load(programs.cache_path(info, "sizes", schedule, sizes))
    return Sizes(*json.loads(stored)) if stored else sizes


def keep(info: DeviceInfo, schedule: str, sizes: Sizes) -> bool:
    """For later processes. False if the cache cannot be written."""
    path = programs.cache_path(info, "sizes", schedule, usual(info, schedule))
    programs.store(path, json.dumps(sizes).encode())
    return current(info, schedule) == sizes


def _largest_group(info: DeviceInfo) -> int:
    return 1 << info.handle.max_work_group_size.bit_length() - 1
