"""Seconds to the first result of the demo's language model, from empty caches.

The first import builds kernels ahead. For comparison, they are also deleted after it.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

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


with tempfile.TemporaryDirectory() as cache:
    print(f"The first import: {seconds(IMPORT, cache):.1f} s")
    print(f"The first result after it: {seconds(FIRST_RESULT, cache):.1f} s")
    shutil.rmtree(Path(cache, "kernels"))
    print(f"With no kernel built ahead: {seconds(FIRST_RESULT, cache):.1f} s")
    print(f"In a later process: {seconds(FIRST_RESULT, cache):.1f} s")
