"""Second derivatives for ops with a hand-written backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def gradients_with_graph(
    function: Callable[..., Any], operands: Sequence[Tensor | None], grads: Any
) -> list[Tensor | None]:
    """For a second derivative: differentiates `function`, which is made of plain ops."""
    operands = [
        None if operand is None else operand.view_as(operand) for operand in operands
    ]  # they may be one
    wanted = [operand for operand in operands if operand is not None and operand.requires_grad]
    found = iter(torch.autograd.grad(function(*operands), wanted, grads, create_graph=True))
    return [
        next(found) if operand is not None and operand.requires_grad else None
        for operand in operands
    ]
