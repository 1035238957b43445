"""Fits the test harness of the installed torch to any device, and to files of an older release."""

import os
import sys
import unittest
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_INTERNAL = "torch.testing._internal"
# What older files import and newer harnesses lack, and how each is made from its module.
_DROPPED: dict[tuple[str, str], Callable[[Any], object]] = {
    ("common_cuda", "tf32_is_not_fp32"): lambda _: lambda: False,
    ("common_mkldnn", "bf32_on_and_off"): lambda _: lambda *_: lambda test: test,
    ("common_nn", "new_module_tests"): lambda module: module.get_new_module_tests(),
    ("common_methods_invocations", "binary_ufuncs_and_refs"): lambda module: module.binary_ufuncs,
    ("common_utils", "NO_MULTIPROCESSING_SPAWN"): lambda _: False,
    ("common_utils", "IS_JETSON"): lambda _: False,
    ("common_utils", "skipRocmIfTorchInductor"): lambda _: lambda *_: lambda test: test,
    ("common_device_type", "skipCUDAIfNotRocm"): lambda _: lambda test: test,
}

TestClass = type[unittest.TestCase]


class _AsCuda(TorchFunctionMode):
    """Sends what a test puts on CUDA to the device instead."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.cuda:
            return args[0].to(self._device)
        if function == torch.Tensor.is_cuda.__get__:  # type: ignore[attr-defined]
            return args[0].device.type == self._device.type
        if function is torch.Tensor.to:
            args = tuple(map(self._redirected, args))
        if kwargs and "device" in kwargs:
            kwargs = kwargs | {"device": self._redirected(kwargs["device"])}
        return function(*args, **(kwargs or {}))

    def _redirected(self, value: Any) -> Any:
        names_cuda = isinstance(value, str | torch.device) and str(value) in ("cuda", "cuda:0")
        return self._device if names_cuda else value


def _anywhere(test: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(test)
    def run(case: Any, *args: Any, **kwargs: Any) -> Any:
        with _AsCuda(torch.device(case.get_primary_device())):
            return test(case, *args, **kwargs)

    return run


@cache
def _adapted(device_type: str) -> Any:
    for name in [name for name in os.environ if name.startswith("PYTORCH_TESTING_DEVICE_")]:
        del os.environ[name]  # they would filter our device out
    for (home, name), make in _DROPPED.items():
        module = import_module(f"{_INTERNAL}.{home}")
        if not hasattr(module, name):
            setattr(module, name, make(module))
    harness: Any = import_module(f"{_INTERNAL}.common_device_type")
    harness.onlyCUDA = harness.onlyCUDAAndPRIVATEUSE1 = _anywhere
    harness.NATIVE_DEVICES = (*harness.NATIVE_DEVICES, device_type)
    # It skips a need for memory on any device that it cannot ask, but would grant one named "cuda".
    has_memory = harness._has_sufficient_memory
    harness._has_sufficient_memory = lambda place, size: has_memory(
        device_type if torch.device(place).type == "cuda" else place, size
    )
    return harness


@cache
def load(path: Path, device: torch.device, on_cpu: bool) -> dict[str, TestClass]:
    """The file's device-generic classes, by their names in the file.

    Those `on_cpu` hold the very tests that the device is given, with the same names and dtypes.
    """
    harness = _adapted(device.type)
    # Tests compare this with their tensors' devices, which carry an index.
    place = "cpu" if on_cpu else str(torch.empty(0, device=device).device)

    class Base(harness.DeviceTypeTestBase):  # type: ignore[name-defined]
        device_type = device.type

        @classmethod
        def get_primary_device(cls) -> str:
            return place

        def _should_stop_test_suite(self) -> bool:
            return False  # the worker asks the device itself

    harness.device_type_test_bases[:] = [Base]
    spec = spec_from_file_location(path.stem + "_on_cpu" * on_cpu, path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = module_from_spec(spec)  # some tests pickle their classes
    spec.loader.exec_module(module)
    if on_cpu:
        Base.device_type = "cpu"
    return {
        name.removesuffix(device.type.upper()): member
        for name, member in vars(module).items()
        if isinstance(member, type) and issubclass(member, Base)
    }
