"""Why a machine's GPU is not among the devices, and what would mend that."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from custom_backend.runtime import loader

_DISPLAY_CLASS = "0x03"  # of PCI


class _Vendor(NamedTuple):
    name: str
    drivers: tuple[str, ...]  # the kernel's, that OpenCL can work with
    icd_words: tuple[str, ...]  # one is in the name of its runtime's .icd file
    runtime: str


_VENDORS = {
    0x10DE: _Vendor("NVIDIA", ("nvidia",), ("nvidia",), "NVIDIA's (Debian: nvidia-opencl-icd)"),
    0x1002: _Vendor(
        "AMD", ("amdgpu",), ("amd", "rusticl"), "ROCm's, or Mesa's (Debian: mesa-opencl-icd)"
    ),
    0x8086: _Vendor(
        "Intel", ("i915", "xe"), ("intel", "rusticl"), "Intel's (Debian: intel-opencl-icd)"
    ),
}


def about_gpus(served: Collection[int], root: Path = Path("/")) -> list[str]:
    """A sentence for each card whose vendor is not among those `served`."""
    cards = [
        (int((card / "vendor").read_text(), 16), card)
        for card in sorted(root.glob("sys/bus/pci/devices/*"))
        if (card / "class").read_text().startswith(_DISPLAY_CLASS)
    ]
    known = [(number, card) for number, card in cards if number in _VENDORS]
    if not known and not served:
        return ["No GPU of AMD, Intel or NVIDIA is attached to this machine."]
    return [
        f"The {_VENDORS[number].name} GPU at {card.name} is not listed: {_cause(number, card, root)}"
        for number, card in known
        if number not in served
    ]


def _cause(number: int, card: Path, root: Path) -> str:
    vendor, library = _VENDORS[number], loader.VENDOR_LIBRARIES[number]
    if (card / "driver").resolve().name not in vendor.drivers:
        return f"it has no kernel driver. Install or load {vendor.drivers[0]}."
    files = [icd.name.lower() for icd in root.glob("etc/OpenCL/vendors/*.icd")]
    has_icd_file = any(word in name for word in vendor.icd_words for name in files)
    if not has_icd_file and not loader.load(library):
        lacks = f"/etc/OpenCL/vendors has no ICD file for it, and {library} cannot be loaded"
        return f"{lacks}. Install an OpenCL runtime: {vendor.runtime}."
    pattern = "dev/nvidia[0-9]*" if vendor.name == "NVIDIA" else "dev/dri/renderD*"
    nodes = sorted(root.glob(pattern))
    if not nodes:
        return f"there is no /{pattern}. In a container, pass the device in."
    if not any(os.access(node, os.R_OK | os.W_OK) for node in nodes):
        return f"you may not open {nodes[0]}. Join its group (render or video), and log in again."
    return "its runtime does not list it, or TORCH_CUSTOM_DEVICES leaves it out. Mesa's needs RUSTICL_ENABLE."
