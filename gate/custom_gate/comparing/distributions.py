"""Compares random ops by what many independent draws look like."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from custom_gate.comparing.operands import real_values
from custom_gate.extent import Difference

_FALSE_ALARM = 1e-7  # for each statistic
FEWEST_DRAWS = 24  # below this, only the grossest difference is significant
_BATCH_ELEMENTS = 2**16
_STATISTICS = ("first value", "middle value", "last value", "mean", "spread", "roughness")

Draw = Callable[[], list[Tensor]]


def draws_for(cases: int) -> int:
    """An op's cases share a budget."""
    return min(max(1000 // cases, FEWEST_DRAWS), 200)


def differences(draws: int, draw_expected: Draw, draw_actual: Draw) -> Iterator[Difference]:
    """A two-sample Kolmogorov-Smirnov test on statistics of whole draws.

    Values within a draw may depend on each other, as under channel dropout, so they are not pooled.
    """
    dtypes, expected = _sample(draws, draw_expected)
    _, actual = _sample(draws, draw_actual)
    limit = math.sqrt(-math.log(_FALSE_ALARM / 2) / draws)
    for position, dtype in enumerate(dtypes):
        wanted, got = expected[position], actual[position]
        # A statistic that hardly varies must not be failed for its rounding.
        size = wanted.abs().median(0).values.max()
        is_inexact = dtype.is_floating_point or dtype.is_complex
        blur = 4 * torch.finfo(dtype).eps * size if is_inexact else 0
        distances = torch.maximum(_lead(wanted, got, blur), _lead(got, wanted, blur))
        for column in (distances > limit).nonzero().flatten().tolist():
            ours, theirs = got[:, column], wanted[:, column]
            shift = (ours.mean() - theirs.mean()).abs() + (ours.std() - theirs.std()).abs()
            yield Difference(
                "distribution",
                f"over {draws} draws, the {_STATISTICS[column]} of result {position} is distributed "
                f"differently: {ours.mean():.4g} +- {ours.std():.2g}, "
                f"expected {theirs.mean():.4g} +- {theirs.std():.2g}",
                size=float(shift / (blur or 1)),
            )


def _sample(draws: int, draw: Draw) -> tuple[list[torch.dtype], list[Tensor]]:
    """Each result's dtype, and its statistics with a row for each draw."""
    parts = []
    batch = [draw()]
    dtypes = [result.dtype for result in batch[0]]
    # Small draws are summarised many at a time, since an op costs more than their elements do.
    batch_size = max(_BATCH_ELEMENTS // max(sum(result.numel() for result in batch[0]), 1), 1)
    for first in range(0, draws, batch_size):
        batch += [draw() for _ in range(min(batch_size, draws - first) - len(batch))]
        parts.append([_statistics(results) for results in zip(*batch, strict=True)])
        batch = []
    return dtypes, [torch.cat(rows) for rows in zip(*parts, strict=True)]


def _statistics(results: Sequence[Tensor]) -> Tensor:
    if len({result.shape for result in results}) > 1:
        return torch.cat([_statistics([result]) for result in results])
    if not results[0].numel():
        return torch.zeros(len(results), len(_STATISTICS), dtype=torch.float64)
    x = real_values(torch.stack(list(results))).view(len(results), -1).nan_to_num(1e30, 1e20, -1e20)
    mean = x.mean(1)
    spread, roughness = (x - mean[:, None]).abs().mean(1), (x - x.roll(1, 1)).abs().mean(1)
    return torch.stack([x[:, 0], x[:, x.shape[1] // 2], x[:, -1], mean, spread, roughness], 1)


def _lead(first: Tensor, second: Tensor, blur: Tensor | float) -> Tensor:
    """For each column, the most by which the first's distribution function exceeds the second's."""
    first, second = (samples.T.contiguous().sort().values for samples in (first, second))
    own = torch.searchsorted(first, first, right=True)
    return (own - torch.searchsorted(second, first + blur, right=True)).amax(1) / first.shape[1]
