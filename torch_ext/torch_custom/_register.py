"""Makes "custom" a PyTorch device."""

import atexit
import sys
from types import ModuleType

import torch

from custom_backend import errors
from torch_custom import (
    _accounting,
    _collectives,
    _compile,
    _device_module,
    _exit,
    _fallback,
    _hub_kernels,
    _installed_cpu,
    _optimizer_default,
    _printing,
    ops,
)


def register() -> None:
    errors.out_of_memory_type = torch.OutOfMemoryError
    torch.utils.rename_privateuse1_backend("custom")
    module = ModuleType("torch.custom", _device_module.__doc__)
    for name in _device_module.__all__ + _device_module._HOOKS:
        setattr(module, name, getattr(_device_module, name))
    torch._register_device_module("custom", module)
    sys.modules[module.__name__] = module
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)

    _installed_cpu.install()
    _accounting.install()
    _fallback.install()
    _compile.install()
    _hub_kernels.install()
    _optimizer_default.install()
    _printing.install()
    ops.install()
    atexit.register(_exit.drain)
    _collectives.install()  # its exit hook must run before that one
