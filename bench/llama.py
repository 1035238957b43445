"""Language models through transformers, beside llama.cpp on the same cores.

Each side runs in a process of its own, which gives its peak memory. They take turns.
"""

import multiprocessing
import statistics
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics

import llama_files
from llama_sides import LONGEST, NEW_TOKENS, REQUESTS, Memory, Ours, Theirs, serve
from tables import HUNDREDTHS, SPEED, TEXT, WHOLE, Table

# Our file, the activations if they are not its default, and llama.cpp's file.
PAIRS = {
    "Q8_0": ("Q8_0.gguf", None, "Q8_0.gguf"),
    "Q8_0, int8": ("Q8_0.gguf", "int8", "Q8_0.gguf"),
    "Q4_K_M": ("Q4_K_M.gguf", None, "Q4_K_M.gguf"),
    "Q4_K_M, int8": ("Q4_K_M.gguf", "int8", "Q4_K_M.gguf"),
    "mxint8 (Q8_0)": ("mxint8", None, "Q8_0.gguf"),
    "mxfp4 (Q4_K_M)": ("mxfp4", None, "Q4_K_M.gguf"),
}
SHORT, PROMPT, PAUSE_SECONDS = 32, 256, 0.05
ROUNDS = {"135M": 5, "1B": 3}
PROCESSES = multiprocessing.get_context("spawn")


def text():
    """English prose that every Python has: its language reference."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(llama_files.SMALL)
    return tokenizer(" ".join(topics["execmodel"].split()))["input_ids"][:LONGEST]


@contextmanager
def process(kind, *arguments):
    near, far = PROCESSES.Pipe()
    child = PROCESSES.Process(target=serve, args=(kind, arguments, far), daemon=True)
    child.start()
    far.close()

    def ask(*call):
        time.sleep(PAUSE_SECONDS)
        near.send(call)
        return near.recv()

    yield ask
    near.send(None)
    child.join()


def compare(folder, name, tokens, meter):
    """Ours and llama.cpp's, for each thing that is measured."""
    file, activations, peer_file = PAIRS[name]
    with process(Ours, folder / file, activations) as ask:
        ask("prefill", tokens[:SHORT])  # fills the kernel cache
    with (
        process(Ours, folder / file, activations) as ours,
        process(Theirs, folder / peer_file) as theirs,
    ):

        def once(*call):
            return [ask(*call) for ask in (ours, theirs)]

        def median(*call, times=1):
            rounds = [once(*call) for _ in range(1 + times * ROUNDS[folder.name])][1:]
            return list(map(statistics.median, zip(*rounds, strict=True)))

        once("peak_memory")  # waits for both to load
        found = {"first": once("prompt", tokens[:SHORT])}
        rates = [meter("bandwidth")]
        for length in (SHORT, LONGEST):
            once("prefill", tokens[:length])
            found[length] = median("decode", times=2)
            rates.append(meter("bandwidth"))
        found["prompt"], found["memory"] = median("prompt", tokens[:PROMPT]), once("peak_memory")
        prompts = [tokens[n * SHORT : (n + 1) * SHORT] for n in range(REQUESTS)]
        found |= {way: median(way, prompts) for way in ("requests", "batch_of_requests")}
        found["perplexity"] = once("perplexity", tokens) if folder.name == "135M" else (None, None)
    files = (folder / file).glob("*.safetensors") if (folder / file).is_dir() else [folder / file]
    return found | {"bandwidth": max(rates), "bytes": sum(part.stat().st_size for part in files)}


def report(found):
    names = {"Model": TEXT, "Weights": TEXT}

    def add_speeds(table, labels, counts, times, *more):
        cells = [
            (n / ours, n / peer, peer / ours) for n, (ours, peer) in zip(counts, times, strict=True)
        ]
        table.add(*labels, *(cell for group in cells for cell in group), *more)

    def speeds(*phases):
        kinds = {", tokens/s": WHOLE, ", llama.cpp": WHOLE, ", speed": SPEED}
        return names | {phase + part: kind for phase in phases for part, kind in kinds.items()}

    with Table(
        "llama_decoding", speeds("After 32", "After 1,024") | {"Of bandwidth, %": WHOLE}
    ) as table:
        for labels, row in found.items():
            share = row["bytes"] * NEW_TOKENS / row[SHORT][0] / row["bandwidth"]
            add_speeds(table, labels, [NEW_TOKENS] * 2, [row[SHORT], row[LONGEST]], 100 * share)
    with Table("llama_prompts", speeds("Prompt", "generate_batch", "generate")) as table:
        for labels, row in found.items():
            times = [row[way] for way in ("prompt", "requests", "batch_of_requests")]
            add_speeds(table, labels, [PROMPT, *[REQUESTS * NEW_TOKENS] * 2], times)
    columns = {"First token, ms": WHOLE, "Peak MiB": WHOLE, "llama.cpp's MiB": WHOLE}
    columns |= {"Perplexity": HUNDREDTHS, "llama.cpp's perplexity": HUNDREDTHS}
    with Table("llama_memory", names | columns) as table:
        for labels, row in found.items():
            table.add(*labels, 1e3 * row["first"][0], *row["memory"], *row["perplexity"])


def main():
    found = {}
    with PROCESSES.Pool(1) as pool:
        tokens = pool.apply(text)
    for size in ROUNDS:
        with tempfile.TemporaryDirectory() as parent:
            with PROCESSES.Pool(1) as pool:
                pool.apply(llama_files.write_all, [size, folder := Path(parent, size)])
            with process(Memory) as meter:
                found |= {(size, name): compare(folder, name, tokens, meter) for name in PAIRS}
    report(found)


if __name__ == "__main__":
    main()
