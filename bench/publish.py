"""Rewrites the speed tables of the README and the docs, and the picture, from the stored run.

A page holds a table between `<!-- bench: NAME -->` and `<!-- /bench -->`.
"""

import argparse
import json
import re
import statistics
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
HEADLINES = [
    Headline("Whole programs that repeat one shape", CPU, "models"),
    Headline("Whole programs, compiled", EITHER_MODE, "compiled_models"),
    Headline("Loops with small steps or changing sizes", CPU, "loops"),
    Headline("Compiled inference", ENGINES, "engines"),
    Headline("A quantized LLM: the prompt", "llama.cpp", "llama", "Prompt speed"),
    Headline("A quantized LLM: decoding", "llama.cpp", "llama", "Decoding speed"),
    Headline("A quantized LLM: both together", "llama.cpp", "llama", "Whole request"),
    Headline("Indexing and scatter", CPU, "indexing"),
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


def tables_of(run):
    return {table["name"]: Table(**table) for table in run["tables"]}


def headlines(tables):
    """Fastest first."""
    rows = []
    for work, peer, table, column, where in HEADLINES:
        speeds = tables[table].values(column, where)
        mean, span = statistics.geometric_mean(speeds), f"{min(speeds):.2f}x to {max(speeds):.2f}x"
        rows.append((mean, [work, peer, len(speeds), f"**{SPEED.format(mean)}**", span]))
    columns = {"Work": TEXT, "Against": TEXT, "Cases": "{:d}", "Speed": "{:s}", "Range": "{:s}"}
    return Table("headlines", columns, [row for _, row in sorted(rows, reverse=True)])


def machine_of(run):
    return f"{run['threads']} cores of {run['processor']}, at commit {run['commit']}"


def blocks_of(run):
    tables = tables_of(run)
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    facts = {"Commit": run["commit"], "Date": run["date"], "Processor": run["processor"]}
    facts |= {"Threads": run["threads"], "Device": run["device"], "Peers": versions}
    tables["run"] = Table("run", {"The run": TEXT, "": TEXT}, list(facts.items()))
    blocks = {name: table.markdown() for name, table in tables.items()}
    return blocks | {"headlines": f"On {machine_of(run)}:\n\n{headlines(tables).markdown()}"}


def filled(page, blocks):
    return BLOCK.sub(lambda found: f"{found[1]}{blocks[found[2]]}\n{found[3]}", page)


def refusal(run):
    if run["missing"]:
        return f"it lacks {', '.join(run['missing'])}"
    if not re.fullmatch(r"[0-9a-f]+", run["commit"]):
        return f"it is not of a commit ({run['commit'] or 'no git'})"
    return None


def main():
    import picture  # matplotlib is slow to import, and the test of the pages does not draw

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", nargs="?", type=Path, default=STORED, help="a new run to store")
    path = parser.parse_args().run
    if not path.is_file():
        parser.error(f"there is no {path}; `make bench` writes one")
    run = json.loads(path.read_text())
    if reason := refusal(run):
        parser.error(f"{path} cannot be published: {reason}")
    blocks = blocks_of(run)
    pages = {page: filled(page.read_text(), blocks) for page in PAGES}
    picture.draw(tables_of(run), f"Speed on {machine_of(run)}", ROOT / "docs" / "speed.png")
    STORED.write_text(json.dumps(run, indent=1) + "\n")
    for page, text in pages.items():
        page.write_text(text)


if __name__ == "__main__":
    main()
