"""Lets transformers offload its cache. It asks `torch.cuda` for the default stream of whatever device it is on."""

from functools import wraps
from typing import Any

import torch
import wrapt

from torch_custom._device import module as custom


def install() -> None:
    wrapt.register_post_import_hook(_answer_for_our_device, "transformers.cache_utils")


def _answer_for_our_device(_: object) -> None:
    theirs = torch.cuda.default_stream

    @wraps(theirs)
    def default_stream(device: Any = None) -> Any:
        is_ours = isinstance(device, torch.device) and device.type == "custom"
        return custom.default_stream(device) if is_ours else theirs(device)

    torch.cuda.default_stream = default_stream
