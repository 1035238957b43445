"""GPT-2 from an empty kernel cache: the wait for the first token, then 500 more."""

import os
import tempfile
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, StoppingCriteria

import torch_custom  # noqa: F401
from custom_backend.runtime import counters
from tables import TEXT, Table

NAME, TOKENS = "openai-community/gpt2", 500


class Log(StoppingCriteria):
    def __init__(self):
        self.times, self.builds, self.memory = [], [], []

    def __call__(self, ids, *_, **__):
        torch.custom.synchronize()
        self.times.append(time.perf_counter())
        self.builds.append(counters.totals()["builds"])
        self.memory.append((torch.custom.memory_allocated(), torch.custom.memory_reserved()))
        return torch.zeros(len(ids), dtype=torch.bool, device=ids.device)


def main():
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
    log, start = Log(), time.perf_counter()
    inputs = tokenizer("The harbour town woke slowly in winter", return_tensors="pt").to("custom")
    model.to("custom").generate(
        **inputs,
        min_new_tokens=TOKENS,
        max_new_tokens=TOKENS,
        pad_token_id=tokenizer.eos_token_id,
        stopping_criteria=[log],
    )
    config, megabyte = model.config, 2**20
    cache = (TOKENS - 10) * 2 * config.n_layer * config.n_embd * 4 / megabyte
    used, held = (
        (last - first) / megabyte for first, last in zip(log.memory[9], log.memory[-1], strict=True)
    )
    with Table("generation", {"GPT-2": TEXT, "Measured": "{:.3g}"}) as table:
        table.add("Seconds from the loaded model to the first token", log.times[0] - start)
        table.add("Kernels built", log.builds[-1])
        table.add("The token for which the last was built", log.builds.index(log.builds[-1]) + 1)
        table.add("Tokens a second, from token 10", (TOKENS - 10) / (log.times[-1] - log.times[9]))
        table.add("Growth of the KV cache from token 10, MiB", cache)
        table.add("Growth of all tensors, MiB", used)
        table.add("Growth of reserved memory, MiB", held)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty:
        os.environ["TORCH_CUSTOM_CACHE_DIR"] = empty
        main()
