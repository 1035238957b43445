"""Makes `nn.DataParallel` run its module whole, where it is. PyTorch scatters only where CUDA is the accelerator."""

from functools import wraps
from importlib import import_module
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from torch_custom._patches import _cuda_alias


def install() -> None:
    home = import_module("torch.nn.parallel.data_parallel")
    if not hasattr(home, "_get_available_device_type"):
        return
    # Without a device type, it takes the path of a machine that has no accelerator.
    vars(home)["_get_available_device_type"] = lambda: None
    start, forward = nn.DataParallel.__init__, nn.DataParallel.forward

    @wraps(start)
    def start_as_one_gpu(
        self: Any, module: nn.Module, device_ids: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        start(self, module, device_ids, *args, **kwargs)
        if _cuda_alias.is_on:
            module.cuda(device_ids[0] if device_ids else None)

    @wraps(forward)
    def forward_on_its_device(self: Any, *inputs: Any, **kwargs: Any) -> Any:
        first = next(chain(self.module.parameters(), self.module.buffers()), None)
        if first is not None and first.device.type == "custom":
            inputs, kwargs = tree_map_only(Tensor, lambda x: x.to(first.device), (inputs, kwargs))
        return forward(self, *inputs, **kwargs)

    nn.DataParallel.__init__ = start_as_one_gpu  # type: ignore[method-assign]
    nn.DataParallel.forward = forward_on_its_device  # type: ignore[method-assign]
