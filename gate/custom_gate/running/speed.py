"""`custom-gate speed`: select, have one worker time the cases, and compare with an earlier run."""

import os
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from unittest.mock import patch

from tqdm import tqdm

from custom_gate import files
from custom_gate.files import UsageError, current_commit
from custom_gate.running.options import Listing, Options
from custom_gate.running.pool import Pool
from custom_gate.running.rerun import Rerun
from custom_gate.speed import results, summary
from custom_gate.speed.results import SpeedRun, Timing

# With these, glibc keeps freed memory, so the CPU is not charged for page faults on its outputs.
WARM_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "17179869184"}


def run_speed(options: Options, output: Path, baseline: Path | None, rerun: Rerun | None) -> bool:
    """False only if nothing could be timed."""
    earlier = results.load(baseline) if baseline else None
    if rerun and rerun.path.resolve() == output.resolve():
        raise UsageError(f"{output} holds results, and would be overwritten")
    if not (baseline and baseline.resolve() == output.resolve()):
        files.clear(output)
    started = datetime.now(UTC).isoformat(timespec="seconds")
    with patch.dict(os.environ, WARM_MALLOC), Pool(options) as pool:
        target, _, listings = pool.survey()
        tasks = rerun.select(options, listings) if rerun else options.select(listings)
        tasks = options.shard.share_of(tasks) if options.shard else tasks
        processor, threads = pool.machine()
        print(f"Timing {target.device} ({target.name}) beside {threads} threads of {processor}")
        timings, untimed = _timed(pool, tasks, "Timing")
        if earlier:
            timings = _confirmed(pool, tasks, timings, earlier)
    timings.sort(key=lambda timing: timing.speed)
    commit = current_commit()
    run = SpeedRun(target, processor, threads, started, commit, options.seed, timings, untimed)
    results.save(run, output)
    print(summary.render(run, earlier))
    print(f"Results: {output}")
    return bool(timings)


def _timed(pool: Pool, tasks: list[Listing], title: str) -> tuple[list[Timing], list[str]]:
    timings: list[Timing] = []
    untimed: list[str] = []
    units = tqdm(pool.time(tasks), title, len(tasks), unit="op", mininterval=1, smoothing=0)
    for found, reasons in units:
        timings += found
        untimed += reasons
    return timings, untimed


def _confirmed(
    pool: Pool, tasks: Iterable[Listing], timings: list[Timing], earlier: SpeedRun
) -> list[Timing]:
    """A case that seems slower is timed again, and keeps its better time."""
    suspects = {timing.identity for timing, _ in summary.slower(timings, earlier)}
    keys = {key for key, _, _ in suspects}
    if not keys:
        return timings
    again, _ = _timed(pool, [task for task in tasks if task.key in keys], "Confirming")
    second = {timing.identity: timing for timing in again if timing.identity in suspects}
    return [
        min(timing, second.get(timing.identity, timing), key=lambda either: either.device)
        for timing in timings
    ]
