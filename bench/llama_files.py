"""The models of llama.py: GGUF files that llama.cpp quantizes, and folders in our own formats."""

import copy
import ctypes

SMALL = "HuggingFaceTB/SmolLM2-135M"
# The shape of Llama 3.2 1B, with random weights.
LARGE = {
    "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32,
    "num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": True,
}  # fmt: skip
GGUF_KINDS = ("Q8_0", "Q4_K_M")
MX_FORMATS = ("mxint8", "mxfp4")  # with the tied embedding in mxint8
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


def write_gguf(model, path):
    """In float16, for llama.cpp to quantize."""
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
        writer.add_tensor(
            name, (weight.float() if weight.dim() == 1 else weight.half()).detach().numpy()
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_all(size, folder):
    import llama_cpp
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    from torch_custom import quant

    torch.manual_seed(0)
    if size == "135M":
        model = AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.bfloat16)
    else:
        model = AutoModelForCausalLM.from_config(LlamaConfig(**LARGE), dtype=torch.bfloat16)
    folder.mkdir()
    write_gguf(model, folder / "F16.gguf")
    llama_cpp._logger.set_verbose(False)
    for kind in GGUF_KINDS:
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        files = (bytes(folder / f"{name}.gguf") for name in ("F16", kind))
        if llama_cpp.llama_model_quantize(*files, ctypes.byref(options)):
            raise SystemExit(f"llama.cpp could not quantize to {kind}")
    (folder / "F16.gguf").unlink()
    for format in MX_FORMATS:
        packed = copy.deepcopy(model).to("custom")
        quant.quantize_(packed, format, tied="mxint8", activations="int8")
        packed.float().save_pretrained(folder / format)
