"""Compares the block-scaled formats on a pretrained language model: size, perplexity and speed.

Needs transformers and matplotlib. The model is downloaded from Hugging Face on first use.
"""

import argparse
import copy
import math
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from torch_custom import quant

WINDOW = 256


class Result(NamedTuple):
    format: str
    megabytes: float
    perplexity: float
    tokens_a_second: float


def megabytes(model):
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 1e6


def perplexity(model, windows):
    losses = [model(window, labels=window).loss for window in windows.split(1)]
    return math.exp(torch.stack(losses).mean().item())


def tokens_a_second(model, prompt, count):
    """The best of three runs, after one that builds the kernels."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            min_new_tokens=count,
            max_new_tokens=count,
            do_sample=False,
            pad_token_id=0,
        ).cpu()
        times.append(time.perf_counter() - start)
    return count / min(times[1:])


def untie_head(model):
    """A head that is tied to the embeddings would stay unquantized, and bound the speed."""
    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight.detach().clone())


def plot(results, title, path):
    figure = Figure(figsize=(11, 4), layout="constrained")
    figure.suptitle(title)
    names, *columns = zip(*results, strict=True)
    labels = ("Size (MB)", "Perplexity (lower is better)", "Tokens a second")
    colours = ["tab:gray"] + ["tab:blue"] * (len(names) - 1)
    for axes, label, column in zip(
        figure.subplots(1, 3, sharey=True), labels, columns, strict=True
    ):
        axes.bar_label(axes.barh(names, column, color=colours), fmt="%.1f", padding=3)
        axes.set(xlabel=label, xlim=(0, 1.2 * max(column)), ylim=(len(names) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2", help="a name or a folder")
    parser.add_argument("--formats", nargs="+", choices=quant.FORMATS, default=quant.FORMATS)
    parser.add_argument(
        "--text", type=Path, help="to score; by default Python's language reference"
    )
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens to score")
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument(
        "--head",
        action="store_true",
        help="quantize a tied output head too, which ruins GPT-2 at 4 bits",
    )
    parser.add_argument("--plot", type=Path, default=Path("formats.png"))
    options = parser.parse_args()
    if min(options.windows, options.new_tokens) < 1:
        parser.error("--windows and --new-tokens must be at least 1")

    text = options.text.read_text() if options.text else topics["execmodel"] + topics["types"]
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(" ".join(text.split()), truncation=True, max_length=options.windows * WINDOW)
    if len(tokens.input_ids) < WINDOW:
        parser.error(f"the text must have at least {WINDOW} tokens")
    windows = torch.tensor(tokens.input_ids).unfold(0, WINDOW, WINDOW).to("custom")
    plain = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to("custom")

    results = []
    for format in tqdm(["float32", *options.formats], leave=False):
        model = copy.deepcopy(plain)
        if format != "float32":
            if options.head:
                untie_head(model)
            quant.quantize_(model, format)
        with torch.no_grad():
            speed = tokens_a_second(model, windows[:1, :8], options.new_tokens)
            results.append(Result(format, megabytes(model), perplexity(model, windows), speed))

    print("| Format | MB | Perplexity | Tokens a second |\n|---|--:|--:|--:|")
    for format, size, score, speed in results:
        print(f"| {format} | {size:.0f} | {score:.2f} | {speed:.1f} |")
    plot(results, f"{options.model} on {torch.custom.get_device_name()}", options.plot)
    print(f"\nThe plot is in {options.plot}")


if __name__ == "__main__":
    main()
