"""One self-contained HTML page for one or more runs."""

import json
import re
from dataclasses import asdict
from pathlib import Path

from custom_gate.results import VERDICTS, Run


def render(runs: list[tuple[str, Run]]) -> str:
    """`runs` pairs each run with its label. The script shows their text only as text nodes."""
    data = {
        "verdicts": VERDICTS,
        "runs": [{"label": label, "passed": run.passed, **asdict(run)} for label, run in runs],
    }
    parts = {
        "STYLE": _read("page.css"),
        "SCRIPT": _read("page.js"),
        # Without a literal "<", no text can end the script element that holds it.
        "DATA": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    }
    return re.sub(r"@(STYLE|SCRIPT|DATA)@", lambda match: parts[match[1]], _read("page.html"))


def _read(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")
