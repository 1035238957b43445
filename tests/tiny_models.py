"""Language models of one small layer, with random weights."""

import torch


def tiny(family, seed=0, **changes):
    import transformers

    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 40}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
    routing = {"num_local_experts": 4, "num_experts_per_tok": 2, "initializer_range": 0.2}
    options = sizes | heads | routing | {"tie_word_embeddings": family in ("llama", "gpt2")}
    config = transformers.AutoConfig.for_model(family, **options | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.data.normal_()
    return model
