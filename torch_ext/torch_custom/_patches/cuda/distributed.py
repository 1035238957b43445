"""Serves the `nccl` backend with Gloo, which carries the device's collectives."""

from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import Any

from torch import distributed

from torch_custom._patches._cuda_alias import translate_in, translated
from torch_custom.ops import collectives


def install() -> None:
    if not collectives.IS_AVAILABLE:
        return
    for name in ("init_process_group", "new_group"):
        start = _with_gloo(getattr(distributed, name))
        for module in (distributed, distributed.distributed_c10d):
            setattr(module, name, start)
    distributed.is_nccl_available = lambda: True
    translate_in(distributed.DeviceMesh, "__init__", "device_type", 1)


def _with_gloo(start: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(start)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = signature(start).bind(*args, **kwargs).arguments
        backend = str(given.get("backend")).lower()
        if "nccl" in backend or "cuda:" in backend:  # as in "cpu:gloo,cuda:nccl"
            given |= {"backend": "gloo", "pg_options": None}
        return start(**given | {"device_id": translated(given.get("device_id"))})

    return call
