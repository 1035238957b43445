"""Runs of full size for the dashboard, made from the shipped baseline: a real one takes an hour."""

from dataclasses import replace

from custom_gate.baselines import baseline
from custom_gate.results import HOST, Result, Run, Target
from custom_gate.running.options import Options

TARGET = Target("custom", "custom", "intel", "AMD EPYC", "2.13.0+cpu")
RATCHET = baseline.load(baseline.Scope.of(TARGET).shipped_path(upstream=False))


def passing(changes):
    """The verdicts of the baseline, except that each key of `changes` has those fields."""
    options = Options("custom", [], [], [], [])
    found = [
        Result(
            *key,
            family=key.op.partition(".")[0] if "." in key.op else "other",
            verdict=entry.verdict,
            placement="host" if entry.verdict == HOST else "device",
            cases=5,
            command=options.command_for(key, None),
        )
        for key, entry in sorted(RATCHET.entries.items())
    ]
    for result in found:
        RATCHET.judge(result)
        vars(result).update(changes.get(result.key, {}))
    return Run(TARGET, "2026-01-01T00:00:00+00:00", "0a1b2c3", 0, found, [])


def changed(run, changes):
    """A copy in which each key of `changes` has those fields, and is judged by the baseline."""
    found = [replace(result, **changes.get(result.key, {})) for result in run.results]
    for result in found:
        if result.key in changes:
            RATCHET.judge(result)
    return replace(run, results=found)
