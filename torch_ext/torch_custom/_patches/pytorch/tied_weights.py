"""Lets `Module.to` keep its Parameter objects, and with them tied weights and optimizers."""

import torch
from torch import Tensor

from torch_custom._dispatch.registration import composite


def install() -> None:
    composite("_has_compatible_shallow_copy_type", planned=False)(_can_swap_data)


def _can_swap_data(self: Tensor, other: Tensor) -> bool:
    return all(
        tensor.device.type in ("cpu", "custom")
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested)
        for tensor in (self, other)
    )
