"""Makes "custom" a PyTorch device."""

import atexit
import sys
from types import ModuleType

import torch

from custom_backend import errors
from torch_custom import _inductor, _patches, _pickles, ops
from torch_custom._compat import installed_cpu, private
from torch_custom._device import exchange, exit, module, pinned
from torch_custom._dispatch import autocast, origins, registration
from torch_custom._fallback import accounting
from torch_custom.ops.fusion.user_kernels import compile_shader

_ADDED = (compile_shader, exchange.from_pyopencl, exchange.opencl_queue, exchange.to_pyopencl)


def register() -> None:
    errors.out_of_memory_type = torch.OutOfMemoryError
    torch.utils.rename_privateuse1_backend("custom")
    public = ModuleType("torch.custom", module.__doc__)
    for name in module.__all__ + module._HOOKS:
        setattr(public, name, getattr(module, name))
    for function in _ADDED:
        setattr(public, function.__name__, function)
    private.register_device_module("custom", public)
    sys.modules[public.__name__] = public
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)

    installed_cpu.install()
    pinned.install()
    accounting.install()
    origins.install()
    registration.choose_replay()
    registration.install_fallbacks()
    autocast.install()
    atexit.register(exit.drain)  # before the collectives' exit hook, which must run first
    ops.install()
    _inductor.install()
    _patches.install()
    _pickles.install()
