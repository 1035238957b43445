"""Every OpInfo entry at working size, forward and backward, in the shapes that change a kernel's path.

Each file here holds the rules for some kinds of op. None of them knows anything about a backend.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from custom_gate.comparing.distributions import FEWEST_DRAWS
from custom_gate.comparing.operands import map_tensors, tensors_in
from custom_gate.speed.results import BACKWARD_SUFFIX
from custom_gate.suite import Case, Unit
from custom_gate.suites import gradients
from custom_gate.suites._database import OpInfo, Sample, case_of, make_units, ops, samples
from custom_gate.suites.large import (  # noqa: F401, since importing them registers their rules
    elementwise,
    indexing,
    layers,
    linalg,
    reductions,
    shapes,
)
from custom_gate.suites.large.rules import Make, rule_for

_DTYPES = (torch.float32, torch.bfloat16, torch.int64)
_IN_CI = ("neg", "amax", "index_add", "cat")
_NO_RULE = "no rule grows it to working size"


def units() -> Iterator[Unit]:
    without_rule = {op.full_name for op in ops() if not rule_for(op)}
    for unit in make_units(_cases, usual=_DTYPES):
        yield replace(
            unit,
            in_ci=unit.in_ci and unit.op in _IN_CI,
            skip_reason=_NO_RULE if unit.op in without_rule else "",
        )


def _cases(op: OpInfo, dtype: torch.dtype) -> Iterator[Case]:
    rule = rule_for(op)
    assert rule
    for sample in rule(Make(op, dtype, requires_grad=dtype in gradients.dtypes_of(op))):
        label = _label(sample)
        plain = map_tensors(Tensor.detach, (sample.input, sample.args, sample.kwargs))
        forward = case_of(op, Sample(plain[0], args=plain[1], kwargs=plain[2]))
        yield replace(forward, label=label, timed=partial(_forward, op), draws=FEWEST_DRAWS)

        if not any(tensor.requires_grad for tensor in tensors_in((sample.input, sample.args))):
            continue
        if op.name.startswith(("linalg.", "svd", "lu")):  # which leaves out open signs
            sample.output_process_fn_grad = samples(op, dtype, True)[-1].output_process_fn_grad
        backward = gradients.gradient_case(op, sample, op)
        cotangents = backward.arguments[0]
        if cotangents:
            timed = partial(_forward_and_backward, op, sample)
            yield replace(backward, label=label + BACKWARD_SUFFIX, timed=timed, draws=FEWEST_DRAWS)


def _forward(op: OpInfo, first: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return op.op(first, *args, **kwargs)


def _forward_and_backward(
    op: OpInfo, sample: Sample, cotangents: list[Tensor], *arguments: Any
) -> Any:
    results = tensors_in(sample.output_process_fn_grad(_forward(op, *arguments)))
    outputs = [result for result in results if result.requires_grad]
    inputs = [tensor for tensor in tensors_in(arguments) if tensor.requires_grad]
    return torch.autograd.grad(outputs, inputs, cotangents, allow_unused=True)


def _label(sample: Sample) -> str:
    """The call's arguments, with each tensor as its shape and layout."""
    named = [
        f"{name}={_described(value)}"
        for name, value in sample.kwargs.items()
        if name not in ("device", "dtype")
    ]
    return ", ".join([*map(_described, (sample.input, *sample.args)), *named])


def _described(value: Any) -> str:
    if isinstance(value, list | tuple):
        if len(value) > 6:
            return f"({len(value)} like {_described(value[0])})"
        return f"({', '.join(map(_described, value))})"
    if isinstance(value, slice):
        return ":"
    if isinstance(value, float):
        return f"{value:.3g}"
    if not isinstance(value, Tensor):
        return str(value)
    return f"[{' x '.join(map(str, value.shape))}]{_layout_of(value)}"


def _layout_of(tensor: Tensor) -> str:
    if tensor.layout != torch.strided:
        return " sparse"
    if tensor.is_contiguous():
        return ""
    if tensor.dim() > 2 and tensor.movedim(1, -1).is_contiguous():
        return " channels-last"
    return " transposed" if tensor.dim() > 1 and tensor.mT.is_contiguous() else " strided"
