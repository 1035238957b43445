"""Lets `Module.to` keep its Parameter objects, and with them tied weights and optimizers."""

import torch
from torch import Tensor

from torch_custom._dispatch.registration import composite


def install() -> None:
    composite("_has_compatible_shallow_copy_type", planned=False)(_can_swap_data)


def _can_swap_data(self: Tensor, other: Tensor) -> bool:
    return all(
        one.device.type in ("cpu", "custom")
        and one.layout == torch.strided
        and not (one.is_quantized or one.is_nested)
        for one in (self, other)
    )
