"""sentence-transformers picks its device from a list of names."""

from types import ModuleType

import wrapt

from torch_custom._device import module as custom


def install() -> None:
    wrapt.register_post_import_hook(_pick_ours, "sentence_transformers.util.environment")


def _pick_ours(home: ModuleType) -> None:
    if not (theirs := getattr(home, "get_device_name", None)):
        return

    def get_device_name() -> str:
        chosen = theirs()
        return "custom" if chosen.startswith(("cpu", "cuda")) and custom.is_available() else chosen

    vars(home)["get_device_name"] = get_device_name
