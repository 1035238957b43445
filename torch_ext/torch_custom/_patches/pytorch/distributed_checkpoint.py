"""Makes `torch.distributed.checkpoint` download our tensors, where it would expect CUDA's."""

from types import ModuleType

import wrapt

from torch_custom._device import module as custom


def install() -> None:
    wrapt.register_post_import_hook(_prefer_ours, "torch.distributed.checkpoint.filesystem")


def _prefer_ours(home: ModuleType) -> None:
    if theirs := getattr(home, "_get_available_device_type", None):
        vars(home)["_get_available_device_type"] = lambda: (
            "custom" if custom.is_initialized() else theirs()
        )
