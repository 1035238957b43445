"""The op through which compiled code launches its kernels, so that the shim repeats them like any other."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from custom_backend.kernels.fusion.generated import Extent, Generated, launch
from torch_custom._compat import private
from torch_custom._device.memory import view_of
from torch_custom._dispatch.placement import same_device
from torch_custom._dispatch.registration import define, implement, kernel

_fused = define(
    "_torch_custom::fused(int kernel, Tensor(a!)[] written, Tensor[] read, int[] sizes, Scalar[] numbers) -> ()"
)
implement(_fused.name(), "Autograd", torch.library.fallthrough_kernel)

_lock = threading.Lock()
_kernels: list[Generated] = []


def fused_kernel(*args: Any, **kwargs: Any) -> Callable[..., None]:
    """From the fields of a `Generated`, a function of the op's other arguments."""
    generated = Generated(*args, **kwargs)
    with _lock:
        if generated not in _kernels:
            _kernels.append(generated)
        return partial(private.bare_call(_fused), _kernels.index(generated))


@kernel(_fused.name(), parameters=["numbers"], sizes=["sizes"])
def _launch(
    number: int, written: list[Tensor], read: list[Tensor], sizes: list[int], numbers: list[float]
) -> None:
    """`sizes` starts with the extent."""
    same_device(*written, *read)
    operands = [view_of(tensor) for tensor in (*written, *read)]
    launch(_kernels[number], Extent(*sizes[:4]), operands, sizes[4:], numbers)
