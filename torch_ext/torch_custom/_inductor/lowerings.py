"""Lowerings that a node of our graphs calls in place of its op, so that Inductor's own tables stay as they are."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import NullHandler, V, ops

from torch_custom._compat.private import flatten
from torch_custom._device.memory import TORCH_DTYPES
from torch_custom._inductor.formulas import Call, as_text

_MAX_MASKED_OPS = 12


class Lowered:
    """A node's target. Passes may still run a subgraph on fake tensors, and then this is the op."""

    _inductor_lowering_function = True

    def __init__(self, op: Callable[..., Any], function: Callable[..., Any], *args: Any) -> None:
        self._op, self._lower = op, partial(function, *args)
        self._inductor_lowering_output_metadata_fn = op
        self.__name__ = f"{function.__name__}_{getattr(op, 'overloadpacket', op).__name__}"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_fake = any(isinstance(leaf, torch.Tensor) for leaf in flatten((args, kwargs))[0])
        return (self._op if is_fake or isinstance(V.graph, NullHandler) else self._lower)(
            *args, **kwargs
        )

    def __repr__(self) -> str:
        return str(self._op)


class Argument(NamedTuple):
    """Stands for a leaf of a node's arguments."""

    position: int


def eager(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    return lowering.fallback_handler(op, add_to_fallback_set=False)(*args, **kwargs)


def inductors(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    return lowering.lowerings[op](*args, **kwargs)


def cat(parts: list[Any], dim: int = 0) -> Any:
    """Inductor would select among the inputs by masks, and each vector lane would then compute all of them."""
    bodies = [getattr(part.data, "data", None) for part in parts]
    op_counts = [
        body.inner_fn_opcount().num_ops for body in bodies if isinstance(body, ir.Pointwise)
    ]
    are_alike = len({(part.get_dtype(), len(part.get_size())) for part in parts}) == 1
    if are_alike and sum(op_counts) > _MAX_MASKED_OPS:
        return ir.TensorBox(ir.ConcatKernel.create(parts, dim % len(parts[0].get_size())))
    return lowering.lowerings[torch.ops.aten.cat.default](parts, dim)


def pointwise(call: Call, device: torch.device, /, *args: Any, **kwargs: Any) -> Any:
    """The call's operands are given, or are `Argument`s."""
    leaves = flatten((args, kwargs))[0]
    operands = tuple(
        leaves[operand.position] if isinstance(operand, Argument) else operand
        for operand in call.operands
    )
    tensors = [operand for operand in operands if isinstance(operand, ir.TensorBox)]
    broadcast = iter(lowering.broadcast_tensors(*tensors))
    operands = tuple(
        next(broadcast) if isinstance(operand, ir.TensorBox) else operand for operand in operands
    )
    loaders = [
        _loader(operand, TORCH_DTYPES[wanted])
        for operand, wanted in zip(operands, call.formula.inputs, strict=True)
    ]
    dtype, text = TORCH_DTYPES[call.formula.result], as_text(call)

    def inner_fn(index: Any) -> Any:
        return ops.inline_asm_elementwise(*(load(index) for load in loaders), asm=text, dtype=dtype)

    ranges = next(operand.get_size() for operand in operands if isinstance(operand, ir.TensorBox))
    return ir.Pointwise.create(device=device, dtype=dtype, inner_fn=inner_fn, ranges=ranges)


def _loader(operand: Any, dtype: torch.dtype) -> Callable[[Any], Any]:
    if isinstance(operand, ir.TensorBox):
        return operand.make_loader()
    if isinstance(operand, int | float):
        return lambda _: ops.constant(operand, dtype)
    return lambda _: ops.index_expr(operand, dtype)
