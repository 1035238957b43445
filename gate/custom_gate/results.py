"""What a run found, and its JSON form."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from custom_gate import files
from custom_gate.extent import Miss

FORMAT, VERSION = "custom-gate-results", 3

ON_DEVICE, AGREES, HOST = "on device", "agrees", "host fallback"  # AGREES: placement unknown
UNVERIFIED, REFUSED, DISAGREES, CRASHED = "unverified", "refused", "disagrees", "crashed"
PASSES = (ON_DEVICE, AGREES, HOST)
FAILURES = (UNVERIFIED, REFUSED, DISAGREES, CRASHED)
# What was not run on purpose, and one of PyTorch's own tests that fails on the CPU as well.
SKIPPED, LEFT_OUT = UNCOUNTED = ("skipped", "left out")
VERDICTS = PASSES + FAILURES + UNCOUNTED  # best to worst, as far as they count
ANY_DTYPE = "any"
SIZES = "sizes"  # the suite that should launch every kernel
LARGE = "large"  # the suite that `speed` times


class Key(NamedTuple):
    suite: str
    op: str
    dtype: str

    def __str__(self) -> str:
        return f"{self.op} [{self.dtype}] in {self.suite}"


@dataclass
class Result:
    suite: str
    op: str
    dtype: str
    family: str
    verdict: str
    placement: str = "unknown"  # or device, or host
    cases: int = 0
    host_ops: list[str] = field(default_factory=list)
    detail: str = ""  # what was seen, for a failure
    command: str = ""  # reproduces just that case
    known_reason: str = ""  # from the baseline
    problem: str = ""  # why it fails the gate, if it does
    seconds: float = 0.0
    repeated: int = 0  # of the cases, those that were called again
    extent: list[Miss] = field(default_factory=list)  # the size of a failure

    @property
    def key(self) -> Key:
        return Key(self.suite, self.op, self.dtype)


@dataclass
class Target:
    """What is being gated."""

    device: str
    backend: str
    runtime: str
    name: str
    torch: str

    @property
    def torch_minor(self) -> str:
        return ".".join(self.torch.split(".")[:2])


@dataclass
class Run:
    target: Target
    started: str
    commit: str
    seed: int
    results: list[Result]
    problems: list[str]  # those of the run as a whole
    notes: list[str] = field(default_factory=list)  # on what was not checked, or not ratcheted
    unlaunched: list[str] = field(default_factory=list)  # kernels that the sizes suite missed
    shard: str = ""  # such as "2/3"
    selection: str = ""  # a digest of the units of all shards

    @property
    def passed(self) -> bool:
        return not self.problems and not any(result.problem for result in self.results)

    @property
    def conclusion(self) -> str:
        if not self.passed:
            count = len(self.problems) + sum(bool(result.problem) for result in self.results)
            return f"The gate FAILED: {count} problems"
        cases = sum(result.cases for result in self.results)
        repeated = sum(result.repeated for result in self.results)
        again = f", {repeated} of them called twice" if repeated else ""
        return f"The gate passed: {cases} cases in {len(self.results)} units{again}"


def idle_suites(results: list[Result]) -> list[str]:
    """A problem for each suite in which nothing was compared."""
    compared = {result.suite for result in results if result.verdict in (*PASSES, DISAGREES)}
    idle = {result.suite for result in results} - compared
    return [f"the suite {name} verified nothing" for name in sorted(idle)]


def describe(error: BaseException | None) -> str:
    if error is None:
        return "nothing"
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"


def worst(*verdicts: str) -> str:
    return max(verdicts, key=VERDICTS.index)


def save(run: Run, path: Path) -> None:
    files.write_json(path, {"format": FORMAT, "version": VERSION, **asdict(run)}, indent=None)


def load(path: Path) -> Run:
    return files.read_json(path, READER)


def parse_extent(items: list[dict[str, Any]]) -> list[Miss]:
    return [files.checked(Miss, entry) for entry in items]


def _parse(data: dict[str, Any]) -> Run:
    if data["version"] < 3:
        lacking = {"notes": [], "unlaunched": [], "shard": "", "selection": ""}
        older = [{"repeated": 0, "extent": []} | entry for entry in data["results"]]
        data = lacking | data | {"results": older}
    results = [
        files.checked(Result, entry | {"extent": parse_extent(entry["extent"])})
        for entry in data["results"]
    ]
    for result in results:
        if result.verdict not in VERDICTS:
            raise ValueError(f"{result.key} has the unknown verdict {result.verdict!r}")
    return files.checked(
        Run, data | {"target": files.checked(Target, data["target"]), "results": results}
    )


READER = files.Reader(FORMAT, VERSION, _parse)
