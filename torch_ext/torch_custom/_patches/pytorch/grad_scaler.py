"""Lets GradScaler run on a device without float64, in which it would invert its scale."""

from collections.abc import Callable
from typing import Any

import torch
import wrapt

from custom_backend.runtime import devices


class _StaysNarrow(wrapt.ObjectProxy):
    def double(self) -> torch.Tensor:
        return self.__wrapped__


def _unscale(unscale: Callable[..., None], scaler: Any, args: Any, kwargs: Any) -> None:
    scale = getattr(scaler, "_scale", None)
    is_ours = isinstance(scale, torch.Tensor) and scale.device.type == "custom"
    if not (scale is not None and is_ours) or devices.describe(scale.get_device()).has_float64:
        return unscale(*args, **kwargs)
    try:
        scaler._scale = _StaysNarrow(scale)
        return unscale(*args, **kwargs)
    finally:
        scaler._scale = scale


def install() -> None:
    wrapt.wrap_function_wrapper(torch.amp.GradScaler, "unscale_", _unscale)
