"""A run of `speed` in words, for the terminal."""

from collections import defaultdict
from statistics import geometric_mean

from custom_gate.speed.results import SLOW, SpeedRun, Timing

_MOST_ROWS = 40  # the file and the dashboard have the rest


def slower(timings: list[Timing], earlier: SpeedRun) -> list[tuple[Timing, float]]:
    """Each case that became slower, with the factor, the largest first."""
    before = {timing.identity: timing for timing in earlier.timings}
    factors = [
        (timing, timing.slowdown_since(before[timing.identity]))
        for timing in timings
        if timing.identity in before
    ]
    return sorted((pair for pair in factors if pair[1]), key=lambda pair: -pair[1])


def render(run: SpeedRun, earlier: SpeedRun | None) -> str:
    parts = [[f"Not timed: {reason}" for reason in run.untimed]]
    if run.timings:
        parts += [_slowest(run.timings), _means(run.timings)]
    else:
        parts += [["Nothing could be timed."]]
    if earlier:
        parts += [_changes(run, earlier)]
    return "".join("\n" + "\n".join(lines) + "\n" for lines in parts if lines)


def _case(timing: Timing) -> str:
    return f"{timing.op} [{timing.dtype}] case {timing.case}: {timing.label}".removesuffix(": ")


def _slowest(timings: list[Timing]) -> list[str]:
    rows = [
        f"{timing.speed_alone:6.2f}x {timing.speed_alternating:11.2f}x "
        f"{timing.cpu * 1e3:9.3f} {timing.device * 1e3:10.3f}  {_case(timing)}"
        for timing in timings[:_MOST_ROWS]
    ]
    return [
        "The slowest first. Speed is the CPU's time over the device's.",
        "  Alone  Alternating    CPU ms  Device ms  Case",
        *rows,
    ]


def _means(timings: list[Timing]) -> list[str]:
    groups: defaultdict[str, list[Timing]] = defaultdict(list)
    for field in ("family", "dtype"):
        for timing in sorted(timings, key=lambda timing: getattr(timing, field)):
            groups[getattr(timing, field)].append(timing)
    rows = [
        f"{geometric_mean(timing.speed_alone for timing in members):6.2f}x "
        f"{geometric_mean(timing.speed_alternating for timing in members):11.2f}x "
        f"{len(members):9} {sum(timing.speed < SLOW for timing in members):10}  {name}"
        for name, members in (groups | {"all": timings}).items()
    ]
    return ["Geometric means:", f"  Alone  Alternating     Cases  Under {SLOW}", *rows]


def _changes(run: SpeedRun, earlier: SpeedRun) -> list[str]:
    before = {timing.identity for timing in earlier.timings}
    shared = sum(timing.identity in before for timing in run.timings)
    found = slower(run.timings, earlier)
    lines = [
        f"SLOWER by {factor:.2f} times: {_case(timing)}\n  $ {timing.command}"
        for timing, factor in found
    ]
    if (earlier.processor, earlier.threads) != (run.processor, run.threads):
        lines.append(f"The baseline was timed on {earlier.threads} threads of {earlier.processor}.")
    return [*lines, f"Of {shared} cases in the baseline, {len(found)} are slower beyond the noise."]
