"""The backend of torch.compile. Only this file and graphs.py are imported before Inductor is."""

from functools import cache
from importlib import import_module
from types import ModuleType

import wrapt


def install() -> None:
    wrapt.register_post_import_hook(_describe_the_device, "torch._dynamo.device_interface")


def _describe_the_device(_: ModuleType) -> None:
    import_module(f"{__name__}.interface").register()


@cache
def register() -> str:
    """Returns what this torch lacks of what the backend needs, or "" once the backend is registered."""
    try:
        backend = import_module(f"{__name__}.backend")
    except ImportError as error:
        if (error.name or "").partition(".")[0] != "torch":
            raise
        return str(error)
    if missing := backend.missing_names():
        return f"it has no {', '.join(missing)}"
    backend.register()
    return ""
