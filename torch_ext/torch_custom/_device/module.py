"""`torch.custom`: the device's functions, under the names that `torch.cuda` gives them."""

import secrets
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import OutOfMemoryError

from custom_backend.kernels.core import bounds
from custom_backend.runtime import devices
from torch_custom._compat import private
from torch_custom._device import amp, callbacks, nvtx, op_watch, step_guard
from torch_custom._device.graphed import make_graphed_callables
from torch_custom._device.graphs import Graph, graph, graph_pool_handle, is_current_stream_capturing
from torch_custom._shim import library as shim

__all__ = [
    "Event",
    "Graph",
    "OutOfMemoryError",
    "Stream",
    "amp",
    "bounds_check",
    "current_device",
    "current_stream",
    "default_generators",
    "default_stream",
    "device",
    "device_count",
    "device_of",
    "empty_cache",
    "get_amp_supported_dtype",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "get_rng_state",
    "get_rng_state_all",
    "graph",
    "graph_pool_handle",
    "init",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_current_stream_capturing",
    "is_initialized",
    "make_graphed_callables",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "memory_summary",
    "nvtx",
    "reset_accumulated_memory_stats",
    "reset_peak_memory_stats",
    "seed",
    "seed_all",
    "set_device",
    "set_per_process_memory_fraction",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "stream",
    "synchronize",
]
_HOOKS = ["_initialized", "_is_in_bad_fork", "_lazy_init"]  # private names that PyTorch looks for

# Checkpointing saves the generator's state only if this is set. Reading that state opens no device.
_initialized = True

_Device = torch.device | str | int | None


def index_of(device: _Device) -> int:
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != "custom":
            raise ValueError(f"Expected a custom device, but got: {device}")
        device = device.index
    index = current_device() if device is None or device < 0 else device
    devices.describe(index)
    return index


def bounds_check(mode: Literal["immediate", "deferred"]) -> AbstractContextManager[None]:
    """Choose, for the whole process, when a bad index raises.

    "immediate" raises at the call, for one small download an op. "deferred" downloads nothing,
    and raises at the next download or synchronize, or on leaving the block. Until then, no
    optimizer's step changes anything.
    """
    if mode == "deferred":
        step_guard.watch_optimizers()
    return bounds.mode(mode)


def is_available() -> bool:
    return device_count() > 0


def device_count() -> int:
    return callbacks.count_devices()


def is_initialized() -> bool:
    return bool(devices.opened())


def _lazy_init() -> None:
    devices.available()
    op_watch.start()


def init() -> None:
    devices.get(current_device())


def _is_in_bad_fork() -> bool:
    return devices.in_bad_fork()


def current_device() -> int:
    return torch.accelerator.current_device_index()


def set_device(device: _Device) -> None:
    torch.accelerator.set_device_index(index_of(device))


@contextmanager
def device(device: _Device) -> Iterator[None]:
    """Make `device` the current one inside the block."""
    before = current_device()
    set_device(device)
    try:
        yield
    finally:
        set_device(before)


def device_of(obj: torch.Tensor | torch.UntypedStorage) -> AbstractContextManager[None]:
    return device(obj.device) if obj.device.type == "custom" else nullcontext()


@dataclass(frozen=True)
class _DeviceProperties:
    name: str
    runtime: str
    type: str
    driver_version: str
    total_memory: int
    max_allocation: int
    multi_processor_count: int
    has_float64: bool
    major, minor = 8, 0  # CUDA's first capability with bfloat16, which programs ask it about


def get_device_properties(device: _Device = None) -> _DeviceProperties:
    info = devices.describe(index_of(device))
    return _DeviceProperties(
        name=info.name,
        runtime=info.runtime,
        type=info.kind,
        driver_version=info.driver_version,
        total_memory=info.total_memory,
        max_allocation=info.largest_buffer,
        multi_processor_count=info.compute_units,
        has_float64=info.has_float64,
    )


def get_device_name(device: _Device = None) -> str:
    return get_device_properties(device).name


