"""Runs a backward pass on the calling thread, as on the CPU, where kernels can run on PyTorch's threads.

Autograd's device thread would start a second team of OpenMP threads, and the hand-over takes as long
as several small ops.
"""

from collections.abc import Callable
from typing import Any

import torch
import wrapt

from custom_backend.runtime import devices


def _run_backward(run: Callable[..., Any], _: None, args: Any, kwargs: Any) -> Any:
    opened = devices.opened()
    if not (opened and all(device.can_use_host_threads for device in opened)):
        return run(*args, **kwargs)
    was_enabled = torch.autograd.is_multithreading_enabled()
    try:
        torch._C._set_multithreading_enabled(False)
        return run(*args, **kwargs)
    finally:
        torch._C._set_multithreading_enabled(was_enabled)


def install() -> None:
    for module in (
        torch.autograd,
        torch.autograd.graph,
    ):  # torch.compile restores both from the second
        wrapt.wrap_function_wrapper(module, "_engine_run_backward", _run_backward)
