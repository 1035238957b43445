"""Runs a program step by step on the CPU, to see that it has one right answer.

Floats stay small multiples of 1/16, so that their sums are exact in any order.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from custom_gate.suites.random_programs.program import Call, FailingCall, Program, Step

Variables = dict[str, Any]
_LARGEST, _FRACTIONS = 512, 16
_MOST_ELEMENTS, _MOST_DIMENSIONS = 20_000, 4
_WIDE_FLOATS = (torch.float32, torch.float64)


class InvalidProgram(Exception):
    pass


def arguments_of(program: Program, call: Call) -> Variables:
    variables = {"torch": torch, "F": torch.nn.functional, "device": "cpu", **call._asdict()}
    torch.manual_seed(call.seed)
    exec("\n".join(program.setup), variables)
    return variables


def execute(step: Step, variables: Variables, has_gradients: bool) -> None:
    """Raises InvalidProgram from eager mode's own error, if there is one."""
    if not {step.x, step.y} <= variables.keys():
        raise InvalidProgram
    if not step.target and _is_racy(step, variables[step.x], variables[step.y]):
        raise InvalidProgram
    try:
        exec(step.line, variables)
    except Exception as error:
        raise InvalidProgram from error
    tensor = variables[step.target or step.x]
    if not 0 < tensor.numel() <= _MOST_ELEMENTS or tensor.dim() > _MOST_DIMENSIONS:
        raise InvalidProgram
    is_narrow = tensor.is_floating_point() and tensor.dtype not in _WIDE_FLOATS
    if is_narrow and (has_gradients or not step.is_exact):
        raise InvalidProgram
    if step.target:
        changed = [tensor] if step.is_exact else []
    else:  # through a view of another dtype, a write can leave any bits
        changed = [other for other in variables.values() if _shares_memory(other, tensor)]
    if not all(map(_is_exact, changed)):
        raise InvalidProgram


def trace(program: Program) -> list[Variables]:
    """The variables at the end of each call."""
    calls = [arguments_of(program, call) for call in program.calls]
    for variables in calls:
        for step in program.steps:
            execute(step, variables, program.has_gradients)
    return calls


def validated(program: Program, risky: Call | None) -> Program:
    """With `risky` as its failing call, if eager mode raises on that."""
    program = replace(program, failing=risky and _failing(program, risky))
    trace(program)
    if not program.calls:
        raise InvalidProgram
    names: Variables = {}
    exec(program.definitions("cpu"), names)
    for call in program.calls:
        try:
            values = names["run"](names["program"], *call)["values"]
        except Exception as error:  # such as a write to what the backward pass needs
            raise InvalidProgram from error
        gradients = values[-2:] if program.has_gradients else []
        if not all((gradient.abs() <= _LARGEST).all() for gradient in gradients):
            raise InvalidProgram
    return program


def _failing(program: Program, call: Call) -> FailingCall | None:
    variables = arguments_of(program, call)
    for number, step in enumerate(program.steps):
        try:
            execute(step, variables, program.has_gradients)
        except InvalidProgram as invalid:
            raises = isinstance(invalid.__cause__, IndexError | RuntimeError)
            return FailingCall(call, number) if raises else None
    return None


def _is_exact(tensor: Tensor) -> bool:
    if not tensor.is_floating_point():
        return True
    steps = tensor.detach().double().nan_to_num(0, 0, 0) * _FRACTIONS
    return bool(steps.abs().max() <= _LARGEST * _FRACTIONS) and not steps.frac().any()


def _shares_memory(other: object, tensor: Tensor) -> bool:
    return isinstance(other, Tensor) and other.untyped_storage() is tensor.untyped_storage()


def _is_racy(write: Step, x: Tensor, y: Tensor) -> bool:
    """Whether the write's result would depend on the order of its elements."""
    if "{y}" in write.template.replace("{y}.clone()", "") and _shares_memory(y, x):
        return True
    extent = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    addresses = torch.arange(extent + 1).as_strided(x.shape, x.stride())
    return len(addresses.unique()) < x.numel()
