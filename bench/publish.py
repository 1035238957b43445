"""Rewrites the speed tables of the README and the docs, and the picture, from the stored runs.

A page holds a table between `<!-- bench: NAME -->` and `<!-- /bench -->`.
"""

import argparse
import json
import re
import statistics
import string
from pathlib import Path
from typing import NamedTuple

from tables import SPEED, TEXT, Table

ROOT = Path(__file__).parent.parent
STORED = ROOT / "bench" / "results.json"
PAGES = [ROOT / "README.md", ROOT / "docs" / "performance.md"]
BLOCK = re.compile(r"(<!-- bench: (\w+) -->\n).*?(<!-- /bench -->)", re.DOTALL)


class Headline(NamedTuple):
    work: str
    peer: str
    table: str
    column: str = "Speed"
    where: dict | None = None


CPU, ENGINES = "PyTorch's CPU", "The faster of ONNX Runtime and OpenVINO"
EITHER_MODE = "PyTorch's CPU, eager or compiled"
FLOAT32, LOW_PRECISION = {"Dtype": ["float32"]}, {"Dtype": ["float16", "bfloat16", "int8"]}
IN_ONE_PICTURE = ("models", "loops", "engines")
HEADLINES = [
    Headline("Whole programs that repeat one shape", CPU, "models"),
    Headline("Whole programs, compiled", EITHER_MODE, "compiled_models"),
    Headline("Loops with small steps or changing sizes", CPU, "loops"),
    Headline("Compiled inference", ENGINES, "engines"),
    Headline("Text encoders in int8", "ONNX Runtime's dynamic int8", "engines_int8"),
    Headline("A quantized LLM: the prompt", "llama.cpp", "llama_prompts", "Prompt, speed"),
    Headline("A quantized LLM: decoding", "llama.cpp", "llama_decoding", "After 32, speed"),
    Headline(
        "A quantized LLM: eight requests", "llama.cpp", "llama_prompts", "generate_batch, speed"
    ),
    Headline("Indexing and scatter", CPU, "indexing"),
    Headline("Jagged tensors", CPU, "jagged"),
    Headline("Sparse tensors", CPU, "sparse"),
    Headline("Detection ops", "torchvision's CPU kernels", "vision"),
    Headline("Memory-bound functions, compiled", EITHER_MODE, "fusion"),
    # Apart by dtype: PyTorch is very slow in one that the processor has no instructions for.
    Headline(
        "Matmuls in float32", "The faster of PyTorch's CPU and NumPy", "matmul", where=FLOAT32
    ),
    Headline("Matmuls in bfloat16 and int8", CPU, "matmul", where=LOW_PRECISION),
    Headline("Grouped matmuls in float32", CPU, "grouped", where=FLOAT32),
    Headline("Grouped matmuls in float16 and bfloat16", CPU, "grouped", where=LOW_PRECISION),
    *(
        Headline(
            f"Packed layers on {label}",
            f"{CPU} in bfloat16",
            "packed_layers",
            where={"Rows": [rows]},
        )
        for label, rows in {"one row": 1, "16 rows": 16, "256 rows": 256}.items()
    ),
    Headline("Convolution and pooling", CPU, "convolution"),
    Headline("Reductions and sorting", CPU, "reductions"),
    Headline("Random numbers", CPU, "random_numbers"),
    Headline("Linear algebra and FFTs", CPU, "linalg"),
    Headline("Collectives on two ranks", "Gloo", "distributed"),
    Headline("Tiny ops", CPU, "small_ops"),
]


def tables_of(runs):
    return {table["name"]: Table(**table) for run in runs for table in run["tables"]}


def headlines(runs):
    """Fastest first."""
    rows, tables, letters = [], tables_of(runs), letters_of(runs)
    for work, peer, table, column, where in HEADLINES:
        speeds = tables[table].values(column, where)
        mean, span = statistics.geometric_mean(speeds), f"{min(speeds):.2f}x to {max(speeds):.2f}x"
        letter = letters[machines_of(runs)[table]]
        rows.append((mean, [work, peer, letter, len(speeds), f"**{SPEED.format(mean)}**", span]))
    columns = dict.fromkeys(["Work", "Against", "On"], TEXT)
    columns |= {"Cases": "{:d}", "Speed": "{:s}", "Range": "{:s}"}
    return Table("headlines", columns, [row for _, row in sorted(rows, reverse=True)])


def machine_of(run):
    return f"{run['threads']} cores of {run['processor']}"


def machines_of(runs):
    """By table."""
    return {table["name"]: machine_of(run) for run in runs for table in run["tables"]}


def letters_of(runs):
    return dict(zip(sorted(set(map(machine_of, runs))), string.ascii_uppercase, strict=False))


def sources(runs):
    """Which commit and which peers each table is of."""
    rows = [
        [
            run["commit"],
            run["date"],
            letters_of(runs)[machine_of(run)],
            ", ".join(f"`{table['name']}`" for table in run["tables"]),
            run["device"],
            ", ".join(f"{name} {version}" for name, version in run["versions"].items() if version),
        ]
        for run in runs
    ]
    return Table(
        "run", dict.fromkeys(["Commit", "Date", "On", "Tables", "Device", "Peers"], TEXT), rows
    )


def blocks_of(runs):
    tables = tables_of(runs)
    summaries = {"run": sources(runs), "headlines": headlines(runs)}
    legend = " ".join(f"{letter} is {machine}." for machine, letter in letters_of(runs).items())
    return {name: table.markdown() for name, table in tables.items()} | {
        name: f"{legend}\n\n{table.markdown()}" for name, table in summaries.items()
    }


def updated(runs, latest):
    """The latest run, then what it leaves of the earlier ones."""
    replaced = tables_of([latest])
    left = [
        run | {"tables": [table for table in run["tables"] if table["name"] not in replaced]}
        for run in runs
    ]
    return [latest, *(run for run in left if run["tables"])]


def filled(page, blocks):
    return BLOCK.sub(lambda found: f"{found[1]}{blocks[found[2]]}\n{found[3]}", page)


def refusal(runs):
    for run in runs:
        if run["failed"]:
            return f"{', '.join(run['failed'])} failed in it"
        if not re.fullmatch(r"[0-9a-f]+", run["commit"]):
            return f"it is not of a commit ({run['commit'] or 'no git'})"
    if len({machines_of(runs)[table] for table in IN_ONE_PICTURE}) > 1:
        return f"{', '.join(IN_ONE_PICTURE)} share a picture, and so must be of one processor"
    return None


def main():
    import picture  # matplotlib is slow to import, and the test of the pages does not draw

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", nargs="?", type=Path, help="a new run to store")
    path, runs = parser.parse_args().run, json.loads(STORED.read_text())
    if path:
        if not path.is_file():
            parser.error(f"there is no {path}; `make bench` writes one")
        runs = updated(runs, json.loads(path.read_text()))
        if reason := refusal(runs):
            parser.error(f"{path} cannot be published: {reason}")
    blocks = blocks_of(runs)
    pages = {page: filled(page.read_text(), blocks) for page in PAGES}
    picture.draw(
        tables_of(runs),
        f"Speed on {machines_of(runs)[IN_ONE_PICTURE[0]]}",
        ROOT / "docs" / "speed.png",
    )
    STORED.write_text(json.dumps(runs, indent=1) + "\n")
    for page, text in pages.items():
        page.write_text(text)


if __name__ == "__main__":
    main()
