"""`custom-gate run`: select, execute, judge against the baseline, and report."""

from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from custom_gate.baselines import baseline
from custom_gate.baselines.baseline import Baseline, Scope
from custom_gate.files import UsageError, current_commit
from custom_gate.reporting.outputs import Outputs
from custom_gate.results import PASSES, Run, idle_suites
from custom_gate.running.options import Options, digest_of
from custom_gate.running.pool import Pool
from custom_gate.running.rerun import Rerun


class BaselineUse(NamedTuple):
    path: Path | None  # None for the shipped one
    update: bool
    reason: str


def run_gate(
    options: Options, jobs: int, outputs: Outputs, use: BaselineUse, rerun: Rerun | None
) -> bool:
    if use.path and use.path.resolve() in outputs.paths:
        raise UsageError("--json, --junit, --markdown and --baseline must name different files")
    outputs.clear(spared=[rerun.path] if rerun else [])
    started = datetime.now(UTC).isoformat(timespec="seconds")
    with Pool(options) as pool:
        target, notes, listings = pool.survey()
        selected = rerun.select(options, listings) if rerun else options.select(listings)
        scope = Scope.of(target)
        path = use.path or scope.shipped_path(upstream=bool(options.tests))
        ratchet = _ratchet(scope, path, use)
        if ratchet.is_borrowed:
            notes.append(
                f"No baseline fits {scope}, so the known failures of torch {ratchet.scope.torch} "
                "are accepted with their reasons, and nothing is ratcheted."
            )
        # A baseline speaks of every repeat, so it is neither written nor contradicted from a few.
        in_part = options.profile == "ci" and not use.update
        tasks = [
            listing._replace(repeats_all=not in_part or ratchet.knows_to_fail(listing.key))
            for listing in (options.shard.share_of(selected) if options.shard else selected)
        ]
        print(
            f"Gating {target.device} ({target.name}) against the CPU of torch {target.torch}",
            flush=True,
        )
        found = list(
            tqdm(pool.run(tasks, jobs), total=len(tasks), unit="op", mininterval=1, smoothing=0)
        )

    found.sort(key=lambda result: result.key)
    # A renamed or lost unit must not slip out from under the ratchet.
    listed, suites = (
        {listing.key for listing in listings},
        {listing.key.suite for listing in listings},
    )
    held = {} if ratchet.is_borrowed else ratchet.entries
    gone = [key for key in held if key.suite in suites and key not in listed]
    if use.update:
        ratchet.record(found, use.reason, options.seed)
        while gone:
            del ratchet.entries[gone.pop()]
        baseline.save(ratchet, path)
        print(f"Wrote {path}")
    for result in found:
        ratchet.judge(result, options.seed)
        if options.case is not None and result.verdict in PASSES:
            result.problem = ""  # the baseline speaks of all the cases together

    problems = [f"{key} is in the baseline, but no longer exists" for key in gone]
    if options.tests and gone:
        problems = [
            f"{len(gone)} tests of the baseline, such as {gone[0]}, are not in these files. "
            "Files of another release of PyTorch need a --baseline of their own"
        ]
    if not options.shard:  # otherwise the merge decides
        ran = {task.key.suite for task in tasks}
        earlier = [result for result in rerun.passed if result.suite in ran] if rerun else []
        problems += idle_suites([*found, *earlier])
    if moved := sum(map(ratchet.has_moved_to_device, found)):
        print(f"{moved} moved onto the device; --update-baseline holds them there.")
    unlaunched, shard = sorted(pool.unlaunched or ()), str(options.shard or "")
    run = Run(
        target,
        started,
        current_commit(),
        options.seed,
        found,
        problems,
        notes,
        unlaunched,
        shard,
        digest_of(selected),
    )
    outputs.write(run)
    return run.passed


def _ratchet(scope: Scope, path: Path, use: BaselineUse) -> Baseline:
    if path.exists() or (use.path and not use.update):
        found = baseline.load(path)
        if found.scope == scope:
            return found
        if use.update:
            raise UsageError(
                f"{path} is the baseline of {found.scope}; name a new file for {scope}"
            )
    if not (use.update or use.path) and (found_nearby := baseline.borrowed_for(scope, path.parent)):
        return found_nearby
    if not use.update:
        print(f"No baseline fits {scope}: any failure fails the gate, and nothing is ratcheted.")
    return Baseline(scope)
