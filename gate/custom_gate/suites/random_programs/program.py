"""A program and its calls, and the script that compares its compiled and eager results."""

from dataclasses import dataclass
from typing import NamedTuple

ARGUMENTS = "a, b, i, k, s"
MODES = ("default", "reduce-overhead")
_ROUNDING = "rtol=1e-5, atol=1e-3"  # far below 1/16, the step between the exact values


class Step(NamedTuple):
    template: str  # in which only `x` and `y` are left to fill in
    x: str
    y: str
    target: str  # the name that it assigns, or "" if it writes to `x`
    is_exact: bool = True

    @property
    def line(self) -> str:
        text = self.template.format(x=self.x, y=self.y)
        return f"{self.target} = {text}" if self.target else text


class Call(NamedTuple):
    n: int  # a size
    k: int
    s: float
    seed: int
    shift: int = 0  # added to the indices

    def __str__(self) -> str:
        return ", ".join(map(str, self))


class FailingCall(NamedTuple):
    """A call on which eager mode raises. It is made before the last, which must not feel it."""

    call: Call
    step: int  # the one that raises


@dataclass(frozen=True)
class Program:
    setup: tuple[str, ...]  # lines that make `a`, `b` and `i`, and `leaves` if there are gradients
    steps: tuple[Step, ...]
    results: tuple[str, ...]
    calls: tuple[Call, ...]
    has_gradients: bool
    dynamic: bool | None  # as for torch.compile
    failing: FailingCall | None = None

    def body(self) -> list[str]:
        lines, results = [step.line for step in self.steps], list(self.results)
        if self.failing:  # a compiler may remove an op whose result is unused, and its check too
            step = self.steps[self.failing.step]
            lines.insert(self.failing.step + 1, f"used = {step.target or step.x}.clone()")
            results.append("used")
        return [*lines, f"return [{', '.join(results)}]"]

    def definitions(self, device: str) -> str:
        """`program`, and `run`, which returns all that a caller can see of one call."""
        run = [
            "torch.manual_seed(seed)",
            *self.setup,
            f"tensors = [*function({ARGUMENTS}), a, b, i]",
        ]
        if self.has_gradients:
            run += [
                "sum((t * (torch.arange(t.numel()) % 5 - 2).to(t).view(t.shape)).sum() for t in tensors).backward()",
                "tensors += [torch.zeros_like(t) if t.grad is None else t.grad.clone() for t in leaves]",
            ]
        run += [
            "storages = [t.untyped_storage() for t in tensors]",
            'return {"values": [t.detach().cpu() for t in tensors], "aliases": list(map(storages.index, storages))}',
        ]
        return "\n".join(
            [
                "import torch, torch.nn.functional as F",
                f"device = {device!r}",
                _block(f"def program({ARGUMENTS}):", self.body()),
                _block("def run(function, n, k, s, seed, shift):", run),
            ]
        )

    def script(self, device: str, mode: str, backend: str = "inductor") -> str:
        """Raises where the compiled program differs from the eager one."""
        choice = f"mode={mode!r}" if backend == "inductor" else f"backend={backend!r}"
        rounds = self.has_gradients or not all(step.is_exact for step in self.steps)
        tolerance = _ROUNDING if rounds else "rtol=0, atol=0"
        compare = f"torch.testing.assert_close(run(compiled, *call), run(program, *call), equal_nan=True, {tolerance})"
        checks = [f"check({call})" for call in self.calls]
        if self.failing:
            expect = "with unittest.TestCase().assertRaises((IndexError, RuntimeError, ZeroDivisionError)):"
            checks.insert(-1, _block(expect, [f"run(compiled, {self.failing.call})"]))
        return "\n".join(
            [
                *(["import unittest"] if self.failing else []),
                self.definitions(device),
                f"compiled = torch.compile(program, fullgraph=True, dynamic={self.dynamic}, {choice})",
                _block("def check(*call):", [compare]),
                *checks,
            ]
        )


def _block(head: str, lines: list[str]) -> str:
    return "\n    ".join([head, *lines])
