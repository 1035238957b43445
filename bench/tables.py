"""A benchmark's results: printed as Markdown while they come, and stored when run.py asks."""

import json
import os
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

FOLDER_VARIABLE = "BENCH_TABLES"  # where run.py collects them
# The format of a column of the peer's time over ours. Only such columns have a mean.
SPEED = "{:.2f}x"
TEXT, WHOLE, TENTHS, HUNDREDTHS = "{}", "{:.0f}", "{:.1f}", "{:.2f}"
ERROR, SHARE = "{:.0e}", "{:.0%}"


def _rounded(value):
    return float(f"{value:.5g}") if isinstance(value, float) else value


@dataclass
class Table:
    name: str
    columns: dict  # each title's format
    rows: list = field(default_factory=list)

    def __enter__(self):
        print(f"\n{self._header()}", flush=True)
        return self

    def add(self, *values):
        """None leaves a cell empty."""
        print(self._line(values), flush=True)
        self.rows.append([_rounded(value) for value in values])

    def __exit__(self, error, *_):
        if error:
            return
        print(self._means(), flush=True)
        if folder := os.environ.get(FOLDER_VARIABLE):
            Path(folder, f"{self.name}.json").write_text(json.dumps(asdict(self)))

    def values(self, title, where=None):
        """A column's values, in the rows whose cells are among those that `where` lists by title."""
        rows = [dict(zip(self.columns, row, strict=True)) for row in self.rows]
        for column, wanted in (where or {}).items():
            rows = [row for row in rows if row[column] in wanted]
        return [row[title] for row in rows if row[title] is not None]

    def markdown(self):
        return "\n".join([self._header(), *map(self._line, self.rows), self._means()]).rstrip()

    def _header(self):
        alignments = ["---" if format == TEXT else "--:" for format in self.columns.values()]
        return f"| {' | '.join(self.columns)} |\n|{'|'.join(alignments)}|"

    def _line(self, values):
        cells = [
            "" if value is None else format.format(value)
            for format, value in zip(self.columns.values(), values, strict=True)
        ]
        return f"| {' | '.join(cells)} |"

    def _means(self):
        """The last row. Every case counts in it, and none is capped."""
        if len(self.rows) < 2 or SPEED not in self.columns.values():
            return ""
        means = [
            statistics.geometric_mean(self.values(title)) if format == SPEED else None
            for title, format in self.columns.items()
        ]
        return self._line(["**Geometric mean**", *means[1:]])
