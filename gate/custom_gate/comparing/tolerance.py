"""How far a float result may lie from the CPU's, measured for each case on the CPU itself."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from custom_gate.comparing.operands import is_inexact, real_values, widened
from custom_gate.comparing.outcome import CPU, Outcome
from custom_gate.comparing.wide_oracle import WideOracle

SLACK = 4  # a device may be this many times as far off as the CPU is, or may be
_PERTURBED_RUNS = 6
_GLANCE = 64  # values, which nearly always show that an op computes


def last_places(result: Tensor) -> Tensor:
    """One unit in the last place, for each of its real values."""
    limits = torch.finfo(result.dtype)
    return limits.eps * _sizes(result).clamp(min=limits.smallest_normal)


class Tolerance:
    def __init__(self, expected: Outcome, inputs: list[Tensor]) -> None:
        self._expected, self._inputs = expected, [tensor for tensor in inputs if is_inexact(tensor)]

    def allowed(self, position: int, errors: Tensor) -> Tensor:
        """A bound for each real value at `position`. Reruns stop once it covers `errors`."""
        allowed = torch.zeros_like(errors)
        for bound in self._bounds(position):
            allowed = torch.maximum(allowed, SLACK * bound)
            if (errors <= allowed).all():
                break
        return allowed

    def _bounds(self, position: int) -> Iterator[Tensor]:
        """The cheapest first."""
        expected = self._expected.values[position]
        values = real_values(expected)

        def truth() -> Tensor:
            return real_values(self._in_float64[position]) if self._in_float64 else values

        if self._only_moves(values) and not _finite(values - truth()).any():
            return
        yield last_places(expected)
        yield _cpu_error(expected, truth())
        # On one input the CPU can be exact by luck, so it is also run on that input's neighbours.
        for run in self._perturbed:
            yield _finite((real_values(run[position]) - truth()).abs())
        if self._beyond_float64:
            yield _cpu_error(expected, real_values(self._beyond_float64[position]))

    def _only_moves(self, values: Tensor) -> bool:
        """Whether each value is one of the inputs', or a zero among such."""
        known = torch.cat([real_values(tensor) for tensor in self._inputs] + [values.new_zeros(0)])
        glance = values[:_GLANCE]
        if any(number and number == number and number not in known for number in glance.tolist()):
            return False
        moved = torch.isin(values, known)
        return bool(moved.any() and (moved | (values == 0) | values.isnan()).all())

    def _rerun(
        self,
        convert: Callable[[Tensor], Tensor] | None = None,
        around: AbstractContextManager[Any] | None = None,
    ) -> list[Tensor] | None:
        """None if the CPU then raises, or a shape changes."""
        again = Outcome(self._expected.case, CPU, convert, around)
        ours, theirs = (
            [(tensor.shape, tensor.is_complex()) for tensor in outcome.values]
            for outcome in (again, self._expected)
        )
        return again.values if ours == theirs and not again.error else None

    def _rerun_widened(self, around: WideOracle | None = None) -> list[Tensor] | None:
        usual = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)  # which is what integer inputs become
        try:
            return self._rerun(
                lambda tensor: widened(tensor) if is_inexact(tensor) else tensor, around
            )
        finally:
            torch.set_default_dtype(usual)

    @cached_property
    def _in_float64(self) -> list[Tensor] | None:
        return self._rerun_widened()

    @cached_property
    def _beyond_float64(self) -> list[Tensor] | None:
        """For narrower results too: some of the CPU's float64 functions have only seven digits."""
        return self._rerun_widened(WideOracle())

    @cached_property
    def _perturbed(self) -> list[list[Tensor]]:
        generator = torch.Generator().manual_seed(0)

        def jiggle(tensor: Tensor) -> Tensor:
            if not is_inexact(tensor):
                return tensor
            signs = torch.randint(2, tensor.shape, generator=generator, dtype=torch.float64) * 2 - 1
            return (widened(tensor) * (1 + signs * torch.finfo(tensor.dtype).eps)).to(tensor.dtype)

        return [run for _ in range(_PERTURBED_RUNS) if (run := self._rerun(jiggle))]


def _cpu_error(expected: Tensor, truth: Tensor) -> Tensor:
    own_error, size = _finite((real_values(expected) - truth).abs()), _sizes(expected)
    # The worst absolute error would hide faults in small values, the worst relative one in
    # sums that cancel. Each value gets the smaller of the two.
    relative = _finite(own_error / size).max() * size
    return torch.maximum(own_error, torch.minimum(own_error.max(), relative))


def _sizes(result: Tensor) -> Tensor:
    return _finite(widened(result).abs().reshape(-1).repeat_interleave(1 + result.is_complex()))


def _finite(values: Tensor) -> Tensor:
    return values.nan_to_num(0, 0, 0)
