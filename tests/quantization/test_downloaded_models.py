"""GGUF files, and GPTQ, AWQ and compressed-tensors folders, through `from_pretrained`."""

import json

import numpy
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from agreement import assert_same
from gguf_files import FACTORS, TYPES, random_blocks, write_gguf
from torch_custom import quant

IDS = torch.tensor([[3, 41, 7, 22, 5]])


@pytest.fixture(scope="module")
def load():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained


def assert_same_logits(model, expected):
    with torch.no_grad():
        logits = model(IDS.to(model.device)).logits
        assert_same(logits, expected(IDS).logits, rtol=1e-3, atol=1e-3)


def gguf_model(folder, architecture, change=lambda tensors: None):
    attention = {"attn_q": (256, 256), "attn_k": (128, 256), "attn_v": (128, 256)}
    mlp = {"ffn_up": (512, 256), "ffn_down": (256, 512)}
    fields = {
        "block_count": 1, "context_length": 64, "embedding_length": 256, "feed_forward_length": 512,
        "attention.head_count": 4, "vocab_size": 50,
    }  # fmt: skip
    vectors = dict.fromkeys(["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"], 256)
    if architecture == "gpt2":
        shapes = {"attn_qkv": (768, 256), "ffn_up": (1024, 256), "ffn_down": (256, 1024)}
        biases = {f"blk.0.{name}": shape[0] for name, shape in shapes.items()}
        plain = {
            f"{name}.bias": n for name, n in (vectors | biases | {"blk.0.attn_output": 256}).items()
        }
        plain["position_embd.weight"] = (1024, 256)
    else:
        shapes, plain = attention | mlp | {"ffn_gate": (512, 256)}, {}
        fields |= {"attention.head_count_kv": 2, "attention.layer_norm_rms_epsilon": 1e-5}
    if architecture == "qwen3moe":
        shapes = attention | {f"ffn_{name}_exps": (4, 768, 256) for name in ("gate", "up")}
        shapes["ffn_down_exps"] = (4, 256, 768)
        plain = {"blk.0.ffn_gate_inp.weight": (4, 256)}
        vectors |= {"blk.0.attn_q_norm": 64, "blk.0.attn_k_norm": 64}
        fields |= {"expert_count": 4, "expert_used_count": 2, "attention.key_length": 64}
    shapes = {
        f"blk.0.{name}": shape for name, shape in (shapes | {"attn_output": (256, 256)}).items()
    }
    shapes["token_embd"] = (50257 if architecture == "gpt2" else 50, 256)
    kinds = list(FACTORS) * 2
    tensors = {
        f"{name}.weight": random_blocks("Q4_K" if "exps" in name else kinds[n], *shape, seed=n)
        for n, (name, shape) in enumerate(shapes.items())
    }
    generator = numpy.random.default_rng(0)
    for name, shape in (plain | {f"{name}.weight": n for name, n in vectors.items()}).items():
        tensors[name] = generator.normal(0, 0.5, shape).astype("float32"), None
    change(tensors)
    return write_gguf(folder / "m.gguf", tensors, architecture, fields)


def with_head(tensors):
    tensors["output.weight"] = random_blocks("Q6_K", 50, 256)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "qwen3moe"])
def test_gguf_stays_packed(load, tmp_path, architecture):
    file = gguf_model(tmp_path, architecture, *[with_head] * (architecture == "qwen3moe"))
    expected = load(tmp_path, gguf_file=file.name)
    model = load(tmp_path, gguf_file=file.name, device_map="custom")
    held = [*model.parameters(), *model.buffers()]
    assert sum(tensor.nbytes for tensor in held) < 1.3 * file.stat().st_size
    assert {tensor.device.type for tensor in held} == {"custom"}
    assert_same_logits(model, expected)
    model.save_pretrained(tmp_path / "saved")
    assert_same_logits(load(tmp_path / "saved", device_map="custom"), expected)
    decoded = quant.dequantize_(model).state_dict()
    assert list(decoded) == list(expected.state_dict())
    assert all(decoded[name].cpu().equal(value) for name, value in expected.state_dict().items())
    assert [type(part) for part in model.modules()] == [type(part) for part in expected.modules()]
    assert len(list(model.parameters())) == len(list(expected.parameters()))


