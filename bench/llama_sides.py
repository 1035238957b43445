"""The two sides of llama.py. Each method that is timed gives seconds."""

import math
import os
import re
import time
import timeit
from pathlib import Path

NEW_TOKENS, REQUESTS, LONGEST = 32, 8, 1024


class Side:
    def peak_memory(self):
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10

    def perplexity(self, tokens):
        import torch

        logits = torch.as_tensor(self.logits(tokens))
        return math.exp(torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(tokens[1:])))


class Times(list):
    """A streamer that notes when the prompt and each token came."""

    def put(self, _):
        self.append(time.perf_counter())

    def end(self):
        pass


class Ours(Side):
    def __init__(self, path, activations=None):
        from transformers import AutoModelForCausalLM

        from torch_custom import quant

        where, file = (path, {}) if path.is_dir() else (path.parent, {"gguf_file": path.name})
        self.model = AutoModelForCausalLM.from_pretrained(where, device_map="custom", **file)
        self.model.generation_config.update(eos_token_id=None, pad_token_id=0, do_sample=False)
        if activations:
            quant.quantize_activations_(self.model, activations)

    def _generate(self, prompts, count, **options):
        import torch

        ids, times = torch.tensor(prompts, device="custom"), Times([time.perf_counter()])
        mask = torch.ones_like(ids)
        self.model.generate(
            ids, attention_mask=mask, max_new_tokens=count, streamer=times, **options
        )
        return times

    def prompt(self, tokens):
        start, _, first = self._generate([tokens], 1)
        return first - start

    def prefill(self, tokens):
        from transformers import DynamicCache

        self.context, self.cache = tokens, DynamicCache(config=self.model.config)
        self._generate([tokens], NEW_TOKENS + 1, cache=self.cache)

    def decode(self):
        self.cache.crop(-NEW_TOKENS - 1)
        _, _, first, *_, last = self._generate([self.context], NEW_TOKENS + 1, cache=self.cache)
        return last - first

    def requests(self, prompts):
        from transformers import GenerationConfig

        config, start = (
            GenerationConfig(max_new_tokens=NEW_TOKENS, eos_token_id=-1),
            time.perf_counter(),
        )
        results = self.model.generate_batch(prompts, config, progress_bar=False)
        if [len(result.generated_tokens) for result in results.values()] != [NEW_TOKENS] * REQUESTS:
            raise SystemExit("generate_batch did not finish its requests")
        return time.perf_counter() - start

    def batch_of_requests(self, prompts):
        start, *_, last = self._generate(prompts, NEW_TOKENS)
        return last - start

    def logits(self, tokens):
        import torch

        with torch.no_grad():
            return self.model(torch.tensor([tokens], device="custom")).logits[0].float().cpu()


class Theirs(Side):
    """Through llama.cpp's C interface, with its default options."""

    def __init__(self, path):
        import llama_cpp

        llama_cpp._logger.set_verbose(False)
        self.api = llama_cpp
        self.model = llama_cpp.llama_model_load_from_file(
            bytes(path), llama_cpp.llama_model_default_params()
        )
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(
            llama_cpp.llama_model_get_vocab(self.model)
        )
        self.batch, self.sequences = llama_cpp.llama_batch_init(LONGEST, 0, 1), 0

    def _start(self, sequences):
        if sequences != self.sequences:
            if self.sequences:
                self.api.llama_free(self.context)
            options = self.api.llama_context_default_params()
            options.n_threads = options.n_threads_batch = len(os.sched_getaffinity(0))
            options.n_ctx, options.n_seq_max = 2 * LONGEST, sequences
            self.context, self.sequences = (
                self.api.llama_init_from_model(self.model, options),
                sequences,
            )
        self.memory = self.api.llama_get_memory(self.context)
        self.api.llama_memory_clear(self.memory, False)

    def _run(self, rows, first, keeps_all=False):
        """The logits after each row of tokens."""
        import numpy

        batch, n = self.batch, 0
        for sequence, tokens in enumerate(rows):
            for i, token in enumerate(tokens):
                batch.token[n], batch.pos[n], batch.n_seq_id[n] = token, first + i, 1
                batch.seq_id[n][0], batch.logits[n] = sequence, keeps_all or i == len(tokens) - 1
                n += 1
        batch.n_tokens = n
        if self.api.llama_decode(self.context, batch):
            raise SystemExit("llama.cpp could not decode")
        shape = n if keeps_all else len(rows), self.vocabulary
        return numpy.ctypeslib.as_array(self.api.llama_get_logits(self.context), shape)

    def _continue(self, rows, first, count):
        start = time.perf_counter()
        for _ in range(count):
            rows, first = self._run(rows, first).argmax(1)[:, None].tolist(), first + len(rows[0])
        return time.perf_counter() - start

    def prompt(self, tokens):
        self._start(1)
        return self._continue([tokens], 0, 1)

    def prefill(self, tokens):
        self.prompt(tokens)
        self.length = len(tokens)

    def decode(self):
        self.api.llama_memory_seq_rm(self.memory, 0, self.length, -1)
        return self._continue([[1]], self.length, NEW_TOKENS)

    def requests(self, prompts):
        self._start(REQUESTS)
        return self._continue(prompts, 0, NEW_TOKENS)

    batch_of_requests = requests

    def logits(self, tokens):
        self._start(1)
        return self._run([tokens], 0, keeps_all=True).copy()


class Memory:
    def __init__(self):
        import torch

        import torch_custom  # noqa: F401

        self.ones = [torch.ones(1 << 28, device=device) for device in ("cpu", "custom")]

    def bandwidth(self):
        """Bytes a second."""
        sums = [lambda ones=ones: ones.sum().item() for ones in self.ones]
        return self.ones[0].nbytes / min(min(timeit.repeat(f, number=1, repeat=5)) for f in sums)


def serve(kind, arguments, pipe):
    side = kind(*arguments)
    while call := pipe.recv():
        pipe.send(getattr(side, call[0])(*call[1:]))
