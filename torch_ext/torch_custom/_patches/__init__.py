"""Every change that we make to PyTorch or to another library, where it offers no hook.

Each has a file whose docstring gives its reason, and a row in docs/architecture.md. Only `as_cuda`
installs those named `cuda_*`.
"""

import os
from importlib import import_module
from pkgutil import iter_modules

from torch_custom._patches import _cuda_alias

_NAMES = [found.name for found in iter_modules(__path__) if not found.name.startswith("_")]
_MODULES = {name: import_module(f"{__name__}.{name}") for name in _NAMES}
_AS_CUDA = [patch for name, patch in _MODULES.items() if name.startswith("cuda_")]
_ON_IMPORT = [patch for patch in _MODULES.values() if patch not in _AS_CUDA]
PATCHES = _ON_IMPORT + _AS_CUDA


def install() -> None:
    for patch in _ON_IMPORT:
        patch.install()


def as_cuda() -> None:
    """From now on "cuda" names the custom device, in this process and in those that it starts."""
    os.environ["TORCH_CUSTOM_AUTOLOAD"] = "cuda"
    if not _cuda_alias.is_on:
        _cuda_alias.is_on = True
        for patch in _AS_CUDA:
            patch.install()