def test_other_gguf_types_are_decoded_and_named(load, tmp_path):
    zeros = {"blk.0.attn_v.weight": (numpy.zeros((128, 160), "uint8"), TYPES.Q4_1)}
    file = gguf_model(tmp_path, "llama", lambda tensors: tensors.update(zeros))
    with pytest.warns(UserWarning, match="'Q4_1'"):
        model = load(tmp_path, gguf_file=file.name, device_map="custom")
    assert_same_logits(model, load(tmp_path, gguf_file=file.name))


def test_damaged_gguf_models_are_refused(load, tmp_path):
    file = gguf_model(tmp_path, "llama", lambda tensors: tensors.pop("blk.0.ffn_up.weight"))
    with pytest.raises(quant.CheckpointError, match=r"lacks 'model.layers.0.mlp.up_proj.weight'"):
        load(tmp_path, gguf_file=file.name, device_map="custom")
    file.write_bytes(file.read_bytes()[:-500])
    with pytest.raises(quant.CheckpointError, match=r"'blk.0.ffn_norm.weight' .* truncated"):
        load(tmp_path, gguf_file=file.name, device_map="custom")


def words(codes, bits, order=None):
    """Along the last dimension."""
    fields = codes.long().unflatten(-1, (-1, 32 // bits))
    fields = fields if order is None else fields[..., order]
    return (fields << bits * torch.arange(32 // bits)).sum(-1).int().contiguous()


def layer_parts(config, rows, length):
    """As that library stores them, with the values that it decodes."""
    method, options = (
        config["quant_method"],
        config.get("config_groups", {}).get("a", {}).get("weights", config),
    )
    bits, size = options.get("bits") or options["num_bits"], options.get("group_size") or -1
    groups = torch.arange(length) // (length if size < 0 else size)
    is_sorted = not (options.get("desc_act") or options.get("actorder"))
    groups = groups if is_sorted else groups[torch.randperm(length)]
    codes, zeros = (torch.randint(2**bits, (rows, n)) for n in (length, groups.max() + 1))
    zeros = torch.full_like(zeros, 2 ** (bits - 1)) if options.get("symmetric") else zeros
    scales = (torch.rand(zeros.shape) / 2 ** (bits + 2)).half()
    values = (codes - zeros[:, groups]) * scales[:, groups].float()
    if method == "gptq":
        stored = zeros if config.get("checkpoint_format") == "gptq_v2" else (zeros - 1) % 2**bits
        parts = {
            "qweight": words(codes, bits).T,
            "qzeros": words(stored.T, bits),
            "g_idx": groups.int(),
        }
        return parts | {"scales": scales.T}, values
    if method == "awq":
        qweight, qzeros = (words(part.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for part in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, values
    if config["format"] == "int-quantized":
        return {"weight": (codes - 128).char(), "weight_scale": scales}, values
    parts = {"weight_packed": words(codes, bits), "weight_shape": torch.tensor([rows, length])}
    parts |= {} if options.get("symmetric") else {"weight_zero_point": words(zeros.T, bits).T}
    return parts | {"weight_scale": scales} | (
        {} if is_sorted else {"weight_g_idx": groups.int()}
    ), values


def compressed(format, **weights):
    groups = {"a": {"targets": ["Linear"], "weights": {"type": "int", **weights}}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
CONFIGS = {
    "GPTQ": GPTQ,
    "GPTQ with g_idx": GPTQ | {"desc_act": True},
    "GPTQ v2 in 8 bits": GPTQ | {"bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"},
    "AWQ": {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"},
    "W4A16": compressed("pack-quantized", num_bits=4, group_size=32, symmetric=True),
    "asymmetric": compressed(
        "pack-quantized", num_bits=4, group_size=32, symmetric=False, actorder="group"
    ),
    "W8A16": compressed("pack-quantized", num_bits=8, symmetric=True),
    "W8A8": compressed("int-quantized", num_bits=8, symmetric=True),
}


def integer_folder(folder, config, family="llama"):
    """Gives the model that it stands for."""
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}
    sizes |= {"intermediate_size": 96} if family == "llama" else {}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **sizes)
    )
    model.save_pretrained(folder)
    stored = load_file(folder / "model.safetensors")
    for name, layer in model.named_modules():
        if type(layer).__name__ in ("Linear", "Conv1D") and name != "lm_head":
            weight = layer.weight.data if isinstance(layer, nn.Linear) else layer.weight.data.T
            parts, weight[:] = layer_parts(config, *weight.shape)
            del stored[f"{name}.weight"]
            stored |= {f"{name}.{key}": part.contiguous() for key, part in parts.items()}
            if config["quant_method"] == "gptq":
                stored.setdefault(f"{name}.bias", torch.zeros(len(weight)))
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    describe(folder, config)
    return model.eval()


def describe(folder, config):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))


@pytest.mark.parametrize(
    "name, family", [*((name, "llama") for name in CONFIGS), ("GPTQ with g_idx", "gpt2")]
)
def test_integer_folders(load, tmp_path, name, family):
    expected = integer_folder(tmp_path, CONFIGS[name], family)
    model = load(tmp_path, device_map="custom")
    formats = [
        layer.weight.format for layer in model.modules() if isinstance(layer, quant.QuantizedLinear)
    ]
    assert formats == ["int8" if "8" in name else "int4"] * (7 if family == "llama" else 4)
    assert_same_logits(model, expected)
    assert sum(
        isinstance(value, quant.ScaledTensor) for value in quant.load(tmp_path).values()
    ) == len(formats)
    model.save_pretrained(tmp_path / "saved")
    decoded = quant.dequantize_(load(tmp_path / "saved"))
    assert all(a.equal(b) for a, b in zip(decoded.parameters(), expected.parameters(), strict=True))
    decoded.save_pretrained(tmp_path / "plain")
    assert "quantization_config" not in (tmp_path / "plain" / "config.json").read_text()


@pytest.mark.parametrize(
    "name, changes, text",
    [
        ("GPTQ", {"bits": 3}, "3 bits"),
        ("GPTQ", {"checkpoint_format": "marlin"}, "'marlin'"),
        ("AWQ", {"version": "gemv"}, "'gemv'"),
        (
            "W4A16",
            compressed("pack-quantized", num_bits=4, symmetric=False),
            "no weight_zero_point",
        ),
        ("GPTQ", {"g_idx": lambda part: part * 0}, "g_idx does not put"),
        ("GPTQ", {"scales": lambda part: part / 0}, "infinite or NaN"),
        ("AWQ", {"qzeros": lambda part: part[:1]}, "zero points of shape"),
        ("AWQ", {"qweight": lambda part: part.short()}, "torch.int16"),
        ("W4A16", {"weight_shape": lambda part: part * 3}, "weight_shape"),
    ],
)
def test_other_and_damaged_folders_are_refused(load, tmp_path, name, changes, text):
    integer_folder(tmp_path, CONFIGS[name])
    stored = load_file(tmp_path / "model.safetensors")
    for key, change in changes.items():
        if callable(change):
            key = f"model.layers.0.mlp.up_proj.{key}"
            save_file(stored | {key: change(stored[key])}, tmp_path / "model.safetensors")
    describe(
        tmp_path,
        CONFIGS[name] | {key: value for key, value in changes.items() if not callable(value)},
    )
    with pytest.raises(quant.CheckpointError, match=f"_proj.weight' .*{text}"):
        load(tmp_path, device_map="custom")


@pytest.mark.parametrize("use_dora", [False, True])
def test_adapters_train_over_packed_weights_and_merge_into_decoded_ones(use_dora):
    from peft import LoraConfig, get_peft_model

    base = quant.quantize_(nn.Sequential(nn.Linear(64, 64)).to("custom"), "nvfp4")
    model = get_peft_model(base, LoraConfig(target_modules=["0"], use_dora=use_dora))
    x, optimizer = torch.randn(4, 64, device="custom"), torch.optim.SGD(model.parameters(), 0.5)
    before = model(x).square().mean()
    before.backward()
    optimizer.step()
    trained = model(x)
    assert trained.square().mean() < before
    with pytest.raises(AttributeError, match=r"packed weight .* quant\.dequantize_"):
        model.merge_and_unload()
    assert_same(quant.dequantize_(model).merge_and_unload()(x), trained.cpu(), rtol=1e-4, atol=1e-5)
