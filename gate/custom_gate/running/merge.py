"""`custom-gate merge`: one run from all of its shards."""

from dataclasses import replace
from pathlib import Path

from custom_gate.files import UsageError
from custom_gate.results import SIZES, Run, idle_suites
from custom_gate.running.options import Shard


def merged(runs: list[tuple[Path, Run]]) -> Run:
    """A run that was not sharded is its own only shard."""
    _require_one_run(runs)
    _require_every_shard(runs)
    parts = [run for _, run in runs]
    results = sorted(
        (result for run in parts for result in run.results), key=lambda result: result.key
    )
    problems = [problem for run in parts for problem in run.problems]
    problems += idle_suites(results) if parts[0].shard else []
    with_sizes = [run for run in parts if any(result.suite == SIZES for result in run.results)]
    unlaunched = [set(run.unlaunched) for run in with_sizes] or [set()]
    names = dict.fromkeys(run.target.name for run in parts)  # a CI's machines may differ
    return replace(
        parts[0],
        target=replace(parts[0].target, name=", ".join(names)),
        started=min(run.started for run in parts),
        results=results,
        problems=list(dict.fromkeys(problems)),
        notes=list(dict.fromkeys(note for run in parts for note in run.notes)),
        unlaunched=sorted(set.intersection(*unlaunched)),
        shard="",
    )


def _identity(run: Run) -> dict[str, object]:
    return {
        "device": run.target.backend,
        "runtime": run.target.runtime,
        "torch": run.target.torch,
        "commit": run.commit,
        "seed": run.seed,
        "selection": run.selection,
    }


def _require_one_run(runs: list[tuple[Path, Run]]) -> None:
    first, wanted = runs[0][0], _identity(runs[0][1])
    for path, run in runs:
        for name, value in _identity(run).items():
            if value != wanted[name]:
                raise UsageError(
                    f"{first} and {path} are not shards of one run: "
                    f"the {name} is {wanted[name]!r} in one and {value!r} in the other"
                )


def _require_every_shard(runs: list[tuple[Path, Run]]) -> None:
    seen: dict[Shard, Path] = {}
    for path, run in runs:
        try:
            shard = Shard.parse(run.shard or "1/1")
        except ValueError:
            raise UsageError(f"{path} is damaged: {run.shard!r} is not a shard") from None
        for other, other_path in seen.items():
            if other == shard or other.total != shard.total:
                raise UsageError(f"{other_path} is shard {other}, and {path} is shard {shard}")
        seen[shard] = path
    total = next(iter(seen)).total
    if len(seen) < total:
        missing = next(number for number in range(1, total + 1) if Shard(number, total) not in seen)
        raise UsageError(f"shard {missing}/{total} is missing: {len(seen)} of {total} were given")
