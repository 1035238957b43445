"""Seconds to the first result of the demo's language model, from empty caches.

The first import builds kernels ahead. For comparison, they are also deleted after it.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tables import TENTHS, TEXT, Table

EXAMPLES = Path(__file__).parent.parent / "examples"
FIRST_RESULT = """
import time, generate
tokenizer, model = generate.load()
start = time.perf_counter()
inputs = tokenizer(generate.PROMPT, return_tensors="pt").to("custom")
model.generate(**inputs, max_new_tokens=generate.TOKENS, no_repeat_ngram_size=2).cpu()
print(time.perf_counter() - start)
"""
IMPORT = """
import time, torch
start = time.perf_counter()
import torch_custom
print(time.perf_counter() - start)
"""


def seconds(program, cache):
    environment = os.environ | {"TORCH_CUSTOM_CACHE_DIR": cache}
    command = [sys.executable, "-c", program]
    output = subprocess.check_output(
        command, cwd=EXAMPLES, env=environment, stderr=subprocess.DEVNULL
    )
    return float(output.splitlines()[-1])


def main():
    columns = {"From empty caches": TEXT, "Seconds": TENTHS}
    with tempfile.TemporaryDirectory() as cache, Table("cold_start", columns) as table:
        table.add("The first import", seconds(IMPORT, cache))
        table.add("The first text after it", seconds(FIRST_RESULT, cache))
        shutil.rmtree(Path(cache, "kernels"))
        table.add("The first text, with no kernel built ahead", seconds(FIRST_RESULT, cache))
        table.add("The first text of a later process", seconds(FIRST_RESULT, cache))


if __name__ == "__main__":
    main()
