"""One self-contained HTML page for one or more runs, and the ops of a program."""

import json
import re
from dataclasses import asdict
from pathlib import Path

from custom_gate.reporting.dashboard.program import Program
from custom_gate.results import Run
from custom_gate.speed.results import BACKWARD_SUFFIX, SLOW, SpeedRun
from custom_gate.upstream_files import PREFIX

# They share one scope, and each uses only those before it.
_SCRIPTS = (
    *("elements", "address", "verdicts", "results", "names", "details"),
    *("failures", "changes", "speed", "program", "matrix", "coverage", "page"),
)


def render(runs: list[tuple[str, Run | SpeedRun]], program: Program | None = None) -> str:
    """`runs` pairs each run with its label. The scripts show their text only as text nodes."""
    data = {
        "runs": [
            {"label": label, "passed": run.passed, **asdict(run)}
            for label, run in runs
            if isinstance(run, Run)
        ],
        "speedRuns": [
            {
                "label": label,
                **asdict(run),
                "timings": [asdict(timing) | {"speed": timing.speed} for timing in run.timings],
            }
            for label, run in runs
            if isinstance(run, SpeedRun)
        ],
        "program": program and asdict(program),
        # OpInfo's, kept here because reading them would load torch, and stored results lack them.
        "aliases": json.loads(_read("aliases.json")),
        "upstreamPrefix": PREFIX,
        "slowSpeed": SLOW,
        "backwardSuffix": BACKWARD_SUFFIX,
    }
    parts = {
        "STYLE": _read("page.css"),
        "SCRIPT": "\n".join(_read(f"{name}.js") for name in _SCRIPTS),
        # Without a literal "<", no text can end the script element that holds it.
        "DATA": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    }
    return re.sub(r"@(STYLE|SCRIPT|DATA)@", lambda match: parts[match[1]], _read("page.html"))


def _read(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")
