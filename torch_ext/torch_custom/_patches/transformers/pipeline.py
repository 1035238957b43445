"""Makes transformers' `pipeline` take our device for an index or by default, as it takes a GPU."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import wrapt

from torch_custom._device import module as custom


def install() -> None:
    wrapt.register_post_import_hook(_wrap, "transformers.pipelines.base")


def _wrap(home: ModuleType) -> None:
    if hasattr(home, "Pipeline"):
        wrapt.wrap_function_wrapper(home, "Pipeline.__init__", _start)


def _start(start: Callable[..., None], pipeline: Any, args: Any, kwargs: dict[str, Any]) -> None:
    model = args[0] if args else kwargs.get("model")
    device, placed = kwargs.get("device"), getattr(model, "hf_device_map", None)
    if device is None:
        device = next(iter(placed.values())) if placed else 0
    is_index = len(args) < 2 and isinstance(device, int) and device >= 0
    if not is_index or not custom.is_available():
        start(*args, **kwargs)
    elif placed:  # such a model must not be given a device, but its inputs need one
        start(*args, **kwargs)
        pipeline.device = torch.device("custom", device)
    else:
        start(*args, **kwargs | {"device": torch.device("custom", device)})
