"""Every change that we make to PyTorch or to another library, where it offers no hook.

Each is a file with an `install()`, whose docstring gives its reason. A library with several has a
folder. Only `as_cuda` installs those in `cuda/`.
"""

import os
from importlib import import_module
from pkgutil import walk_packages

from torch_custom._patches import _cuda_alias

# By their names below this package, such as "pytorch.dlpack".
PATCHES = {
    found.name.removeprefix(f"{__name__}."): import_module(found.name)
    for found in walk_packages(__path__, f"{__name__}.")
    if not found.ispkg and not found.name.rpartition(".")[2].startswith("_")
}


def install() -> None:
    for name, patch in PATCHES.items():
        if not name.startswith("cuda."):
            patch.install()


def as_cuda() -> None:
    """From now on "cuda" names the custom device, in this process and in those that it starts."""
    os.environ["TORCH_CUSTOM_AUTOLOAD"] = "cuda"
    if not _cuda_alias.is_on:
        _cuda_alias.is_on = True
        for name, patch in PATCHES.items():
            if name.startswith("cuda."):
                patch.install()
