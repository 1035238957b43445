"""Describes the devices, and the GPUs that are not among them."""

import torch

from custom_backend.errors import DeviceError
from custom_backend.runtime import devices, missing, schedule, tuning
from custom_backend.runtime.discovery import DeviceInfo
from torch_custom import __version__


def versions() -> str:
    return f"torch-custom {__version__}, torch {torch.__version__}"


def every_device() -> list[str]:
    """If there is none, raises DeviceError with what to install."""
    try:
        found = devices.available()
    except DeviceError as error:
        raise DeviceError("\n".join([str(error), *missing.about_gpus([])])) from None
    lines = [line for index, info in enumerate(found) for line in _described(index, info)]
    return lines + missing.about_gpus([info.vendor for info in found if info.kind == "gpu"])


def _described(index: int, info: DeviceInfo) -> list[str]:
    chosen = schedule.choose(info)
    is_tuned = chosen.sizes != tuning.usual(info, chosen.name)
    return [
        f"custom:{index}  {info.name}",
        f"  runtime {info.runtime} ({info.platform}, driver {info.driver_version})",
        f"  {info.kind}, {info.compute_units} compute units, {chosen.name} schedule, "
        f"{info.total_memory / 2**30:.1f} GiB, {'with' if info.has_float64 else 'without'} float64",
        f"  float32 {'keeps' if info.keeps_subnormals else 'may flush'} subnormals, "
        f"{'has' if info.has_fma else 'lacks'} fma, and divides "
        + ("exactly" if info.rounds_division else "roughly, which kernels correct"),
        f"  {'its own' if is_tuned else 'the usual'} sizes: "
        + ", ".join(f"{name} {value}" for name, value in chosen.sizes._asdict().items()),
    ]
