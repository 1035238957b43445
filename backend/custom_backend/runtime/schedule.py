"""How a device's kernels divide their work."""

import os
import threading
from typing import NamedTuple

from custom_backend.errors import DeviceError
from custom_backend.runtime import ranks, tuning
from custom_backend.runtime.discovery import DeviceInfo


class _ThisThread(threading.local):
    largest_group = 0  # set while an op runs whose kernel needs smaller groups than the device's


this_thread = _ThisThread()


class Schedule(NamedTuple):
    """`cpu`: a few work-items loop over long runs. `gpu`: neighbouring items take neighbours."""

    name: str
    units: int  # cores, or multiprocessors
    sizes: tuning.Sizes

    @property
    def group(self) -> int:
        return self.sizes.group

    @property
    def chunks(self) -> int:
        """Into how many a large piece of work is cut."""
        return self.units * self.sizes.chunks_per_unit

    @property
    def is_cpu(self) -> bool:
        return self.name == "cpu"


def choose(info: DeviceInfo) -> Schedule:
    name = os.environ.get("TORCH_CUSTOM_SCHEDULE", "").strip().lower()
    name = name or ("cpu" if info.is_native_cpu else "gpu")
    if name not in ("cpu", "gpu"):
        raise DeviceError(f"TORCH_CUSTOM_SCHEDULE must be cpu or gpu, not {name!r}.")
    units = info.compute_units
    if info.kind == "cpu":
        units = min(units, len(ranks.own_cores()))
    return Schedule(name, units, tuning.current(info, name))
