"""The device, as Dynamo and Inductor ask about it."""

from typing import Any

import torch
from torch._dynamo.device_interface import DeviceInterface, register_interface_for_device
from torch._subclasses.fake_impls import register_op_impl

from torch_custom._device import module as custom
from torch_custom.ops.matmul.grouped_mm import result_for


class _Interface(DeviceInterface):
    class Worker(DeviceInterface.Worker):
        get_device_properties = staticmethod(custom.get_device_properties)
        current_device = staticmethod(custom.current_device)

    is_available = staticmethod(custom.is_available)
    is_bf16_supported = staticmethod(custom.is_bf16_supported)
    device_count = staticmethod(custom.device_count)
    current_device = staticmethod(custom.current_device)
    synchronize = staticmethod(custom.synchronize)

    @staticmethod
    def get_compute_capability(device: Any = None) -> str:
        return ""


def _fake_grouped_mm(mode: Any, op: Any, first: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's own takes only bfloat16, in the layouts of CUDA's kernel."""
    if first.device.type != "custom":
        return NotImplemented
    with mode:
        return result_for(first, *args, **kwargs)


def register() -> None:
    register_interface_for_device("custom", _Interface)
    register_op_impl(lambda op: op is torch.ops.aten._grouped_mm.default)(_fake_grouped_mm)
