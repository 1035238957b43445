"""The ratchet: what each op did when it was last recorded, and why the failures are accepted."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from custom_gate import extent, files
from custom_gate.extent import Miss
from custom_gate.results import (
    DISAGREES,
    FAILURES,
    HOST,
    ON_DEVICE,
    PASSES,
    UNCOUNTED,
    Key,
    Result,
    Target,
    parse_extent,
)

FORMAT, VERSION = "custom-gate-baseline", 4
SHIPPED = Path(__file__).parent

_Groups = dict[str, dict[str, dict[str, str]]]  # dtypes by suite, verdict and op


class Entry(NamedTuple):
    verdict: str
    reason: str = ""
    marginal: bool = False  # a disagreement in rounding that only some processors show
    extent: tuple[Miss, ...] | None = None  # None if it was never measured
    seed: int = 0  # of that measurement

    def excuses(self, result: Result) -> bool:
        """Whether a result that passes still fits this entry."""
        may_pass = self.marginal and extent.is_only_rounding(self.extent or ())
        return may_pass and result.verdict in PASSES

    def worsening(self, result: Result, seed: int | None) -> str:
        if self.extent is not None:
            return extent.worsening(self.extent, result.extent, self.marginal, seed == self.seed)
        if self.marginal and not extent.is_only_rounding(result.extent):
            return "it is marginal, and differs in more than rounding"
        return ""

    def measured(self, result: Result, seed: int) -> "Entry":
        """A failure stays marginal only if it is all rounding. It then keeps what other processors showed."""
        marginal = self.marginal and extent.is_only_rounding(result.extent)
        earlier = (self.extent or ()) if marginal and seed == self.seed else ()
        rounding = [miss for miss in earlier if miss.aspect == extent.ROUNDING]
        found = tuple(extent.joined([*rounding, *result.extent]))
        return self._replace(
            marginal=marginal, extent=found if found or marginal else None, seed=seed
        )


@dataclass(frozen=True)
class Scope:
    backend: str
    runtime: str
    torch: str  # the minor version

    @staticmethod
    def of(target: Target) -> "Scope":
        return Scope(target.backend, target.runtime, target.torch_minor)

    def __str__(self) -> str:
        return f"{self.backend} on {self.runtime} with torch {self.torch}"

    def shipped_path(self, upstream: bool) -> Path:
        name = re.sub(r"[^\w.]+", "-", f"{self.backend}-{self.runtime}-{self.torch}")
        return (SHIPPED / "upstream" if upstream else SHIPPED) / f"{name}.json"


@dataclass
class _KnownFailure:
    suite: str
    op: str
    dtypes: str
    verdict: str
    reason: str
    marginal: bool
    seed: int


@dataclass
class Baseline:
    scope: Scope
    entries: dict[Key, Entry] = field(default_factory=dict)
    # It holds the known failures of another torch. They may pass here, and their cases may be other ones.
    is_borrowed: bool = False

    def judge(self, result: Result, seed: int = 0) -> None:
        """Fill in the result's known reason, or the problem that fails the gate."""
        entry = self.entries.get(result.key)
        result.problem = result.known_reason = ""
        if result.verdict in UNCOUNTED:
            if entry and entry.verdict in PASSES:
                result.problem = f"{result.verdict}, but it used to pass"
        elif result.verdict in FAILURES:
            if entry is None or entry.verdict != result.verdict:
                result.problem = result.verdict + (f", was {entry.verdict}" if entry else "")
            elif worse := entry.worsening(result, None if self.is_borrowed else seed):
                result.problem = f"a known failure is worse: {worse}"
            elif entry.reason.strip():
                result.known_reason = entry.reason
            else:
                result.problem = f"{result.verdict}, and its baseline entry gives no reason"
        elif entry and entry.verdict in FAILURES:
            if not (self.is_borrowed or entry.excuses(result)):
                result.problem = f"passes, but the baseline says {entry.verdict}"
        elif entry and entry.verdict == ON_DEVICE != result.verdict:
            result.problem = "left the device"

    def has_moved_to_device(self, result: Result) -> bool:
        return result.verdict == ON_DEVICE and self.entries.get(result.key) == Entry(HOST)

    def knows_to_fail(self, key: Key) -> bool:
        return key in self.entries and self.entries[key].verdict in FAILURES

    def record(self, results: Iterable[Result], reason: str, seed: int = 0) -> None:
        """A failure that has not changed keeps its reason. A new or worse one needs `reason`."""
        for result in results:
            old = self.entries.get(result.key)
            is_known = old and old.verdict == result.verdict and old.reason.strip()
            if old and (is_known or old.excuses(result)):
                is_worse = bool(old.worsening(result, seed))
                if is_worse and reason:
                    self.entries[result.key] = old._replace(reason=reason).measured(result, seed)
                elif not is_worse and (seed == old.seed or old.extent is None):
                    self.entries[result.key] = old.measured(result, seed)
            elif result.verdict in FAILURES:
                self.entries[result.key] = Entry(result.verdict, reason).measured(result, seed)
            else:
                self.entries[result.key] = Entry(result.verdict)


