"""A language model's perplexity in each format, rounded plainly and calibrated. About a minute a format.

It calibrates on the start of the text, and measures on its end.
"""

import argparse
import copy
import math
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tables import HUNDREDTHS, SHARE, TEXT, Table
from torch_custom import quant

WINDOW = 512


@torch.no_grad()
def perplexity(model, windows):
    losses = [model(ids, labels=ids).loss.item() for ids in windows]
    return math.exp(sum(losses) / len(losses))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--formats", nargs="+", choices=quant.FORMATS, default=quant.FORMATS)
    parser.add_argument("--calibration-windows", type=int, default=8)
    parser.add_argument("--test-windows", type=int, default=8)
    parser.add_argument("--tied", choices=quant.FORMATS)
    parser.add_argument("--activations")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(options.text.read_text(encoding="utf-8-sig"), verbose=False)["input_ids"]
    windows = torch.tensor(tokens).to("custom")[None].split(WINDOW, 1)[:-1]
    if len(windows) < options.calibration_windows + options.test_windows:
        parser.error(f"the text has only {len(windows)} windows of {WINDOW} tokens")
    batches, test = windows[: options.calibration_windows], windows[-options.test_windows :]
    plain = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to("custom")
    whole = perplexity(plain, test)
    print(f"{options.model} in float32: {whole:.2f}")
    more = {"tied": options.tied, "activations": options.activations}
    columns = {"Format": TEXT, "Rounded": HUNDREDTHS, "Calibrated": HUNDREDTHS}
    with Table("perplexity", columns | {"Share of the loss removed": SHARE}) as table:
        for format in options.formats:
            rounded, calibrated = (
                perplexity(
                    quant.quantize_(copy.deepcopy(plain), format, calibrate=data, **more), test
                )
                for data in (None, batches)
            )
            share = (rounded - calibrated) / (rounded - whole) if rounded > 1.01 * whole else None
            table.add(format, rounded, calibrated, share)


if __name__ == "__main__":
    main()
