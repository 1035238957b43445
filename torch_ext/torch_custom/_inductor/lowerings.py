"""Lowerings that a node of our graphs calls in place of its op, so that Inductor's own tables stay as they are."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V, ops

from torch_custom._device.memory import TORCH_DTYPES
from torch_custom._inductor.formulas import Call, as_text


def target_for(function: Callable[..., Any], *args: Any) -> Any:
    target: Any = update_wrapper(partial(function, *args), function)
    target._inductor_lowering_function = True
    return target


def eager(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    return lowering.fallback_handler(op, add_to_fallback_set=False)(*args, **kwargs)


def in_place(op: Any, target: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The op's own result is dropped, since Inductor would not know it for an alias."""
    target.realize()
    V.graph.mark_buffer_mutated(target.get_name())
    eager(op, target, *args, **kwargs)
    return target


def on_a_copy(op: Any, source: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The copy fuses with what made the source, as often as not a fill."""
    return in_place(op, lowering.clone(source), *args, **kwargs)


def pointwise(call: Call, device: torch.device, /, *operands: Any) -> Any:
    tensors = [one for one in operands if isinstance(one, ir.TensorBox)]
    broadcast = iter(lowering.broadcast_tensors(*tensors))
    operands = tuple(next(broadcast) if isinstance(one, ir.TensorBox) else one for one in operands)
    loaders = [
        _loader(one, TORCH_DTYPES[wanted])
        for one, wanted in zip(operands, call.formula.inputs, strict=True)
    ]
    dtype, text = TORCH_DTYPES[call.formula.result], as_text(call)

    def inner_fn(index: Any) -> Any:
        return ops.inline_asm_elementwise(*(load(index) for load in loaders), asm=text, dtype=dtype)

    ranges = next(one.get_size() for one in operands if isinstance(one, ir.TensorBox))
    return ir.Pointwise.create(device=device, dtype=dtype, inner_fn=inner_fn, ranges=ranges)


def _loader(operand: Any, dtype: torch.dtype) -> Callable[[Any], Any]:
    if isinstance(operand, ir.TensorBox):
        return operand.make_loader()
    if isinstance(operand, int | float):
        return lambda _: ops.constant(operand, dtype)
    return lambda _: ops.index_expr(operand, dtype)


def after(value: Any, token: Any) -> Any:
    """The value, as Inductor sees it depending on the token. No kernel really reads that."""
    load, read_token = value.make_loader(), token.make_loader()

    def inner_fn(index: Any) -> Any:
        read_token([])
        return load(index)

    return ir.Pointwise.create(
        device=value.get_device(),
        dtype=value.get_dtype(),
        inner_fn=inner_fn,
        ranges=value.get_size(),
    )
