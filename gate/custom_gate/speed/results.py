"""What a run of `speed` measured, and its JSON form."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from custom_gate import files
from custom_gate.results import Key, Target

FORMAT, VERSION = "custom-gate-speed", 1

SLOW = 0.7  # cases under this speed are counted and marked
BACKWARD_SUFFIX = "; with backward"  # ends the label of a case that takes a gradient
_LEAST_CHANGE = 1.25  # between two runs of the same code, a time moves by up to this factor


@dataclass
class Timing:
    """Median seconds for one call of one case."""

    suite: str
    op: str
    dtype: str
    family: str
    case: int
    label: str
    cpu: float  # each side by itself, call after call
    device: float
    cpu_alternating: float  # the two taking turns
    device_alternating: float
    noise: float  # the largest of the four's interquartile ranges, over its median
    command: str  # times just this case

    def __post_init__(self) -> None:
        times = (self.cpu, self.device, self.cpu_alternating, self.device_alternating)
        if not all(0 < seconds < float("inf") for seconds in times):
            raise ValueError(f"a time of {self.key} is not a positive number")

    @property
    def key(self) -> Key:
        return Key(self.suite, self.op, self.dtype)

    @property
    def identity(self) -> tuple[Key, int, str]:
        return self.key, self.case, self.label

    @property
    def speed_alone(self) -> float:
        return self.cpu / self.device

    @property
    def speed_alternating(self) -> float:
        return self.cpu_alternating / self.device_alternating

    @property
    def speed(self) -> float:
        return min(self.speed_alone, self.speed_alternating)

    def slowdown_since(self, earlier: "Timing") -> float:
        """The factor by which it became slower, or 0 if noise could explain it.

        A busy machine changes the device's time alone, and a faster CPU the ratio alone. So both
        must show it, by itself and in alternation.
        """
        factor = min(
            self.device / earlier.device,
            self.device_alternating / earlier.device_alternating,
            earlier.speed_alone / self.speed_alone,
            earlier.speed_alternating / self.speed_alternating,
        )
        return factor if factor > max(_LEAST_CHANGE, 1 + self.noise + earlier.noise) else 0


@dataclass
class SpeedRun:
    target: Target
    processor: str
    threads: int
    started: str
    commit: str
    seed: int
    timings: list[Timing]
    untimed: list[str]  # each unit or case that has no time, with the reason


def save(run: SpeedRun, path: Path) -> None:
    files.write_json(path, {"format": FORMAT, "version": VERSION, **asdict(run)}, indent=None)


def load(path: Path) -> SpeedRun:
    return files.read_json(path, READER)


def _parse(data: dict[str, Any]) -> SpeedRun:
    timings = [files.checked(Timing, entry) for entry in data["timings"]]
    target = files.checked(Target, data["target"])
    return files.checked(SpeedRun, data | {"target": target, "timings": timings})


READER = files.Reader(FORMAT, VERSION, _parse)
