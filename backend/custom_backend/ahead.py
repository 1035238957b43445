"""Builds the kernels that most programs start with, on the cores that the first import's C++ build leaves idle.

common_kernels.json lists them, and .ci/record-kernels writes that. An entry that is out of date only wastes a build.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from custom_backend.dtypes import BY_NAME, DType
from custom_backend.errors import DeviceError
from custom_backend.kernels.core import library
from custom_backend.kernels.matmul.tiles import tiling
from custom_backend.runtime import devices, ranks
from custom_backend.runtime.device import Device

LIST = Path(__file__).with_name("common_kernels.json")
_MOST_PROCESSES = 4


@contextmanager
def building() -> Iterator[None]:
    """The processes end with the block, and the cache keeps what they have finished."""
    count = min(len(ranks.own_cores()) - 1, _MOST_PROCESSES)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with ExitStack() as stack:
        for number in range(count):
            command = [sys.executable, "-m", __name__, str(number), str(count)]
            child = subprocess.Popen(
                command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            stack.enter_context(child)
            stack.callback(child.kill)
        yield


def entry_of(file: str, name: str, macros: library.Macros) -> list[Any]:
    return [
        file,
        name,
        {key: [str(value)] if isinstance(value, DType) else value for key, value in macros.items()},
    ]


def listed(device: Device) -> Iterator[tuple[str, str, library.Macros]]:
    """Tiles follow the processor, so those of this device replace the recorded ones."""
    for file, name, recorded in json.loads(LIST.read_text(encoding="utf-8"))[device.schedule.name]:
        macros: Any = {
            key: BY_NAME[value[0]] if isinstance(value, list) else value
            for key, value in recorded.items()
        }
        yield (
            file,
            name,
            macros | (tiling(device, macros["T"]).macros if "TILE_ROWS" in macros else {}),
        )


def _build_share(number: int, count: int) -> None:
    device = devices.get(0)
    for file, name, macros in list(listed(device))[number::count]:
        with suppress(DeviceError, OSError, NotImplementedError):
            library.kernel(device, file, name, **macros)


if __name__ == "__main__":
    _build_share(*map(int, sys.argv[1:]))
