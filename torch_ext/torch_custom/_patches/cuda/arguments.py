"""Translates "cuda" in the calls that take a device, since PyTorch has no aliases for devices.

Only these calls are wrapped. A TorchFunctionMode would put Python before every op.
"""

from inspect import unwrap
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.jit import _builtins
from torch.utils import _device

from torch_custom._patches import _factories
from torch_custom._patches._cuda_alias import translate_in, translated, translating
from torch_custom._patches._stand_in import stand_in

_LIKE = ("empty", "full", "ones", "rand", "randint", "randn", "zeros")
_NEW = ("empty", "empty_strided", "full", "ones", "tensor", "zeros")


def install() -> None:
    _translate_factories()
    _translate_methods()
    _translate_autocast()
    translate_in(_device.DeviceContext, "__init__", position=1)
    generator = stand_in(torch.Generator, translating(torch.Generator, position=0), "torch")
    vars(torch)["Generator"] = generator
    for module in (torch.accelerator, torch.accelerator.memory):
        translate_in(module, "_get_device_index", position=0)
    if hasattr(torch.jit, "load"):  # torch 2.16 has no TorchScript
        translate_in(torch.jit, "load", "map_location", 1)
    torch.serialization.register_package(19, lambda storage: None, _restore)  # CUDA's own is 20


def _translate_factories() -> None:
    factories = _factories.originals() | {torch.normal}
    factories |= {getattr(torch, f"{name}_like") for name in _LIKE}
    for module in (torch, torch.fft, torch.nested):
        for name, factory in list(vars(module).items()):
            original = unwrap(factory) if isinstance(factory, FunctionType) else factory
            if any(known is factory or known is original for known in factories):
                _factories.replace(module, name, translating(factory))


def _translate_methods() -> None:
    for name in ("new", *(f"new_{name}" for name in _NEW)):
        translate_in(Tensor, name)
    translate_in(Tensor, "to", position=1)
    Tensor.cuda = cuda  # type: ignore[method-assign,assignment]
    Tensor.is_cuda = Tensor.is_custom  # type: ignore[attr-defined]
    for storage in (torch.UntypedStorage, torch.TypedStorage):
        translate_in(storage, "to")  # which their cuda() calls
        storage.is_cuda = storage.is_custom  # type: ignore[method-assign,union-attr]
    # Lazy modules' parameters know their methods by identity.
    vars(torch.nn.parameter)["UninitializedTensorMixin"]._allowed_methods.append(Tensor.to)


def cuda(
    self: Tensor,
    device: Any = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format = torch.preserve_format,
) -> Tensor:
    target = torch.device("custom" if device is None else translated(device))
    if target.type != "custom":
        raise RuntimeError(f"Invalid device, must be cuda device, but got: {device}")
    return self.to(target, non_blocking=non_blocking, memory_format=memory_format)


def _translate_autocast() -> None:
    translate_in(torch.autocast, "__init__", "device_type", 1)
    translate_in(torch.amp, "custom_fwd", "device_type")
    for name in ("get_autocast_dtype", "set_autocast_dtype", "set_autocast_enabled"):
        translate_in(torch, name, "device_type", 0)
    is_enabled = torch.is_autocast_enabled

    def is_autocast_enabled(device_type: str = "cuda") -> bool:
        return is_enabled(translated(device_type))

    _builtins._register_builtin(is_autocast_enabled, "aten::is_autocast_enabled")
    vars(torch)["is_autocast_enabled"] = is_autocast_enabled
    vars(torch)["get_autocast_gpu_dtype"] = lambda: torch.get_autocast_dtype("custom")
    start_scaler = torch.amp.GradScaler.__init__

    def __init__(self: Any, device: str = "cuda", *args: Any, **kwargs: Any) -> None:
        start_scaler(self, translated(device), *args, **kwargs)

    torch.amp.GradScaler.__init__ = __init__  # type: ignore[method-assign]


def _restore(storage: Any, location: str) -> Any:
    ours = translated(location)
    return None if ours == location else torch.serialization.default_restore_location(storage, ours)
