"""Where a run's results go: its files, and a summary on the terminal."""

import textwrap
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from custom_gate import files, results
from custom_gate.files import UsageError
from custom_gate.reporting import junit, markdown
from custom_gate.results import LARGE, SIZES, SKIPPED, VERDICTS, Run


class Outputs(NamedTuple):
    json: Path
    junit: Path
    markdown: Path | None

    @property
    def paths(self) -> list[Path]:
        return [path.resolve() for path in self if path]

    def clear(self, spared: list[Path]) -> None:
        """The `spared` files are this run's input, and stay until there is something to replace them."""
        if len(set(self.paths)) < len(self.paths):
            raise UsageError("--json, --junit and --markdown must name different files")
        inputs = [path.resolve() for path in spared]
        for path in filter(None, self):
            if path.resolve() in inputs:
                if path != self.json:
                    raise UsageError(f"{path} holds results, and would be overwritten")
                continue
            files.clear(path)

    def write(self, run: Run) -> None:
        results.save(run, self.json)
        files.write_text(self.junit, junit.render(run))
        if self.markdown:
            files.write_text(self.markdown, markdown.render(run))
        _summarise(run, ", ".join(str(path) for path in self if path))


def _summarise(run: Run, written: str) -> None:
    failing = [result for result in run.results if result.problem]
    for result in failing:
        seen = result.detail or ", ".join(result.host_ops)
        print(f"\nFAIL {result.key}: {result.problem}")
        print("".join(f"  {line}\n" for line in seen.splitlines()) + f"  $ {result.command}")
    for problem in run.problems:
        print(f"\nFAIL {problem}")

    counts = Counter(result.verdict for result in run.results)
    print(
        "\n" + ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS if counts[verdict])
    )
    if run.results and all(result.placement == "unknown" for result in run.results):
        print("Where these ops ran is unknown.")
    for note in run.notes:
        print(note)
    skipped = [result for result in run.results if result.verdict == SKIPPED]
    if ops := sorted({result.op for result in skipped if result.suite == LARGE}):
        text = f"The suite {LARGE} could not grow {len(ops)} entries: {', '.join(ops)}."
        print(textwrap.fill(text, 100))
    if run.unlaunched:
        names = ", ".join(run.unlaunched)
        print(textwrap.fill(f"Kernels that this run of {SIZES} never launched: {names}.", 100))
    if known := sum(bool(result.known_reason) for result in run.results):
        print(f"{known} of the failures are known, with reasons in the baseline.")
    print(f"Results: {written}")
    print(f"{run.conclusion}.")
