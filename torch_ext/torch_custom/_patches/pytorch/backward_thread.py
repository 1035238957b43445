"""Runs a backward pass on the calling thread, as on the CPU, where kernels can run on PyTorch's threads.

Autograd's device thread would start a second team of OpenMP threads, and the hand-over takes as long
as several small ops. A pass through CUDA tensors, which fails on an internal assertion, is told why.
"""

from collections.abc import Callable
from typing import Any

import torch
import wrapt

from custom_backend.runtime import devices

_NO_STREAM = "opt_ready_stream && opt_parent_stream"  # in torch/csrc/autograd/engine.cpp


def _run_backward(run: Callable[..., Any], _: None, args: Any, kwargs: Any) -> Any:
    try:
        return _on_the_best_thread(run, args, kwargs)
    except RuntimeError as error:
        if _NO_STREAM not in str(error):
            raise
        raise RuntimeError(
            "PyTorch's autograd serves one kind of accelerator in a process, and since "
            '`import torch_custom` that is "custom". Move the model there, or drop the import.'
        ) from error


def _on_the_best_thread(run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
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
