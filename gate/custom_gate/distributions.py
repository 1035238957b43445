"""Compares random ops by what many independent draws look like."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from custom_gate.operands import is_inexact, real_values

_FALSE_ALARM = 1e-7  # for each statistic
_STATISTICS = ("first value", "middle value", "last value", "mean", "spread", "roughness")

Draw = Callable[[], list[Tensor]]


def draws_for(cases: int) -> int:
    """An op's cases share a budget. Below 24 draws, only the grossest difference is significant."""
    return min(max(1000 // cases, 24), 200)


def difference(draws: int, draw_expected: Draw, draw_actual: Draw) -> str | None:
    """A two-sample Kolmogorov-Smirnov test on statistics of whole draws.

    Values within a draw may depend on each other, as under channel dropout, so they are not pooled.
    """
    results = draw_expected()
    expected, actual = (
        torch.stack([_statistics(draw()) for _ in range(draws)])
        for draw in (draw_expected, draw_actual)
    )
    limit = math.sqrt(-math.log(_FALSE_ALARM / 2) / draws)
    for position, result in enumerate(results):
        # A statistic that hardly varies must not be failed for its rounding.
        size = expected[:, position].abs().median(0).values.max()
        blur = 4 * torch.finfo(result.dtype).eps * size if is_inexact(result) else 0
        for column, name in enumerate(_STATISTICS):
            wanted, got = (side[:, position, column] for side in (expected, actual))
            if max(_lead(wanted, got, blur), _lead(got, wanted, blur)) > limit:
                return (
                    f"over {draws} draws, the {name} of result {position} is distributed differently: "
                    f"{got.mean():.4g} +- {got.std():.2g}, expected {wanted.mean():.4g} +- {wanted.std():.2g}"
                )
    return None


def _statistics(results: list[Tensor]) -> Tensor:
    rows = torch.zeros(len(results), len(_STATISTICS), dtype=torch.float64)
    for row, result in zip(rows, results, strict=True):
        if result.numel():
            x = real_values(result).nan_to_num(1e30, 1e20, -1e20)
            spread, roughness = (x - x.mean()).abs().mean(), (x - x.roll(1)).abs().mean()
            row.copy_(torch.stack([x[0], x[len(x) // 2], x[-1], x.mean(), spread, roughness]))
    return rows


def _lead(first: Tensor, second: Tensor, blur: Tensor | float) -> float:
    """The most by which the first sample's distribution function exceeds the second's."""
    below = (first[:, None] <= first).sum(0) - (second[:, None] <= first + blur).sum(0)
    return float(below.max()) / len(first)
