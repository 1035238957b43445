"""How a device's kernels divide their work."""

import os
from typing import NamedTuple

from custom_backend.errors import DeviceError
from custom_backend.runtime import ranks
from custom_backend.runtime.discovery import DeviceInfo

_GPU_GROUP = 128


class Schedule(NamedTuple):
    """`cpu`: a few work-items loop over long runs. `gpu`: neighbouring items take neighbours."""

    name: str
    group: int  # work-items in a work-group, a power of two
    units: int  # cores, or multiprocessors

    @property
    def is_cpu(self) -> bool:
        return self.name == "cpu"


def choose(info: DeviceInfo) -> Schedule:
    name = os.environ.get("TORCH_CUSTOM_SCHEDULE", "").strip().lower()
    name = name or ("cpu" if info.kind == "cpu" else "gpu")
    if name not in ("cpu", "gpu"):
        raise DeviceError(f"TORCH_CUSTOM_SCHEDULE must be cpu or gpu, not {name!r}.")
    units = info.compute_units
    if info.kind == "cpu":
        units = min(units, len(ranks.own_cores()))
    largest = min(_GPU_GROUP, info.handle.max_work_group_size)
    return Schedule(name, 1 if name == "cpu" else 1 << largest.bit_length() - 1, units)
