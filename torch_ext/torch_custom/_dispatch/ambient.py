"""Note [Ambient state]

A plan repeats what an op's Python did, for any call with the same key. So that Python may depend on
nothing but the op's arguments and what else the key holds. State outside the arguments, such as grad mode,
is therefore read only through `read`, and `make lint` refuses other routes.

The shim's settings.cpp names the settings that are in every key. Reading any other leaves the call
without a plan. So a setting that is added only here costs speed, and never gives a wrong result.
"""

from collections.abc import Callable
from typing import Any

import torch

from custom_backend.runtime import native
from torch_custom._compat import private
from torch_custom._shim import library as shim

_KEYED = shim.keyed_settings()
_GETTERS: dict[str, Callable[[], Any]] = {
    "autocast": lambda: torch.is_autocast_enabled("custom"),
    "backward_pass": private.is_in_backward_pass,
    "bfloat16_matmul": lambda: torch.backends.mkldnn.matmul.fp32_precision == "bf16",  # type: ignore[attr-defined]
    "current_device": torch.accelerator.current_device_index,
    "default_dtype": torch.get_default_dtype,
    "forward_ad": private.is_forward_ad_active,
    "functorch": private.are_functorch_transforms_active,
    "fused_attention": private.is_fused_attention_enabled,
    "grad_mode": torch.is_grad_enabled,
}


def read(setting: str) -> Any:
    if setting not in _KEYED:
        native.mark_uncacheable(f"it reads {setting}, which no key holds")
    return _GETTERS[setting]()


def are_transforms_active() -> bool:
    """Those of torch.func, or forward-mode AD."""
    return read("functorch") or read("forward_ad")
