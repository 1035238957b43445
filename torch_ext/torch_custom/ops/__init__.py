"""aten semantics, one family a file. Private: importing a family registers its kernels."""

from importlib import import_module
from pkgutil import iter_modules


def install() -> None:
    for module in iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
