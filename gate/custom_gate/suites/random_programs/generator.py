"""Draws valid programs from a seed."""

import math
import random
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import torch

from custom_gate.suites.random_programs import templates
from custom_gate.suites.random_programs.program import Call, Program, Step
from custom_gate.suites.random_programs.validity import (
    InvalidProgram,
    Variables,
    execute,
    trace,
    validated,
)

# Around the widths of vectors and work-groups.
_SIZES = [1, 2, 3, 4, 4, 5, 6, 8, 9, 16, 17, 24, 40, 70, 130]
_MOST_ELEMENTS = 3000
_INTS, _FLOATS = [1, 2, 2, 3, -1, -2], [0.5, 2.0, -1.5, 3.0, 0.25, 0.0, 1.0]
_WIDE = [torch.float32, torch.float32, torch.float64]
_FLOATING = [*_WIDE, torch.float16, torch.bfloat16]
_INTEGRAL = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
_INPUT_DTYPES = [torch.float32] * 6 + [torch.int64] * 3 + [torch.int32, torch.bfloat16, torch.int8]
_ATTEMPTS = 12  # for a line of one kind


def programs(seed: str) -> Iterator[Program]:
    choose = random.Random(seed)
    while True:
        with suppress(InvalidProgram):
            yield _program(choose)


def _program(choose: random.Random) -> Program:
    has_gradients, changes = choose.random() < 0.25, choose.random() < 0.5
    shape = [choose.choice(_SIZES) for _ in range(choose.choice([1, 2, 2, 3]))]
    if math.prod(shape) > _MOST_ELEMENTS:
        raise InvalidProgram
    varying = choose.randrange(len(shape))
    calls = _calls(choose, shape[varying], changes)
    sizes = ["n" if dim == varying else str(size) for dim, size in enumerate(shape)]
    dynamic = choose.choice([True, None]) if changes else False
    program = Program(_setup(choose, sizes, has_gradients), (), (), calls, has_gradients, dynamic)

    kinds, weights = zip(*templates.WEIGHTS, strict=True)
    traced = trace(program)
    for kind in choose.choices(kinds, weights, k=choose.randint(3, 12)):
        for _ in range(_ATTEMPTS):
            step = _step(choose, kind, program, traced[0])
            try:
                for variables in traced:
                    execute(step, variables, has_gradients)
            except InvalidProgram:
                if not step.target:  # it may have written in some of the calls
                    traced = trace(program)
            else:
                program = replace(program, steps=(*program.steps, step))
                break

    operands = {name for step in program.steps for name in (step.x, step.y)}
    targets = [step.target for step in program.steps if step.target]
    results = [name for name in targets if choose.random() < (0.15 if name in operands else 0.9)]
    last = calls[-1]
    risks = [last._replace(shift=200), last._replace(shift=-200)]
    risks += [last._replace(k=0), last._replace(n=last.n * 3)] * changes
    risky = choose.choice(risks) if choose.random() < 0.5 else None
    return validated(replace(program, results=tuple(results)), risky)


def _calls(choose: random.Random, size: int, changes: bool) -> tuple[Call, ...]:
    """Each is made twice on other values, since a backend may record the first and replay it."""
    calls = [Call(size, choose.choice(_INTS), choose.choice(_FLOATS), 0)]
    if changes:
        resizes = choose.random() < 0.7
        for _ in range(2):
            n = max(size + choose.choice([-1, 1, 2, 3, 8, 13]), 1) if resizes else size
            calls.append(Call(n, choose.choice(_INTS), choose.choice(_FLOATS), 0))
    twice = [call for call in calls for _ in range(2)] + calls[:1]
    return tuple(call._replace(seed=seed) for seed, call in enumerate(twice))


def _setup(choose: random.Random, sizes: list[str], has_gradients: bool) -> tuple[str, ...]:
    dtype = torch.float32 if has_gradients else choose.choice(_INPUT_DTYPES)

    def tensor(sizes: list[str], dtype: torch.dtype) -> str:
        values = f"torch.randint(-9, 10, [{', '.join(sizes)}])"
        if dtype.is_floating_point and not has_gradients and choose.random() < 0.15:
            values = f"(v := {values}) / (v % 8 != 0)"  # some are NaN or infinite
        return f"({values}).to(device, {dtype})"

    def laid_out(dtype: torch.dtype) -> str:
        wider = [*sizes[:-1], f"{sizes[-1]} + 2"]
        reversed_dims = list(range(len(sizes)))[::-1]
        return choose.choice(
            [tensor(sizes, dtype)] * 4
            + [f"{tensor(wider, dtype)}[..., 1:-1]"]
            + [f"{tensor(sizes[::-1], dtype)}.permute({reversed_dims})"]
        )

    if has_gradients:
        lines = [
            f"leaves = [{laid_out(dtype)}.requires_grad_(), {laid_out(dtype)}.requires_grad_()]",
            # A leaf cannot be written to, but its clone can.
            choose.choice(["a, b = leaves", "a, b = leaves[0].clone(), leaves[1].clone()"]),
        ]
    elif choose.random() < 0.15:
        taller = [f"{sizes[0]} * 2", *sizes[1:]]
        views = ["base[::2], base[1::2]", "base.chunk(2)", "base[:-1], base[1:]", "base, base"]
        lines = [f"base = {tensor(taller, dtype)}", f"a, b = {choose.choice(views)}"]
    else:
        other = dtype if choose.random() < 0.8 else choose.choice(_INPUT_DTYPES)
        lines = [f"a = {laid_out(dtype)}", f"b = {laid_out(other)}"]
    limit = choose.choice(["len(a)", "min(a.shape)"])
    return (*lines, f"i = (torch.randperm({limit})[:3] + shift).to(device)")


def _step(choose: random.Random, kind: list[str], program: Program, variables: Variables) -> Step:
    names = ["a", "b", *(step.target for step in program.steps if step.target and step.is_exact)]
    is_write = kind is templates.WRITES
    x = choose.choice(names + (["a", "b"] if is_write else names[-2:] * 2))
    alike = [name for name in names if name != x and variables[name].shape == variables[x].shape]
    template = choose.choice(kind)
    y = choose.choice(alike * 3 + names) if "{y}" in template else x
    if is_write and variables[x].untyped_storage() is variables[y].untyped_storage():
        template = template.replace("{y}", "{y}.clone()")
    rank = max(variables[x].dim(), 1)
    floating = _WIDE if program.has_gradients else _FLOATING
    template = template.format(
        x="{x}",
        y="{y}",
        d=choose.randrange(-rank, rank),
        e=choose.randrange(rank),
        c=choose.choice([0, 1, 2, 3, 7, -1, -4]),
        floating=choose.choice(floating),
        dtype=choose.choice(floating + _INTEGRAL),
    )
    target = "" if is_write else f"v{len(program.steps)}"
    return Step(template, x, y, target, kind is not templates.INEXACT)
