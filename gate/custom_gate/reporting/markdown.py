"""A run as a summary for a pull request. Text from the results appears only as code."""

import re
from collections import Counter, defaultdict

from custom_gate.results import SIZES, VERDICTS, Result, Run

# Together these stay under GitHub's 65,536 characters for a comment.
_MOST_SHOWN, _LONGEST = 20, 600


def render(run: Run) -> str:
    target = run.target
    facts = [
        f"Device {_code(target.device)} ({_code(target.name)})",
        f"torch {_code(target.torch)}",
    ]
    if run.commit:
        facts.append(f"commit {_code(run.commit)}")
    facts.append(f"seed {run.seed}")
    if run.shard:
        facts.append(f"shard {_code(run.shard)}")
    blocks = [f"## {run.conclusion}", f"{', '.join(facts)}."]
    blocks += _capped([f"- {_code(problem)}" for problem in run.problems])
    blocks += _capped([_failure(result) for result in run.results if result.problem])
    blocks += [_totals(run)] if run.results else []
    if known := sum(bool(result.known_reason) for result in run.results):
        blocks.append(f"{known} of the failures are known, with reasons in the baseline.")
    blocks += map(_code, run.notes)
    if run.unlaunched:
        blocks.append(f"Kernels that `{SIZES}` never launched: {_code(', '.join(run.unlaunched))}")
    return "\n\n".join(blocks) + "\n"


def _capped(blocks: list[str]) -> list[str]:
    more = len(blocks) - _MOST_SHOWN
    return blocks[:_MOST_SHOWN] + [f"And {more} more, in the results file."] * (more > 0)


def _failure(result: Result) -> str:
    seen = _shortened(result.detail or ", ".join(result.host_ops))
    text = f"{seen}\n$ {result.command}".strip()
    fence = _ticks_around(text, 3)
    return f"### {_code(str(result.key))}: {_code(result.problem)}\n\n{fence}text\n{text}\n{fence}"


def _totals(run: Run) -> str:
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for result in run.results:
        # A bar ends a table's cell even inside code.
        counts[_code(result.suite).replace("|", "\\|")][result.verdict] += 1
    total = counts["**total**"] = sum(counts.values(), Counter())
    shown = [verdict for verdict in VERDICTS if total[verdict]]
    rows = [["Suite", *shown], ["---", *["--:"] * len(shown)]]
    rows += [[name, *(str(row[verdict]) for verdict in shown)] for name, row in counts.items()]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)


def _code(text: str) -> str:
    text = _shortened(" ".join(text.split())) or " "
    ticks, space = _ticks_around(text, 1), " " * ("`" in text)
    return f"{ticks}{space}{text}{space}{ticks}"


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."


def _ticks_around(text: str, fewest: int) -> str:
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])
