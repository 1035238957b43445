"""How far a float result may lie from the CPU's, measured for each case on the CPU itself."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from custom_gate.operands import is_inexact, real_values, widened

SLACK = 4  # a device may be this many times as far off as the CPU is, or may be
_PERTURBED_RUNS = 6

# Runs the case on the CPU with each storage converted. None if it raises or changes shape.
Rerun = Callable[[Callable[[Tensor], Tensor]], list[Tensor] | None]


class Tolerance:
    """Nothing is computed until two results differ."""

    def __init__(self, rerun: Rerun, inputs: list[Tensor]) -> None:
        self._rerun, self._inputs = rerun, [one for one in inputs if is_inexact(one)]

    def allowed(self, position: int, expected: Tensor) -> Tensor:
        """A bound for each of the real values of the result at `position`."""
        values = real_values(expected)
        truth = real_values(self._in_float64[position]) if self._in_float64 else values
        own_error = _finite((values - truth).abs())
        if not own_error.any() and self._only_moves(values):
            return torch.zeros_like(values)

        size = widened(expected).abs().reshape(-1).repeat_interleave(1 + expected.is_complex())
        size, limits = _finite(size), torch.finfo(expected.dtype)
        last_place = limits.eps * size.clamp(min=limits.smallest_normal)
        # The worst absolute error would hide faults in small values, the worst relative one in
        # sums that cancel. Each value gets the smaller of the two.
        relative = _finite(own_error / size).max() * size
        cpu_error = torch.maximum(own_error, torch.minimum(own_error.max(), relative))
        # On one input the CPU can be exact by luck, so it is also run on that input's neighbours.
        sensitivity = torch.zeros_like(values)
        for run in self._perturbed:
            sensitivity = torch.maximum(
                sensitivity, _finite((real_values(run[position]) - truth).abs())
            )
        return SLACK * torch.maximum(last_place, torch.maximum(cpu_error, sensitivity))

    def _only_moves(self, values: Tensor) -> bool:
        """Whether each value is one of the inputs', or a zero among such."""
        known = torch.cat([real_values(one) for one in self._inputs] + [values.new_zeros(0)])
        moved = torch.isin(values, known)
        return bool(moved.any() and (moved | (values == 0) | values.isnan()).all())

    @cached_property
    def _in_float64(self) -> list[Tensor] | None:
        usual = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)  # which is what integer inputs become
        try:
            return self._rerun(lambda one: widened(one) if is_inexact(one) else one)
        finally:
            torch.set_default_dtype(usual)

    @cached_property
    def _perturbed(self) -> list[list[Tensor]]:
        generator = torch.Generator().manual_seed(0)

        def jiggle(one: Tensor) -> Tensor:
            if not is_inexact(one):
                return one
            signs = torch.randint(2, one.shape, generator=generator, dtype=torch.float64) * 2 - 1
            return (widened(one) * (1 + signs * torch.finfo(one.dtype).eps)).to(one.dtype)

        return [run for _ in range(_PERTURBED_RUNS) if (run := self._rerun(jiggle))]


def _finite(values: Tensor) -> Tensor:
    return values.nan_to_num(0, 0, 0)
