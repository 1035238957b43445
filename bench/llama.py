"""SmolLM2-135M through transformers' `generate`, beside llama.cpp on the same cores.

Each side runs in a process of its own, which gives its peak memory. They take turns.
"""

import json
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from pathlib import Path

from tables import SPEED, TEXT, WHOLE, Table

NAME = "HuggingFaceTB/SmolLM2-135M"
PAIRS = {"mxint8": "Q8_0", "mxfp4": "Q4_0"}  # both sides keep the tied embedding in 8 bits
PROMPT, NEW_TOKENS, ROUNDS = 256, 64, 5
SENTENCE = (
    "The harbour town woke slowly in winter, and the boats stayed in until the fog had lifted. "
)
PAUSE_SECONDS = 0.05
GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
}


def write_gguf(model, path, kind):
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # it rotates neighbours, not halves
            halves = weight.unflatten(0, (-1, 2, config.head_dim // 2))
            weight = halves.transpose(1, 2).flatten(0, 2)
        for theirs, ours in GGUF_NAMES.items():
            name = name.replace(theirs, ours)
        stored = "F32" if weight.dim() == 1 else "Q8_0" if name.startswith("token_embd") else kind
        stored = gguf.GGMLQuantizationType[stored]
        writer.add_tensor(name, gguf.quantize(weight.detach().numpy(), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def prepare(folder):
    """Both sides' files, the prompt, and the token that the unquantized model gives next."""
    import copy

    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from torch_custom import quant

    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    for format, kind in PAIRS.items():
        write_gguf(model, folder / kind, kind)
        packed = copy.deepcopy(model).to("custom")
        quant.quantize_(packed, format, tied="mxint8", activations="int8")
        packed.save_pretrained(folder / format)
    prompt = AutoTokenizer.from_pretrained(NAME)(SENTENCE * PROMPT)["input_ids"][:PROMPT]
    with torch.no_grad():
        first = model(torch.tensor([prompt])).logits[0, -1].argmax().item()
    (folder / "prompt.json").write_text(json.dumps([prompt, first]))


def ours(path, prompt):
    """A function that gives each new token with the time at which it came."""
    import torch
    from transformers import AutoModelForCausalLM

    import torch_custom

    class Streamer(list):
        def put(self, tokens):
            self.append((tokens.flatten()[-1].item(), time.perf_counter()))

        def end(self):
            del self[0]  # the prompt

    model = AutoModelForCausalLM.from_pretrained(path, device_map="custom")
    ids = torch.tensor([prompt], device="custom")

    def generate():
        with torch_custom.readback.strict():
            model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=NEW_TOKENS + 1,
                do_sample=False,
                pad_token_id=model.config.eos_token_id,
                cache_implementation="static",
                streamer=(streamer := Streamer()),
            )
        return streamer

    return generate, torch.custom.max_memory_allocated


def theirs(path, prompt):
    import llama_cpp
    import numpy

    cores = len(os.sched_getaffinity(0))
    threads = {"n_threads": cores, "n_threads_batch": cores}
    model = llama_cpp.Llama(str(path), n_ctx=PROMPT + NEW_TOKENS, verbose=False, **threads)

    def generate():
        model.reset()
        tokens, stream = prompt, []
        for _ in range(NEW_TOKENS + 1):
            model.eval(tokens)
            logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
            tokens = [int(numpy.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax())]
            stream.append((tokens[0], time.perf_counter()))
        return stream

    return generate, None


def serve(load, path, pipe):
    prompt, expected = json.loads(path.with_name("prompt.json").read_text())
    generate, peak_of_tensors = load(path, prompt)
    while pipe.recv():
        start = time.perf_counter()
        (token, first), *rest = generate()
        if token != expected or len(rest) != NEW_TOKENS:
            raise SystemExit(f"{path.name} does not continue the prompt as the model does")
        pipe.send((first - start, rest[-1][1] - first))
    resident = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10
    pipe.send((resident, peak_of_tensors() >> 20 if peak_of_tensors else None))


def compare(processes, folder, format, kind):
    """For each side: the median seconds of the prompt and of decoding, and its peak memory."""
    pipes = []
    for load, name in ((ours, format), (theirs, kind)):
        near, far = processes.Pipe()
        processes.Process(target=serve, args=(load, folder / name, far), daemon=True).start()
        far.close()
        pipes.append(near)

    def ask(pipe, goes_on=True):
        time.sleep(PAUSE_SECONDS)
        pipe.send(goes_on)
        return pipe.recv()

    rounds = [[ask(pipe) for pipe in pipes] for _ in range(2 + ROUNDS)][2:]
    return [
        (*map(statistics.median, zip(*times, strict=True)), ask(pipe, False))
        for pipe, times in zip(pipes, zip(*rounds, strict=True), strict=True)
    ]


def main():
    processes = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as name:
        with processes.Pool(1) as pool:
            pool.apply(prepare, [Path(name)])
        found = {", ".join(pair): compare(processes, Path(name), *pair) for pair in PAIRS.items()}

    columns = {"Formats": TEXT}
    for phase in ("Prompt", "Decoding"):
        columns |= {
            f"{phase}, tokens/s": WHOLE,
            f"{phase}, llama.cpp": WHOLE,
            f"{phase} speed": SPEED,
        }
    with Table("llama", columns | {"Whole request": SPEED}) as table:
        for formats, ((*times, _), (*peer_times, _)) in found.items():
            cells = []
            for tokens, seconds, peer in zip((PROMPT, NEW_TOKENS), times, peer_times, strict=True):
                cells += [tokens / seconds, tokens / peer, peer / seconds]
            table.add(formats, *cells, sum(peer_times) / sum(times))
    columns = {"Formats": TEXT, "Our process, MiB": WHOLE, "Its tensors": WHOLE, "llama.cpp": WHOLE}
    with Table("llama_memory", columns) as table:
        for formats, ((*_, peak), (*_, peer_peak)) in found.items():
            table.add(formats, *peak, peer_peak[0])


if __name__ == "__main__":
    main()
