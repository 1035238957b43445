"""PyTorch's ModuleInfo database: results, gradients and buffers, in training and in evaluation."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.testing._internal.common_modules import ModuleInfo, module_db

from custom_gate.comparing.operands import Operands, tensors_in
from custom_gate.suite import Case, Unit


def units() -> Iterator[Unit]:
    for info in module_db:
        for dtype in info.supported_dtypes("cpu"):
            is_usual = dtype == torch.float32
            yield Unit(
                info.name, dtype, "modules", partial(_cases, info, dtype), is_usual, is_usual
            )


def _cases(info: ModuleInfo, dtype: torch.dtype) -> Iterator[Case]:
    for training in (True, False) if info.train_and_eval_differ else (True,):
        for sample in info.module_inputs_func(
            info, device="cpu", dtype=dtype, requires_grad=True, training=training
        ):
            if sample.forward_input is None:
                continue
            made, given = sample.constructor_input, sample.forward_input
            module = info.module_cls(*made.args, **made.kwargs).to(dtype).train(training)
            if info.is_lazy:
                args, kwargs = Operands((given.args, given.kwargs), torch.device("cpu")).arguments
                module(*args, **kwargs)
            state = dict(module.named_parameters()) | dict(module.named_buffers())
            first = next(iter(given.args), None)
            # Its sizes stay on the CPU.
            packing = first if isinstance(first, PackedSequence) else None
            args = given.args if packing is None else (packing.data, *given.args[1:])
            yield Case(
                partial(_run, module, packing),
                (state, args, given.kwargs, torch.randn(101, dtype=dtype)),
            )


def _run(
    module: torch.nn.Module,
    packing: PackedSequence | None,
    state: dict[str, Tensor],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    noise: Tensor,
) -> Any:
    """`noise`, repeated, is the gradient of each result."""
    inputs = [tensor for tensor in tensors_in((state, args, kwargs)) if tensor.requires_grad]
    # A layer with inplace=True cannot take a leaf.
    args = tuple(
        argument.clone() if isinstance(argument, Tensor) else argument for argument in args
    )
    if packing is not None:
        orders = (None if part is None else part.to(args[0].device) for part in packing[2:])
        args = (PackedSequence(args[0], packing.batch_sizes, *orders), *args[1:])
    result = torch.func.functional_call(copy.deepcopy(module), state, args, kwargs)
    results = tensors_in(result if packing is None else (result[0].data, result[1]))
    outputs = [result for result in results if result.requires_grad]
    if not outputs:
        return results
    grads = [
        noise.repeat(output.numel() // len(noise) + 1)[: output.numel()].view(output.shape)
        for output in outputs
    ]
    return results, torch.autograd.grad(outputs, inputs, grads, allow_unused=True)
