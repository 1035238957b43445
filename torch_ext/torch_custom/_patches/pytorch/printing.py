"""Printing a tensor downloads the elements that it shows, and runs no op on the host."""

import torch
from torch import _tensor_str


def install() -> None:
    """PyTorch picks a number format with a dozen ops in float64, on the tensor's own device."""
    choose_format = _tensor_str._Formatter.__init__

    def choose_on_cpu(self: _tensor_str._Formatter, tensor: torch.Tensor) -> None:
        choose_format(self, tensor.detach().cpu() if tensor.device.type == "custom" else tensor)

    _tensor_str._Formatter.__init__ = choose_on_cpu  # type: ignore[method-assign]
