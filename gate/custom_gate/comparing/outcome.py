"""Calls a case on one device, and brings everything that the call did to the CPU."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from custom_gate.comparing.abilities import abilities_of
from custom_gate.comparing.operands import Operands, leaves_of
from custom_gate.suite import Case

CPU = torch.device("cpu")


class Outcome:
    """It keeps the call's tensors alive, so a later call cannot be given their memory."""

    def __init__(
        self,
        case: Case,
        device: torch.device,
        convert: Callable[[Tensor], Tensor] | None = None,
        around: AbstractContextManager[Any] | None = None,
    ) -> None:
        self.case, self.device = case, device
        self.operands = Operands(case.arguments, device, convert)
        self.error: Exception | None = None
        self.leaves: list[Any] = []
        synchronizes, state = abilities_of(device).synchronizes, torch.get_rng_state()
        try:
            with around or nullcontext():
                self.leaves = leaves_of(case.function(*self.operands.arguments))
            if synchronizes:
                torch.accelerator.synchronize(device)  # some backends report errors late
        except Exception as raised:
            self.error = raised
        self.is_random = device == CPU and not torch.equal(state, torch.get_rng_state())
        self.values = self.read()
        self.results = self.values[: len(self.leaves)]
        self.memory = self.values[len(self.leaves) :]

    def read(self) -> list[Tensor]:
        """The results and then the inputs' storages, as they are now."""
        return [_on_cpu(leaf) for leaf in (*self.leaves, *self.operands.memory)]

    def name_of(self, position: int) -> str:
        count = len(self.results)
        return (
            f"result {position}" if position < count else f"the memory of input {position - count}"
        )


def _on_cpu(leaf: Any) -> Tensor:
    if isinstance(leaf, Tensor):
        return leaf.detach().cpu().to_dense()
    if isinstance(leaf, float | complex):
        return torch.tensor(
            leaf, dtype=torch.float64 if isinstance(leaf, float) else torch.complex128
        )
    return torch.zeros(0)


def bytes_of(tensor: Tensor) -> Tensor:
    dense = torch.empty(math.prod(tensor.shape), dtype=tensor.dtype)
    dense.view(tensor.shape).copy_(tensor)
    return dense.view(torch.uint8)


def identical(first: Tensor, second: Tensor) -> bool:
    return torch.equal(bytes_of(first), bytes_of(second))
