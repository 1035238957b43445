"""The device, as Dynamo and Inductor ask about it."""

from typing import Any

from torch._dynamo.device_interface import DeviceInterface, register_interface_for_device

from torch_custom._device import module as custom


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


def register() -> None:
    register_interface_for_device("custom", _Interface)
