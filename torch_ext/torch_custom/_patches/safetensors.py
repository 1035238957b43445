"""Lets safetensors load onto the device, and with it peft and accelerate.

Its compiled reader refuses names outside its own list, but takes an index for the accelerator's.
"""

import sys
from types import ModuleType
from typing import Any

import torch
import wrapt

from torch_custom._device.module import current_device
from torch_custom._patches import _cuda_alias
from torch_custom._patches._stand_in import stand_in


def install() -> None:
    wrapt.register_post_import_hook(_accept_custom, "safetensors")


def _accept_custom(safetensors: ModuleType) -> None:
    if not isinstance(reader := getattr(safetensors, "safe_open", None), type):
        return

    def open_file(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = _as_index(kwargs["device"])
        return reader(*args[:2], *map(_as_index, args[2:3]), *args[3:], **kwargs)

    replacement = stand_in(reader, open_file, "safetensors")
    for name, module in list(sys.modules.items()):  # libraries import it by name
        holds_it = type(module) is ModuleType and vars(module).get("safe_open") is reader
        if holds_it and not name.startswith("safetensors._"):
            vars(module)["safe_open"] = replacement


def _as_index(device: Any) -> Any:
    named = _cuda_alias.translated(device) if _cuda_alias.is_on else device
    if str(named).partition(":")[0] != "custom":
        return device
    index = torch.device(named).index
    return current_device() if index is None else index
