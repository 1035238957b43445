"""Random programs of views, reductions, indexing and writes, on integers so that any order of sums is exact."""

import os
import random

import pytest
import torch
from torch.nn import functional

from agreement import agree
from compiling import compiled

pytestmark = pytest.mark.xdist_group("compiler")
PROGRAMS = int(os.environ.get("TEST_EXAMPLES", "60")) // 6
SIZES = [1, 2, 3, 4, 6, 9, 16, 17, 24, 40, 70, 130]
# `x` is any earlier value, `y` one that broadcasts with it, and `d` and `e` are dimensions of `x`.
STEPS = [
    "x + y", "x - 2 * y", "torch.where(x > y, x, 3)", "torch.maximum(x, y)", "(x * y).clamp(-9, 9)", "x % 5",
    "x.sum({d}, keepdim=True).clamp(-99, 99)", "x.amax({d}, keepdim=True)", "x.amin(({d},))[None]",
    "x - x.amax({d}, keepdim=True)", "x.argmax({d}, keepdim=True).to(x.dtype)", "x + x.sum().clamp(-9, 9)",
    "(x - x.amin({d}, keepdim=True)).sum({d}, keepdim=True) % 7 + x",
    "x.transpose({d}, {e})", "x.transpose({d}, {e}).contiguous()", "x.flip({d})", "x.reshape(x.shape[::-1])",
    "x.narrow({d}, x.shape[{d}] // 2, x.shape[{d}] - x.shape[{d}] // 2)", "x[..., ::2]",
    "torch.cat([x, -x], {d})", "functional.pad(x, (1, 2), value=4)", "x.roll(1, {d})", "x.cumsum({d}) % 7",
    "x.index_select({d}, torch.arange(5, device=x.device) * 3 % x.shape[{d}])",
    "x.gather({d}, x.long() % x.shape[{d}])", "x.half().to(x.dtype)", "x.tril() if x.dim() > 1 else x",
]  # fmt: skip
WRITES = ["a.add_({x}.amax())", "b.copy_(a - b)", "a[..., :1] = {x}.amin()", "b.mul_(-1)"]


def program_from(seed):
    choose = random.Random(seed)
    shape = [choose.choice(SIZES) for _ in range(choose.randint(1, 3))]
    dtype, generator = (
        choose.choice([torch.float32, torch.int64]),
        torch.Generator().manual_seed(seed),
    )
    inputs = [torch.randint(-9, 10, shape, generator=generator).to(dtype) for _ in range(2)]
    names = {"torch": torch, "functional": functional}
    values, lines = {"a": inputs[0].clone(), "b": inputs[1].clone()}, []
    for number in range(choose.randint(4, 12)):
        x = choose.choice(list(values)[-3:])
        if choose.random() < 0.12:
            lines.append(choose.choice(WRITES).format(x=x))
        else:
            rank = values[x].dim()
            y = choose.choice([name for name, one in values.items() if broadcasts(one, values[x])])
            step = choose.choice(STEPS).format(d=choose.randrange(rank), e=choose.randrange(rank))
            lines.append(f"v{number} = (lambda x, y: {step})({x}, {y})")
        exec(lines[-1], names, values)
    results = [f"{name} + 0" for name in choose.sample(list(values), 2) + list(values)[-1:]]
    source = "\n    ".join(["def program(a, b):", *lines, f"return {', '.join(results)}"])
    exec(source, names)
    return names["program"], inputs, source


def broadcasts(first, second):
    pairs = zip(first.shape, second.shape, strict=False)
    return first.dim() == second.dim() and all(1 in pair or pair[0] == pair[1] for pair in pairs)


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_a_random_program(seed):
    program, inputs, source = program_from(seed)
    print(source, inputs[0].shape)
    agree(compiled(program, dynamic=seed % 4 == 3), *inputs, oracle=program, rtol=0, atol=0)
