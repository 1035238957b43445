"""Lets transformers' `generate` compile itself for a static cache. It does so only for devices on its list."""

from collections.abc import Callable
from functools import wraps
from types import ModuleType, SimpleNamespace
from typing import Any

import wrapt


def install() -> None:
    wrapt.register_post_import_hook(_count_as_a_gpu, "transformers.generation.utils")


class _OnAListedDevice(wrapt.ObjectProxy):
    device = SimpleNamespace(type="cuda")


def _count_as_a_gpu(home: ModuleType) -> None:
    mixin: Any = getattr(home, "GenerationMixin", None)
    decide: Callable[..., bool] | None = getattr(mixin, "_valid_auto_compile_criteria", None)
    if decide is None:
        return

    @wraps(decide)
    def may_compile(model: Any, *args: Any, **kwargs: Any) -> bool:
        return decide(
            _OnAListedDevice(model) if model.device.type == "custom" else model, *args, **kwargs
        )

    mixin._valid_auto_compile_criteria = may_compile
