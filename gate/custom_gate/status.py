"""STATUS.md, made from the shipped baselines alone so that it never changes with the machine."""

import textwrap
from collections import Counter, defaultdict

from custom_gate.baseline import Baseline
from custom_gate.results import CRASHED, DISAGREES, HOST, PASSES, REFUSED, UNVERIFIED, VERDICTS

_FORWARD = "opinfo"
_SECTIONS = (
    ("Known disagreements", (DISAGREES, CRASHED)),
    ("Refused", (REFUSED,)),
    ("Unverified", (UNVERIFIED,)),
)


def render(baselines: list[Baseline]) -> str:
    lines = [
        "# Status",
        "",
        "Generated from the gate's baselines by `make status`; do not edit it.",
        "[docs/gate.md](docs/gate.md) defines the verdicts. A device that is not listed has no baseline.",
    ]
    for baseline in baselines:
        scope = baseline.scope
        lines += [
            "",
            f"## Device `{scope.backend}`, runtime `{scope.runtime}`, torch {scope.torch}",
        ]
        lines += _totals(baseline)
        for title, verdicts in _SECTIONS:
            lines += ["", f"### {title}", "", *(_failures(baseline, verdicts) or ["None."])]
        lines += _host_list(baseline)
    return "\n".join(lines) + "\n"


def _totals(baseline: Baseline) -> list[str]:
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for key, entry in sorted(baseline.entries.items()):
        counts[key.suite][entry.verdict] += 1
    counts["**total**"] = sum(counts.values(), Counter())
    forward = (
        e.verdict
        for k, e in baseline.entries.items()
        if (k.suite, k.dtype) == (_FORWARD, "float32")
    )
    counts[f"{_FORWARD}, float32 alone"] = Counter(forward)
    shown = [verdict for verdict in VERDICTS if counts["**total**"][verdict]]
    rows = [
        f"| {name} | {' | '.join(str(row[one]) for one in shown)} |" for name, row in counts.items()
    ]
    header = [f"| Suite | {' | '.join(shown)} |", "|---|" + "--:|" * len(shown)]
    return ["", "Each op counts once for each dtype.", "", *header, *rows]


def _failures(baseline: Baseline, verdicts: tuple[str, ...]) -> list[str]:
    ops = defaultdict(set)
    for key, entry in baseline.entries.items():
        if entry.verdict in verdicts:
            ops[entry.reason].add(f"`{key.op}`" + " (marginal)" * entry.marginal)
    return [
        f"- {', '.join(sorted(names))}: {_as_text(reason)}" for reason, names in sorted(ops.items())
    ]


def _as_text(reason: str) -> str:
    return " ".join(reason.replace("<", "&lt;").split()) or "no reason given"


def _host_list(baseline: Baseline) -> list[str]:
    verdicts = defaultdict(set)
    for key, entry in baseline.entries.items():
        if key.suite == _FORWARD and entry.verdict in PASSES:
            verdicts[key.op].add(entry.verdict)
    names = [op + "*" * (len(seen) > 1) for op, seen in sorted(verdicts.items()) if HOST in seen]
    return [
        "",
        "### Host-readback list",
        "",
        f"These {len(names)} OpInfo entries run on the CPU in the forward pass (`*`: in some dtypes only).",
        "",
        "```text",
        *textwrap.wrap(" ".join(names), 100, break_on_hyphens=False),
        "```",
    ]
