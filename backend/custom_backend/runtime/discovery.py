"""Finds OpenCL devices and puts them in order, without opening any."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pyopencl as cl

from custom_backend.errors import DeviceError
from custom_backend.runtime import loader, ranks
from custom_backend.runtime.signals import handlers_preserved

_INSTALL_A_RUNTIME = (
    "For a GPU, install its vendor's OpenCL driver. For the CPU, run "
    "`pip install intel-opencl-rt intel-cmplr-lib-rt` (x86-64) or install PoCL "
    "(`apt install pocl-opencl-icd`)."
)

# A part of the platform's name, and the short name that TORCH_CUSTOM_DEVICES takes.
_RUNTIMES = {
    "portable computing language": "pocl",
    "oclgrind": "oclgrind",
    "intel": "intel",
    "nvidia": "nvidia",
    "amd": "amd",
    "rusticl": "rusticl",
}
_MOST_RANKS = 60  # the shim has room for 64 devices
_GPU_RUNTIME_RANKS = {"rusticl": 1, "pocl": 2, "clover": 3}  # after a vendor's own
_CPU_PREFERENCE = {"intel": 0, "pocl": 1}


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    runtime: str
    kind: str  # gpu, cpu or other
    platform: str
    driver_version: str
    compute_units: int
    total_memory: int
    largest_buffer: int
    has_float64: bool
    handle: cl.Device = field(repr=False, compare=False)
    vendor: int = 0
    is_discrete: bool = False  # with memory of its own
    megahertz: int = 0
    # Of float32. A processor has all three, whatever its runtime reports.
    rounds_division: bool = True
    has_fma: bool = True
    keeps_subnormals: bool = True

    @property
    def is_native_cpu(self) -> bool:
        """Rusticl's CPU device imitates a GPU, and aborts on Clang's builtins for processors."""
        return self.kind == "cpu" and self.runtime != "rusticl"

    @property
    def native_floats(self) -> int:
        """In one of a processor's vector registers."""
        return min(max(self.handle.native_vector_width_float, 4), 16)


def discover() -> list[DeviceInfo]:
    """The devices in `custom:N` order. Raises DeviceError if there are none."""
    with ranks.on_own_cores(), handlers_preserved(), loader.starting() as problems:
        found = list(_enumerate())
    if not found:
        raise DeviceError(
            " ".join(["No OpenCL device was found.", *(problems or [_INSTALL_A_RUNTIME])])
        )
    try:
        chosen = select(found, os.environ.get("TORCH_CUSTOM_DEVICES", ""))
    except DeviceError as error:
        raise DeviceError(" ".join([str(error), *problems])) from None
    if problems and chosen[0].kind != "gpu":
        warnings.warn(" ".join([*problems, f"Using {chosen[0].platform}."]), stacklevel=2)
    return one_for_each(chosen, ranks.local_ranks())


def one_for_each(chosen: list[DeviceInfo], local_ranks: int) -> list[DeviceInfo]:
    """Repeat devices until `custom:LOCAL_RANK` exists. While there is a GPU, no rank gets a CPU."""
    best = [info for info in chosen if info.kind == "gpu"] or chosen
    if local_ranks <= len(best):
        return chosen
    shared = [best[rank % len(best)] for rank in range(min(local_ranks, _MOST_RANKS))]
    return shared + [info for info in chosen if info not in best]


