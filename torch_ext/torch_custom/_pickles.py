"""The migration of pickles, which name each class and function by the module that held it.

Add a row when one of them moves. Python's unpickler can only be redirected through `sys.modules`.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

# The module that a stored pickle names: where it is now, and the names that pickles take from it.
_MOVED = {
    "quant._tensor": ("quant.tensors._scaled_tensor", {"ScaledTensor", "_restored"}),
    "quant._layers": (
        "quant.layers._modules",
        {"PackedWeight", "QuantizedEmbedding", "QuantizedLinear"},
    ),
    "quant._experts": ("quant.layers._experts", {"forward"}),
    "quant._transformers": ("quant.checkpoints._transformers", {"PackedConfig", "PackedQuantizer"}),
    # A file that holds one of these beside a model would otherwise not open at all.
    "_device_module": ("_device.module", {"_DeviceProperties"}),
    "_tracker": ("_fallback.tracker", {"Tracker", "_Cost"}),
}


def _redirect(stored: str, current: str, names: set[str]) -> ModuleType:
    def find(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {stored!r} has no attribute {name!r}")
        return getattr(import_module(current), name)  # not sooner: transformers is optional

    module = ModuleType(stored)
    vars(module)["__getattr__"] = find
    return module


def install() -> None:
    for stored, (current, names) in _MOVED.items():
        stored, current = f"torch_custom.{stored}", f"torch_custom.{current}"
        sys.modules[stored] = _redirect(stored, current, names)
