"""The size of a failure: in what, in which cases and how far a unit is off, and when that is worse."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

ROUNDING = "rounding"  # finite floats beyond their tolerance
_LARGEST = 1e300  # JSON has no infinity
_GROWTH = 2  # beyond this factor a failure is clearly worse


class Difference(NamedTuple):
    """One way in which one call is off."""

    aspect: str
    text: str
    values: int = 0  # that are wrong
    size: float = 0.0  # in tolerances, or in ULPs where there is none


@dataclass(frozen=True, order=True)
class Miss:
    """The differences of one aspect over a unit's cases, with the largest of their figures."""

    aspect: str
    cases: str  # their numbers, separated by spaces
    values: int
    size: float

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[0-9 ]*", self.cases):
            raise ValueError(f"'cases' must be numbers and spaces, not {self.cases[:60]!r}")
        if not (0 <= self.size <= _LARGEST and 0 <= self.values <= _LARGEST):
            raise ValueError(f"{self.size} in {self.values} values is not a size")

    @property
    def numbers(self) -> set[int]:
        return set(map(int, self.cases.split()))


class _Leeway(NamedTuple):
    cases: int  # beyond those recorded
    values: int
    size: float


_NO_LEEWAY = _Leeway(0, 0, 0)
# What another processor's rounding may do to a marginal failure, even where none was measured.
_MARGINAL = _Leeway(2, 8, 8)


def measured(differences: Mapping[int, Iterable[Difference]]) -> list[Miss]:
    """`differences` are by case number."""
    return joined(
        Miss(miss.aspect, str(number), miss.values, _rounded(miss.size))
        for number, found in differences.items()
        for miss in found
    )


def _rounded(size: float) -> float:
    return float(f"{size:.3g}") if size < _LARGEST else _LARGEST


def joined(misses: Iterable[Miss]) -> list[Miss]:
    by_aspect = defaultdict(list)
    for miss in misses:
        by_aspect[miss.aspect].append(miss)
    return [
        Miss(
            aspect,
            " ".join(map(str, sorted({number for miss in group for number in miss.numbers}))),
            max(miss.values for miss in group),
            max(miss.size for miss in group),
        )
        for aspect, group in sorted(by_aspect.items())
    ]


def is_only_rounding(misses: Iterable[Miss]) -> bool:
    return all(miss.aspect == ROUNDING for miss in misses)


def worsening(
    recorded: Iterable[Miss], found: Iterable[Miss], is_marginal: bool, has_same_seed: bool
) -> str:
    """How `found` is clearly worse than `recorded`, if it is."""
    known = {miss.aspect: miss for miss in recorded}
    for miss in found:
        may_vary = is_marginal and miss.aspect == ROUNDING
        leeway = _MARGINAL if may_vary else _NO_LEEWAY
        if not (may_vary or miss.aspect in known):
            return f"it now differs in another way too ({miss.aspect})"
        old = known.get(miss.aspect, Miss(miss.aspect, "", 0, 0))
        new_cases = sorted(miss.numbers - old.numbers)
        # On other values or another processor other cases fail, so then only their number tells.
        may_move = may_vary or not has_same_seed
        if len(new_cases) > leeway.cases + may_move * len(old.numbers):
            more = " and more" * (len(new_cases) > 5)
            return f"it has spread to case {', '.join(map(str, new_cases[:5]))}{more}"
        if miss.size > max(_GROWTH * old.size, leeway.size):
            return f"its size is {miss.size:g}, and was {old.size:g}"
        if miss.values > max(_GROWTH * old.values, leeway.values):
            return f"{miss.values} values of a result are off, and {old.values} were"
    return ""
