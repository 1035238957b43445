"""`torch-custom check`: one page about a device, to attach to a report."""

import os
import tempfile
import textwrap
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from torch_custom._diagnostics.supervisor import Step, supervised

_MOST_SECONDS = 235  # of five minutes, in which a first import has also built the shim


def check(steps: Sequence[Step], path: Path) -> bool:
    """Whether every step passed. After Ctrl-C the file holds what was found so far."""
    verdicts: Counter[str] = Counter()
    start, lines = time.monotonic(), []
    try:
        for line in _lines(steps, verdicts):
            print(line, flush=True)
            lines.append(line)
    finally:
        verdicts["not run"] = len(steps) - verdicts.total()
        counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items() if count)
        total = f"{counts}, in {time.monotonic() - start:.0f} s."
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            text = "\n".join([f"torch-custom check: {total}", *lines, ""])
            draft.write_text(text, encoding="utf-8", errors="replace")
            os.replace(draft, path)
        print(f"\n{total} Wrote {path}")
    return not verdicts["FAILED"]


def _lines(steps: Sequence[Step], verdicts: Counter[str]) -> Iterator[str]:
    section = ""
    for step, (verdict, summary, detail) in supervised(steps, _MOST_SECONDS):
        verdicts[verdict] += 1
        if step.section != section:
            section = step.section
            yield f"\n{section}"
        yield f"  {verdict:<8}{step.name:<36}{summary}".rstrip()
        if detail:
            yield textwrap.indent(detail, " " * 10)
        if verdict == "FAILED" and section == "Device":  # nothing else can run
            return
