"""STATUS.md, made from baselines alone so that it never changes with the machine."""

import textwrap
from collections import Counter, defaultdict

from custom_gate.baselines.baseline import Baseline
from custom_gate.results import (
    AGREES,
    CRASHED,
    DISAGREES,
    FAILURES,
    HOST,
    LEFT_OUT,
    ON_DEVICE,
    PASSES,
    REFUSED,
    SKIPPED,
    UNVERIFIED,
    VERDICTS,
)
from custom_gate.upstream_files import DEFAULT_FILES, PREFIX, file_of

_FORWARD, _SPARSE = "opinfo", "sparse"
_MOST_TESTS = 4  # named for one reason
_SECTIONS = (
    ("Known disagreements", (DISAGREES, CRASHED)),
    ("Refused", (REFUSED,)),
    ("Unverified", (UNVERIFIED,)),
)
_MEANINGS = {
    ON_DEVICE: "Agrees, and none of its work ran on the CPU",
    AGREES: "Agrees, and where it ran is unknown",
    HOST: "Agrees, but some of its work ran on the CPU",
    UNVERIFIED: "Could not be compared",
    REFUSED: "Raised `NotImplementedError`",
    DISAGREES: "Gave another outcome; if marginal, only on some processors",
    CRASHED: "Killed its process or timed out",
    SKIPPED: "Was not run: the `large` suite has no rule for it",
}


def render(baselines: list[Baseline]) -> str:
    lines = [
        "# Status",
        "",
        "Generated from the gate's baselines by `custom-gate status`; do not edit it.",
        "A device that is not listed has no baseline.",
        "",
        "| Verdict | Compared with PyTorch's CPU, the op |",
        "|---|---|",
        *(f"| {verdict} | {meaning} |" for verdict, meaning in _MEANINGS.items()),
    ]
    for baseline in baselines:
        scope = baseline.scope
        place = f"`{scope.backend}`, runtime `{scope.runtime}`, torch {scope.torch}"
        own, tests = Baseline(scope), Baseline(scope)
        for key, entry in baseline.entries.items():
            (tests if key.suite.startswith(PREFIX) else own).entries[key] = entry
        if own.entries or not tests.entries:
            lines += ["", f"## Device {place}", *_totals(own)]
            for title, verdicts in _SECTIONS:
                lines += ["", f"### {title}", "", *(_failures(own, verdicts) or ["None."])]
            if any(entry.verdict in (ON_DEVICE, HOST) for entry in own.entries.values()):
                lines += _host_list(own)
        if tests.entries:
            lines += ["", f"## PyTorch's own tests on {place}", *_test_counts(tests)]
            lines += [
                "",
                "### Known failures",
                "",
                *(_failures(tests, FAILURES, _MOST_TESTS) or ["None."]),
            ]
    return "\n".join(lines) + "\n"


def _test_counts(baseline: Baseline) -> list[str]:
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for key, entry in sorted(baseline.entries.items()):
        counts[file_of(key.suite)][entry.verdict] += 1
    absent = [name for name in DEFAULT_FILES if name not in counts]
    counts["**total**"] = sum(counts.values(), Counter())
    lines = [
        "",
        "A test counts once for each dtype. One that its file skips, or that fails on the CPU too, is not counted.",
        "",
        "| File | Pass | Fail | Share | Passes with a host fallback | Skipped | Fail on the CPU too |",
        "|---|" + "--:|" * 6,
    ]
    for name, row in counts.items():
        passed, failed = (
            sum(row[verdict] for verdict in verdicts) for verdicts in (PASSES, FAILURES)
        )
        share = 1000 * passed // max(passed + failed, 1) / 10
        cells = (name, passed, failed, f"{share}%", row[HOST], row[SKIPPED], row[LEFT_OUT])
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return lines + (["", f"Not recorded: {', '.join(absent)}."] if absent else [])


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
        f"| {name} | {' | '.join(str(row[verdict]) for verdict in shown)} |"
        for name, row in counts.items()
    ]
    header = [f"| Suite | {' | '.join(shown)} |", "|---|" + "--:|" * len(shown)]
    return ["", "Each op counts once for each dtype.", "", *header, *rows]


def _failures(baseline: Baseline, verdicts: tuple[str, ...], most: int | None = None) -> list[str]:
    ops = defaultdict(set)
    for key, entry in baseline.entries.items():
        if entry.verdict in verdicts:
            ops[entry.reason].add(f"`{key.op}`" + " (marginal)" * entry.marginal)
    lines = []
    for reason, names in sorted(ops.items()):
        shown = sorted(names)[:most]
        more = f" and {len(names) - len(shown)} more" * (len(shown) < len(names))
        lines.append(f"- {', '.join(shown)}{more}: {_as_text(reason)}")
    return lines


def _as_text(reason: str) -> str:
    return " ".join(reason.replace("<", "&lt;").split()) or "no reason given"


def _host_list(baseline: Baseline) -> list[str]:
    """From every suite of dense operands, and then from that of sparse ones."""
    lines = ["", "### Host-readback list"]
    for kind, is_sparse in (("dense", False), ("sparse", True)):
        hosted = (key for key, entry in baseline.entries.items() if entry.verdict == HOST)
        names = sorted({key.op for key in hosted if (key.suite == _SPARSE) == is_sparse})
        if not names:
            lines += [
                "",
                f"On {kind} tensors, none of the gate's ops runs on the CPU, forward or backward.",
            ]
            continue
        lines += [
            "",
            f"On {kind} tensors, these ops run on the CPU in some case, forward or backward.",
            "",
            "```text",
            *textwrap.wrap(" ".join(names), 100, break_on_hyphens=False),
            "```",
        ]
    return lines
