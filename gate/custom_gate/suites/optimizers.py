"""PyTorch's optimizer database: a few steps of each implementation, with each set of options."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.testing._internal.common_optimizers import OptimizerInfo, optim_db

from custom_gate.suite import Case, Unit

_STEPS = 3


def units() -> Iterator[Unit]:
    for info in optim_db:
        flags = [impl for impl in info.supported_impls if impl == "foreach"]
        for flag in ["single", *flags, *["fused"] * ("cpu" in info.supports_fused_on)]:
            for dtype in (torch.float32, torch.float64):
                name, cases = f"optim.{info.name}.{flag}", partial(_cases, info, flag, dtype)
                is_usual = dtype == torch.float32
                yield Unit(name, dtype, "optimizers", cases, is_usual, is_usual)


def _cases(info: OptimizerInfo, flag: str, dtype: torch.dtype) -> Iterator[Case]:
    choice = {impl: impl == flag for impl in info.supported_impls if impl in ("foreach", "fused")}
    for sample in info.optim_inputs_func(device="cpu", dtype=dtype):
        starts = [torch.randn(5, 7, dtype=dtype), torch.randn(3, 20, dtype=dtype).T]
        if info.step_requires_closure:  # LBFGS takes only contiguous parameters, on any device
            starts = [start.contiguous() for start in starts]
        targets = [torch.randn_like(start) for start in starts]
        yield Case(partial(_train, info, sample.kwargs | choice), (starts, targets))


def _train(
    info: OptimizerInfo, options: dict[str, Any], starts: list[Tensor], targets: list[Tensor]
) -> Any:
    parameters = [start.clone().requires_grad_() for start in starts]
    make: Any = info.optim_cls
    optimizer = make(parameters, **copy.deepcopy(options))

    def loss() -> Tensor:
        optimizer.zero_grad()
        pairs = zip(parameters, targets, strict=True)
        total = torch.stack(
            [(parameter - target).square().sum() for parameter, target in pairs]
        ).sum()
        total.backward()
        for parameter in parameters if info.only_supports_sparse_grads else ():
            parameter.grad = parameter.grad.to_sparse()  # type: ignore[union-attr]
        return total

    for _ in range(_STEPS):
        optimizer.step(loss)
    return [parameter.detach() for parameter in parameters]