def save(baseline: Baseline, path: Path) -> None:
    """One line for each op, so that a change reads well in a diff."""
    dtypes = defaultdict(list)
    for key, entry in sorted(baseline.entries.items()):
        dtypes[key.suite, entry, key.op].append(key.dtype)
    known = []
    passing: _Groups = defaultdict(lambda: defaultdict(dict))
    uncounted: _Groups = defaultdict(lambda: defaultdict(dict))
    for (suite, entry, op), names in sorted(dtypes.items(), key=_order_in_file):
        if entry.verdict not in FAILURES:
            groups = passing if entry.verdict in PASSES else uncounted
            groups[suite][entry.verdict][op] = " ".join(names)
        else:
            known.append(_written(suite, op, " ".join(names), entry))
    header = {"format": FORMAT, "version": VERSION, **asdict(baseline.scope)}
    body = {"known_failures": known, "passing": passing, "uncounted": uncounted}
    files.write_json(path, header | body, indent=1)


def _order_in_file(item: tuple[tuple[str, Entry, str], list[str]]) -> tuple[object, ...]:
    (suite, entry, op), dtypes = item
    return suite, entry.verdict, entry.reason, entry.marginal, op, dtypes


def _written(suite: str, op: str, dtypes: str, entry: Entry) -> dict[str, Any]:
    item = asdict(_KnownFailure(suite, op, dtypes, *entry[:3], entry.seed))
    if entry.extent is None:
        del item["seed"]
        return item
    return item | {"extent": [asdict(miss) for miss in entry.extent]}


def borrowed_for(scope: Scope, folder: Path) -> Baseline | None:
    """The known failures of the nearest torch that has a baseline there, and of two as near, the older."""
    wanted = _minor_number(scope)
    others = [load(path) for path in folder.glob("*.json")]
    fitting = [other for other in others if replace(other.scope, torch=scope.torch) == scope]
    if not fitting:
        return None
    nearest = min(fitting, key=lambda other: (abs((n := _minor_number(other.scope)) - wanted), n))
    known = {key: entry for key, entry in nearest.entries.items() if entry.verdict in FAILURES}
    return Baseline(nearest.scope, known, is_borrowed=True)


def _minor_number(scope: Scope) -> int:
    major, minor = map(int, re.findall(r"\d+", scope.torch)[:2])
    return 1000 * major + minor


def load(path: Path) -> Baseline:
    return files.read_json(path, files.Reader(FORMAT, VERSION, _parse))


def _parse(data: dict[str, Any]) -> Baseline:
    baseline = Baseline(files.checked(Scope, data))

    def add(suite: str, op: str, dtypes: str, entry: Entry, allowed: tuple[str, ...]) -> None:
        if entry.verdict not in allowed:
            raise ValueError(
                f"{op} in {suite} is {entry.verdict!r}, not one of {', '.join(allowed)}"
            )
        for dtype in dtypes.replace(",", " ").split():
            if Key(suite, op, dtype) in baseline.entries:
                raise ValueError(f"{Key(suite, op, dtype)} is listed twice")
            baseline.entries[Key(suite, op, dtype)] = entry

    for section, allowed in ((data["passing"], PASSES), (data.get("uncounted", {}), UNCOUNTED)):
        for suite, groups in section.items():
            for verdict, ops in groups.items():
                for op, dtypes in ops.items():
                    add(suite, op, dtypes, Entry(verdict), allowed)
    for item in data["known_failures"]:
        known = files.checked(_KnownFailure, {"reason": "", "marginal": False, "seed": 0} | item)
        if known.marginal and known.verdict != DISAGREES:
            raise ValueError(
                f"{known.op} in {known.suite} is {known.verdict!r}, which cannot be marginal"
            )
        size = tuple(parse_extent(item["extent"])) if "extent" in item else None
        entry = Entry(known.verdict, known.reason, known.marginal, size, known.seed)
        add(known.suite, known.op, known.dtypes, entry, FAILURES)
    return baseline