def select(found: Sequence[DeviceInfo], request: str) -> list[DeviceInfo]:
    """The devices that `request` names; by default every GPU, fastest first, or else one CPU runtime.

    Libraries spread work over all devices as equals, so a CPU is not listed beside a GPU.
    """
    words = [word for part in request.lower().split(",") if (word := part.strip())]
    if not words:
        cpus = [info for info in found if info.kind == "cpu"]
        cpus.sort(key=lambda info: _CPU_PREFERENCE.get(info.runtime, len(_CPU_PREFERENCE)))
        return _best_gpus(found) or cpus[:1] or list(found[:1])
    chosen: dict[int, DeviceInfo] = {}
    for word in words:
        # PoCL names its device after the processor, so "intel" must not match device names.
        if word in ("gpu", "cpu", *_RUNTIMES.values()):
            matches = [info for info in found if word in (info.runtime, info.kind)]
        else:
            matches = [info for info in found if word in f"{info.platform} {info.name}".lower()]
        if not matches:
            present = "; ".join(f"{info.runtime} ({info.name})" for info in found)
            raise DeviceError(
                f"TORCH_CUSTOM_DEVICES names {word!r}, which matches no OpenCL device. "
                f"Install that runtime, or choose from: {present}."
            )
        chosen.update((id(info), info) for info in matches)
    return list(chosen.values())


def _best_gpus(found: Sequence[DeviceInfo]) -> list[DeviceInfo]:
    """Several runtimes may list one card, so each vendor's cards come from its best runtime alone."""

    def rank(info: DeviceInfo) -> int:
        return _GPU_RUNTIME_RANKS.get(info.runtime, 0)

    gpus = [info for info in found if info.kind == "gpu"]
    kept = [
        info
        for info in gpus
        if all(rank(info) <= rank(gpu) for gpu in gpus if gpu.vendor == info.vendor)
    ]
    # Compute units differ between vendors, so their rate only breaks ties.
    return sorted(
        kept, key=lambda info: (not info.is_discrete, -info.compute_units * info.megahertz)
    )


def _enumerate() -> Iterator[DeviceInfo]:
    seen = set()
    for platform in loader.platforms():
        if "fpga emulation" in platform.name.lower():
            continue
        with suppress(cl.Error):  # a driver without its hardware
            usable = [
                handle
                for handle in platform.get_devices()
                if handle.available and _is_recent(handle)
            ]
            # The embedded runtime may also be installed system-wide, but Intel gives an integrated
            # GPU and a card two platforms of one name.
            identity = (platform.name, *(handle.name for handle in usable))
            if identity not in seen:
                seen.add(identity)
                yield from (_describe(platform, handle) for handle in usable)


def _is_recent(device: cl.Device) -> bool:
    """Its version reads "OpenCL C 1.2", and then whatever its vendor adds."""
    return not device.opencl_c_version.startswith(("OpenCL C 1.0", "OpenCL C 1.1"))


def _describe(platform: cl.Platform, device: cl.Device) -> DeviceInfo:
    lowered = platform.name.lower()
    runtime = next((short for part, short in _RUNTIMES.items() if part in lowered), lowered)
    # A simulator claims every type at once.
    kinds = {int(cl.device_type.GPU): "gpu", int(cl.device_type.CPU): "cpu"}
    kind = kinds.get(device.type & (cl.device_type.GPU | cl.device_type.CPU), "other")
    total = device.global_mem_size
    if kind == "cpu":  # leave some for the rest of the program
        total = min(total, _host_memory() * 4 // 5 // ranks.local_ranks())
    elif kind == "gpu":  # and for the driver, which keeps kernels' private memory there
        total -= total // 20
    has = -1 if kind == "cpu" else device.single_fp_config
    return DeviceInfo(
        name=device.name.strip(),
        runtime=runtime,
        kind=kind,
        platform=platform.name,
        driver_version=device.driver_version,
        compute_units=device.max_compute_units,
        total_memory=total,
        largest_buffer=device.max_mem_alloc_size,
        has_float64="cl_khr_fp64" in device.extensions.split(),
        handle=device,
        vendor=device.vendor_id,
        is_discrete=not device.host_unified_memory,
        megahertz=device.max_clock_frequency,
        rounds_division=bool(has & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
        has_fma=bool(has & cl.device_fp_config.FMA),
        keeps_subnormals=bool(has & cl.device_fp_config.DENORM),
    )


def _host_memory() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # no such controller, or "max"
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)
