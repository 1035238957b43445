"""What `readback.track()` yields, and its report."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from custom_backend.runtime import counters
from torch_custom._fallback.user_code import Line

_REPORT_ROWS, _MISS_ROWS = 20, 10


@dataclass
class _Cost:
    nbytes: int = 0
    fallbacks: int = 0
    purposes: Counter[str] = field(default_factory=Counter)


class Tracker:
    """Counts that are live inside the `track()` block, and final after it."""

    def __init__(self) -> None:
        self.fallbacks: Counter[str] = Counter()
        self.downloads_by_purpose: Counter[str] = Counter()
        self.miss_reasons: Counter[tuple[str, str]] = Counter()  # by op and reason
        self._start = counters.totals()
        self._end: dict[str, int] | None = None
        self._by_op: defaultdict[str, _Cost] = defaultdict(_Cost)
        self._by_line: defaultdict[str, _Cost] = defaultdict(_Cost)

    @property
    def downloads(self) -> int:
        return self._since_start("downloads")

    @property
    def download_bytes(self) -> int:
        return self._since_start("download_bytes")

    @property
    def uploads(self) -> int:
        return self._since_start("uploads")

    @property
    def launches(self) -> int:
        return self._since_start("launches")

    @property
    def hits(self) -> int:
        """Calls that repeated a plan, without entering Python."""
        return self._since_start("hits")

    @property
    def misses(self) -> int:
        return self.miss_reasons.total()

    def report(self) -> str:
        """Fallbacks and downloads by op and by line, those that downloaded most bytes first."""
        with counters.lock:
            lines = [
                f"Readback report: {self.fallbacks.total()} host fallbacks, {self.downloads} "
                f"downloads ({_size(self.download_bytes)}), {self.uploads} uploads, "
                f"{self.launches} kernel launches"
            ]
            lines += _table("op", self._by_op) + _table("line", self._by_line)
            return "\n".join(lines + _repeats(self.hits, self.miss_reasons))

    def _since_start(self, name: str) -> int:
        return (self._end or counters.totals())[name] - self._start[name]

    def _stop(self) -> None:
        self._end = counters.totals()

    def _add_fallback(self, op: str, line: Line) -> None:
        self.fallbacks[op] += 1
        for cost in (self._by_op[op], self._by_line[str(line)]):
            cost.fallbacks += 1

    def _add_download(self, op: str, line: Line, purpose: str, nbytes: int) -> None:
        self.downloads_by_purpose[purpose] += 1
        for cost in (self._by_op[op], self._by_line[str(line)]):
            cost.nbytes += nbytes
            cost.purposes[purpose] += 1


def _table(subject: str, costs: Mapping[str, _Cost]) -> list[str]:
    if not costs:
        return []
    ranked = sorted(costs.items(), key=lambda item: (-item[1].nbytes, -item[1].fallbacks, item[0]))
    # Every fallback is shown, however cheap: finding them is what the report is for.
    shown = [item for rank, item in enumerate(ranked) if rank < _REPORT_ROWS or item[1].fallbacks]
    lines = ["", f"{'downloaded':>11} {'downloads':>10} {'fallbacks':>10}  by {subject}"]
    for name, cost in shown:
        purposes = f" ({', '.join(sorted(cost.purposes))})" if cost.purposes else ""
        numbers = f"{_size(cost.nbytes):>11} {cost.purposes.total():>10} {cost.fallbacks:>10}"
        lines.append(f"{numbers}  {name}{purposes}")
    if len(shown) < len(ranked):
        lines.append(f"{'':>35}and {len(ranked) - len(shown)} more, without fallbacks")
    return lines


def _repeats(hits: int, reasons: Counter[tuple[str, str]]) -> list[str]:
    if not (hits or reasons):
        return []
    lines = ["", f"Plans: {hits} hits, {reasons.total()} misses"]
    lines += [f"{n:>11}  {op}: {reason}" for (op, reason), n in reasons.most_common(_MISS_ROWS)]
    if len(reasons) > _MISS_ROWS:
        lines.append(f"{'':>13}and {len(reasons) - _MISS_ROWS} more, with fewer misses")
    return lines


def _size(nbytes: int) -> str:
    for power, unit in ((3, "GiB"), (2, "MiB"), (1, "KiB")):
        if nbytes >= 1024**power:
            return f"{nbytes / 1024**power:.1f} {unit}"
    return f"{nbytes} B"
