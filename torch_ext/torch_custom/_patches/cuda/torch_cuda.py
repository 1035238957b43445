"""Points `torch.cuda`'s functions at those of `torch.custom`."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from torch_custom._device import module as ours
from torch_custom._patches._cuda_alias import translated, translating
from torch_custom._patches._stand_in import stand_in
from torch_custom._patches.cuda.refusals import refusal

_DEVICE_COMES_SECOND = ("set_rng_state", "set_per_process_memory_fraction")
_TAKE_NO_DEVICE = ("Event", "OutOfMemoryError", "default_generators", "nvtx")
_ASK_FOR_THE_USER = (
    "torch.distributed.run",
    "torch._dynamo.variables.torch",
    "torch._dynamo.guards",
)
_cudas_device_index = torch.cuda._get_device_index


def install() -> None:
    names = {name: _for_cuda(name) for name in ours.__all__ if hasattr(torch.cuda, name)}
    del names["amp"]  # CUDA's goes through torch.amp, which is translated
    del names["device"]  # PyTorch knows that class by identity, and it calls the functions below
    names |= {
        "CUDAGraph": ours.Graph,
        "_exchange_device": exchange_device,
        "_maybe_exchange_device": maybe_exchange_device,
        "_get_device_index": get_device_index,
        "ipc_collect": lambda: None,  # no memory is shared between processes
        "reset_max_memory_allocated": names["reset_peak_memory_stats"],
        "reset_max_memory_cached": names["reset_peak_memory_stats"],
    }
    for name in ("is_available", "is_initialized"):
        names[name] = _absent_for("torch.", names[name], lambda: False)
    # Inductor asks these without asking the first, and takes an error for the absence of CUDA.
    for name in ("current_device", "get_device_properties"):
        names[name] = _absent_for("torch._inductor.", names[name], refusal("Inductor"))
    for module in (
        torch.cuda,
        torch.cuda._utils,
        torch.cuda.memory,
        torch.cuda.random,
        torch.cuda.graphs,
    ):
        vars(module).update({name: names[name] for name in names.keys() & vars(module).keys()})
    vars(sys.modules["torch.cuda.nvtx"]).update(
        {name: getattr(ours.nvtx, name) for name in ours.nvtx.__all__}
    )


def _for_cuda(name: str) -> Any:
    value = getattr(ours, name)
    if name in _TAKE_NO_DEVICE or not callable(value):
        return value
    call = translating(value, position=int(name in _DEVICE_COMES_SECOND))
    return stand_in(torch.Stream, call, "torch.cuda") if name == "Stream" else call


def exchange_device(index: int) -> int:
    """Gives the device that was current. As in CUDA's, a negative index changes nothing."""
    if index < 0:
        return -1
    before = ours.current_device()
    ours.set_device(index)
    return before


def maybe_exchange_device(index: int) -> int:
    """A function of its own, since Dynamo tells the two apart."""
    return exchange_device(index)


def get_device_index(device: Any, *args: Any, **kwargs: Any) -> int:
    """A tensor's own device is ours, which CUDA's function refuses."""
    device = translated(device)
    is_ours = device is None or str(device).partition(":")[0] == "custom"
    return ours.index_of(device) if is_ours else _cudas_device_index(device, *args, **kwargs)


def _absent_for(prefix: str, answer: Callable[..., Any], absent: Callable[[], Any]) -> Any:
    """PyTorch's own modules would go on to call CUDA itself, and they know our device already."""

    @wraps(answer)
    def ask(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        is_pytorch = caller.startswith(prefix) and caller not in _ASK_FOR_THE_USER
        return absent() if is_pytorch else answer(*args, **kwargs)

    return ask
