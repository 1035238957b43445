"""Lets transformers' models live on the device.

On loading and on each `train()` or `eval()`, transformers asks the `kernels` package for faster
layers, and that raises for a device name outside its own list. Told that the name is valid, it
finds no layers for it and keeps the model's own.
"""

import sys
from types import ModuleType

import wrapt

from torch_custom._patches import _cuda_alias


def install() -> None:
    wrapt.register_post_import_hook(_accept_custom, "kernels")
    wrapt.register_post_import_hook(_translate_cuda, "transformers.integrations.hub_kernels")


def _accept_custom(kernels: ModuleType) -> None:
    # Users have modules of this name too, and other versions have other insides.
    home = sys.modules.get(getattr(getattr(kernels, "kernelize", None), "__module__", ""))
    if validate := getattr(home, "_validate_device_type", None):
        vars(home)["_validate_device_type"] = lambda name: name == "custom" or validate(name)


def _translate_cuda(home: ModuleType) -> None:
    """Under as_cuda, a device map that says "cuda" must not fetch CUDA's layers."""
    if type_of := getattr(home, "get_device_type", None):
        translating = _cuda_alias.translating(type_of, position=0)
        vars(home)["get_device_type"] = lambda *args, **kwargs: (
            translating if _cuda_alias.is_on else type_of
        )(*args, **kwargs)
