"""Registers a Lightning accelerator, and corrects the choices that its Trainer makes by name."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import wrapt

from torch_custom._device import module as custom
from torch_custom._patches import _cuda_alias

_CONNECTOR = ".trainer.connectors.accelerator_connector"


def install() -> None:
    for package in ("lightning.pytorch", "pytorch_lightning"):
        wrapt.register_post_import_hook(_register, package + _CONNECTOR)


class _Accelerator:
    """Each of Lightning's two packages has its own base class, which `_register` adds."""

    def setup_device(self, device: torch.device) -> None:
        custom.set_device(device)

    def teardown(self) -> None:
        custom.empty_cache()

    def get_device_stats(self, device: torch.device) -> dict[str, Any]:
        return custom.memory_stats(device)

    @staticmethod
    def parse_devices(devices: int | str | list[int]) -> list[int]:
        """A count, -1 for all, or indices, as for GPUs."""
        if isinstance(devices, str):
            numbers = [int(word) for word in devices.split(",") if word.strip()]
            devices = numbers if "," in devices else numbers[0]
        present = range(custom.device_count())
        if isinstance(devices, int):
            devices = list(present if devices == -1 else range(devices))
        if not devices or not set(devices) <= set(present):
            raise ValueError(
                f"Asked for the custom devices {devices}, but there are {list(present)}."
            )
        return list(devices)

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [torch.device("custom", index) for index in devices]

    @staticmethod
    def auto_device_count() -> int:
        return 1  # the devices may be a GPU and a CPU, which would make a poor team

    is_available = staticmethod(custom.is_available)

    @staticmethod
    def name() -> str:
        return "custom"


def _register(home: ModuleType) -> None:
    changes: dict[str, Callable[..., Any]] = {
        "__init__": _start,
        "_choose_auto_accelerator": _choose_auto,
        "_choose_gpu_accelerator_backend": _choose_gpu,
        "_choose_strategy": _choose_strategy,
        "_check_and_init_precision": _choose_precision,
    }
    connector = getattr(home, "_AcceleratorConnector", None)
    ddp = getattr(home, "DDPStrategy", None)
    if not all(hasattr(connector, name) for name in changes):
        return
    accelerator = type("CustomAccelerator", (_Accelerator, home.Accelerator), {})
    # Spawned workers unpickle it through the package, whose import registers it there too.
    accelerator.__module__ = home.__name__
    vars(home)[accelerator.__name__] = accelerator
    home.AcceleratorRegistry.register("custom", accelerator, description="OpenCL", override=True)
    for name, change in changes.items():
        wrapt.wrap_function_wrapper(connector, name, change)
    if hasattr(ddp, "determine_ddp_device_ids"):
        wrapt.wrap_function_wrapper(ddp, "determine_ddp_device_ids", _ddp_device_ids)


def _start(start: Callable[..., None], _: Any, args: Any, kwargs: dict[str, Any]) -> None:
    if _cuda_alias.is_on and kwargs.get("accelerator") == "cuda":
        kwargs["accelerator"] = "custom"
    start(*args, **kwargs)


def _choose_auto(choose: Callable[[], str], *_: Any) -> str:
    chosen = choose()
    return "custom" if chosen in ("cpu", "cuda") and custom.is_available() else chosen


def _choose_gpu(choose: Callable[[], str], *_: Any) -> str:
    return "custom" if custom.is_available() else choose()


def _choose_strategy(choose: Callable[[], Any], connector: Any, *_: Any) -> Any:
    strategy = choose()
    if isinstance(connector.accelerator, _Accelerator) and not isinstance(strategy, str):
        return type(strategy)(device=connector._parallel_devices[0])  # it was given the CPU
    return strategy


def _choose_precision(choose: Callable[[], Any], connector: Any, *_: Any) -> Any:
    is_mixed = connector._precision_flag in ("16-mixed", "bf16-mixed")
    is_ours = isinstance(connector.accelerator, _Accelerator)
    if is_ours and is_mixed and connector._precision_plugin_flag is None:
        home = sys.modules[type(connector).__module__]
        return home.MixedPrecision(connector._precision_flag, "custom")  # it would be given CUDA
    return choose()


def _ddp_device_ids(choose: Callable[[], Any], strategy: Any, *_: Any) -> Any:
    """With any ids, the strategy makes a CUDA stream."""
    return None if strategy.root_device.type == "custom" else choose()