def get_device_capability(device: _Device = None) -> tuple[int, int]:
    properties = get_device_properties(device)
    return properties.major, properties.minor


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """bfloat16 is stored as such, and computed in float32."""
    return including_emulation


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def synchronize(device: _Device = None) -> None:
    callbacks.synchronize(index_of(device))


class Stream(torch.Stream):
    """An alias of the device's one in-order queue."""

    def __new__(cls, device: _Device = None, priority: int = 0) -> "Stream":
        where = torch.device("custom", index_of(device))
        return super().__new__(cls, where, priority=priority)


class _EventType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Event) and instance.device.type == "custom"


class Event(metaclass=_EventType):
    """Makes a plain `torch.Event`, whose `elapsed_time` refuses subclasses."""

    def __new__(  # type: ignore[misc]
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> torch.Event:
        if interprocess:
            raise NotImplementedError("Events of the custom device cannot cross processes.")
        return torch.Event("custom", enable_timing=enable_timing)


def current_stream(device: _Device = None) -> torch.Stream:
    return torch.accelerator.current_stream(index_of(device))


def default_stream(device: _Device = None) -> torch.Stream:
    now = current_stream(device)
    return torch.Stream(stream_id=0, device_index=now.device_index, device_type=now.device_type)


def set_stream(stream: torch.Stream) -> None:
    torch.accelerator.set_stream(stream)


def stream(stream: torch.Stream | None) -> AbstractContextManager[Any]:
    return nullcontext() if stream is None else stream


def empty_cache() -> None:
    torch.accelerator.empty_cache()


def memory_stats(device: _Device = None) -> dict[str, Any]:
    return torch.accelerator.memory_stats(index_of(device))


def memory_allocated(device: _Device = None) -> int:
    return torch.accelerator.memory_allocated(index_of(device))


def max_memory_allocated(device: _Device = None) -> int:
    return torch.accelerator.max_memory_allocated(index_of(device))


def memory_reserved(device: _Device = None) -> int:
    return torch.accelerator.memory_reserved(index_of(device))


def max_memory_reserved(device: _Device = None) -> int:
    return torch.accelerator.max_memory_reserved(index_of(device))


def memory_summary(device: _Device = None, abbreviated: bool = False) -> str:
    """A table of the allocator's bytes, which is always short."""
    rows = (
        ("Allocated", memory_allocated(device), max_memory_allocated(device)),
        ("Reserved", memory_reserved(device), max_memory_reserved(device)),
    )
    lines = [f"{f'custom:{index_of(device)}':<10}{'bytes now':>18}{'at the peak':>18}"]
    return "\n".join(lines + [f"{name:<10}{now:>18,}{peak:>18,}" for name, now, peak in rows])


def reset_peak_memory_stats(device: _Device = None) -> None:
    if private.is_allocator_initialized():
        torch.accelerator.reset_peak_memory_stats(index_of(device))


def reset_accumulated_memory_stats(device: _Device = None) -> None:
    if private.is_allocator_initialized():
        torch.accelerator.reset_accumulated_memory_stats(index_of(device))


def mem_get_info(device: _Device = None) -> tuple[int, int]:
    """The bytes left of this process's budget, and the device's total."""
    return torch.accelerator.get_memory_info(index_of(device))


def set_per_process_memory_fraction(fraction: float, device: _Device = None) -> None:
    """Set the allocator's budget, as a share of the device's total memory."""
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    shim.set_memory_fraction(index_of(device), fraction)


def _generator(device: _Device = None) -> torch.Generator:
    return shim.default_generator(index_of(device))


class _DefaultGenerators:
    """A sequence that asks for the devices only once it is used."""

    def __len__(self) -> int:
        return device_count()

    def __getitem__(self, index: int) -> torch.Generator:
        return _generator(range(len(self))[index])


default_generators = _DefaultGenerators()


def manual_seed(seed: int) -> None:
    _generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    shim.seed_all(int(seed))


def seed() -> None:
    _generator().seed()


def seed_all() -> None:
    manual_seed_all(secrets.randbits(64))


def initial_seed() -> int:
    return _generator().initial_seed()


def get_rng_state(device: _Device = "custom") -> torch.Tensor:
    return _generator(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: _Device = "custom") -> None:
    _generator(device).set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
