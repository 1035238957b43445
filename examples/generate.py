"""Generates text on the custom device with a small pretrained model, then with packed weights."""

import logging
import time

import torch

from torch_custom import quant, readback

NAME = "distilbert/distilgpt2"
PROMPT = "The harbour town woke slowly in winter, and"
TOKENS, FORMAT = 12, "mxfp8_e4m3"


def load():
    """The tokenizer and the model, or None after saying why not."""
    logging.disable(logging.WARNING)  # optional packages that transformers finds greet loudly
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
        tokenizer = AutoTokenizer.from_pretrained(NAME)
        return tokenizer, AutoModelForCausalLM.from_pretrained(NAME).to("custom")
    except ImportError:
        print("Text generation needs `pip install transformers`, so it is left out.")
    except OSError as error:
        reason = str(error).strip().partition("\n")[0]
        print(f"{NAME} could not be downloaded, so text generation is left out.\n  {reason}")
    return None


def generate(title, tokenizer, model):
    inputs = tokenizer(PROMPT, return_tensors="pt").to("custom")
    settings = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "no_repeat_ngram_size": 2}
    for _ in range(2):  # the first run builds the kernels
        start = time.perf_counter()
        with readback.strict():
            ids = model.generate(**inputs, **settings, pad_token_id=tokenizer.eos_token_id).cpu()
    rate = TOKENS / (time.perf_counter() - start)
    megabytes = torch.custom.memory_allocated() / 1e6
    print(f"  {title}, {megabytes:.0f} MB on the device, {rate:.0f} tokens a second:")
    print(f"    {tokenizer.decode(ids[0])!r}")


def main():
    print(f"\nGenerating with {NAME} (350 MB, downloaded once)", flush=True)
    if loaded := load():
        tokenizer, model = loaded
        generate("float32", tokenizer, model)
        quant.quantize_(model, FORMAT)
        generate(FORMAT, tokenizer, model)


if __name__ == "__main__":
    main()
