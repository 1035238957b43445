"""The backend of torch.compile. Only this file is imported before Inductor is."""

from importlib import import_module
from types import ModuleType

import wrapt


def install() -> None:
    wrapt.register_post_import_hook(_describe_the_device, "torch._dynamo.device_interface")


def _describe_the_device(_: ModuleType) -> None:
    import_module(f"{__name__}.interface").register()


def register() -> None:
    """Raises ImportError, AttributeError or TypeError if this Inductor lacks what the backend needs."""
    import_module(f"{__name__}.backend").register()
