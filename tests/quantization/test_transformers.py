"""Packed models through `save_pretrained` and `from_pretrained`, and the folders that open there."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from agreement import assert_same
from tiny_models import tiny
from torch_custom import cli, quant

pytestmark = pytest.mark.xdist_group("transformers")
TOKENS = torch.arange(6)[None]


def opened(folder, **options):
    import transformers

    load = transformers.AutoModelForCausalLM.from_pretrained
    model, report = load(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def assert_same_model(loaded, expected):
    mine, theirs = loaded.state_dict(), expected.state_dict()
    assert mine.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert_same(mine[name], tensor)
    assert_same(loaded.cpu()(TOKENS).logits, expected(TOKENS).logits)


def command(source, target, *more):
    return cli.main(["quantize", str(source), str(target), "--device", "cpu", *map(str, more)])


def rewrite_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "family, format, options",
    [
        ("llama", "mxfp4", {}),
        ("llama", "nvfp4", {"tied": "mxint8", "activations": "int8"}),
        ("gpt2", "hif4", {"tied": "mxfp4"}),
        ("mixtral", "nvfp4", {"activations": "mxfp8_e4m3"}),
        ("gpt_oss", "mxfp4", {"block_size": 64}),
    ],
)
def test_a_model_comes_back(tmp_path, family, format, options):
    packed = quant.quantize_(tiny(family), format, **options)
    copy.deepcopy(packed).to("custom").save_pretrained(tmp_path / "first", max_shard_size="5KB")
    loaded = opened(tmp_path / "first", device_map="custom")
    assert {tensor.device.type for tensor in loaded.state_dict().values()} == {"custom"}
    loaded.tie_weights()
    loaded.save_pretrained(tmp_path / "second")
    assert_same_model(loaded, packed)
    assert_same_model(opened(tmp_path / "second"), packed)
    assert_same_model(quant.load_(tiny(family, seed=1), tmp_path / "first"), packed)
    if "tied" in options:
        assert loaded.lm_head.packed_weight is loaded.get_input_embeddings().packed_weight


def test_no_unpacked_weight_is_ever_made(tmp_path):
    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, op, _, args, kwargs=None):
            out = op(*args, **kwargs or {})
            if isinstance(out, torch.Tensor) and out.is_floating_point() and not out.is_meta:
                ranks.add(out.dim())
            return out

    ranks = set()
    packed = quant.quantize_(tiny("llama"), "mxfp4", tied="mxint8")
    with Shapes():
        packed.save_pretrained(tmp_path)
        opened(tmp_path)
    assert max(ranks) == 1


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_the_commands_folder_opens(tmp_path, family):
    tiny(family).save_pretrained(tmp_path / "in")
    assert command(tmp_path / "in", tmp_path / "out", "--format=mxfp4", "--activations=int8") == 0
    picks = lambda _, name: name != "lm_head"  # noqa: E731
    expected = quant.quantize_(tiny(family), "mxfp4", filter=picks, activations="int8")
    assert_same_model(opened(tmp_path / "out"), expected)
    rewrite_config(tmp_path / "out", quantization_config=None)  # as the first release left it
    assert_same_model(opened(tmp_path / "out"), expected)


def test_experts_with_tensor_scales_of_their_own_stay_packed(tmp_path):
    plain = tiny("mixtral")
    plain.save_pretrained(tmp_path / "in")
    assert command(tmp_path / "in", tmp_path / "out", "--format=nvfp4", "--only=*experts*") == 0
    stored = quant.load(tmp_path / "out")

    def stacked(part):
        names = (f"model.layers.0.block_sparse_moe.experts.{n}.{part}.weight" for n in range(4))
        return torch.stack([stored[name].dequantize() for name in names])

    experts = plain.model.layers[0].mlp.experts
    experts.gate_up_proj.data = torch.cat([stacked("w1"), stacked("w3")], 1)
    experts.down_proj.data = stacked("w2")
    loaded = opened(tmp_path / "out", device_map="custom")
    packed = loaded.model.layers[0].mlp.experts.packed_gate_up_proj.scaled()
    assert_same(packed.dequantize(), experts.gate_up_proj)
    assert_same(loaded(TOKENS.custom()).logits, plain(TOKENS).logits, rtol=1e-4, atol=1e-4)
    loaded.save_pretrained(tmp_path / "again")
    assert_same_model(opened(tmp_path / "again"), loaded.cpu())
    assert_same_model(quant.load_(tiny("mixtral", seed=1), tmp_path / "out"), loaded)


@pytest.mark.parametrize("family, format", [("gpt2", "nvfp4"), ("gpt_oss", "mxfp4")])
def test_the_keys_of_a_state_dict_are_read_too(tmp_path, family, format):
    packed = quant.quantize_(tiny(family), format)
    packed.config.save_pretrained(tmp_path)
    state = {name: tensor.clone() for name, tensor in packed.state_dict().items()}
    save_file(state, tmp_path / "model.safetensors")
    assert_same_model(opened(tmp_path), packed)
    assert_same_model(quant.load_(tiny(family, seed=1), tmp_path), packed)


def test_gpt_oss_and_modelopt_folders(tmp_path):
    def as_gpt_oss(name, weight):
        blocks = weight.elements.unflatten(-1, (-1, 16))
        return {f"{name}_blocks": blocks, f"{name}_scales": weight.block_scales}

    def as_modelopt(name, weight):
        scales = {f"{name}_scale": weight.block_scales.view(torch.float8_e4m3fn)}
        more = {f"{name}_scale_2": weight.tensor_scale, name[:-6] + "input_scale": torch.ones(())}
        return {name: weight.elements} | scales | more

    for family, format, ending, stored, described in (
        ("gpt_oss", "mxfp4", "_proj", as_gpt_oss, {"quant_method": "mxfp4"}),
        ("llama", "nvfp4", "_proj.weight", as_modelopt, {"quant_method": "modelopt"}),
        ("llama", "nvfp4", "_proj.weight", as_modelopt, None),
    ):
        plain = tiny(family)
        state = {name: tensor.clone() for name, tensor in plain.state_dict().items()}
        for name in [name for name in state if name.endswith(ending)]:
            weight = state.pop(name)
            state |= stored(
                name, quant.quantize(weight.mT if weight.dim() == 3 else weight, format)
            )
        plain.save_pretrained(tmp_path)
        save_file(state, tmp_path / "model.safetensors")
        rewrite_config(tmp_path, quantization_config=described)
        layers = "experts" if family == "gpt_oss" else "_proj"
        expected = quant.quantize_(
            plain, format, filter=lambda _, name, end=layers: name.endswith(end)
        )
        assert_same_model(opened(tmp_path), expected)


@pytest.mark.parametrize("scheme", ["NVFP4A16", "MXFP4A16", "MXFP8A16"])
def test_folders_that_compressed_tensors_wrote(tmp_path, scheme):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = tiny("llama").bfloat16()
    config = quantization.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            rules, whole = layer.quantization_scheme.weights, None
            if scheme == "NVFP4A16":
                whole = layer.weight_global_scale.data = torch.tensor([1024.0])
                assert generate_gparam(*layer.weight.detach().aminmax()) > whole
            ranges = layer.weight.detach().unflatten(1, (-1, rules.group_size)).aminmax(dim=-1)
            layer.weight_scale.data = calculate_qparams(*ranges, rules, whole)[0].bfloat16()
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    ours, theirs = (variant.model.layers[0].mlp.up_proj for variant in (opened(tmp_path), model))
    assert isinstance(ours, quant.QuantizedLinear)
    assert_same(ours.weight.dequantize(torch.bfloat16), theirs.weight, rtol=0, atol=0)


def test_a_damaged_or_ill_fitting_folder_names_the_tensor(tmp_path):
    packed, path = quant.quantize_(tiny("llama"), "mxfp4"), tmp_path / "model.safetensors"

    def drop(ending):
        kept = {
            name: value for name, value in quant.load(path).items() if not name.endswith(ending)
        }
        quant.save(kept, path)

    for corrupt, text in (
        (lambda: path.write_bytes(path.read_bytes()[:-1]), "ends within 'model.layers.0"),
        (lambda: drop("up_proj.weight"), r"lacks 'model\.layers\.0\.mlp\.up_proj\.weight'"),
        (lambda: drop("model.norm.weight"), r"lacks 'model\.norm\.weight'"),
        (lambda: rewrite_config(tmp_path, intermediate_size=32), r"mlp\.\w+\.weight' has shape"),
        (lambda: rewrite_config(tmp_path, num_hidden_layers=0), "no place for 'model.layers.0"),
    ):
        packed.save_pretrained(tmp_path)
        corrupt()
        with pytest.raises(quant.CheckpointError, match=text):
            opened(tmp_path)


def test_plain_models_are_left_to_transformers(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    assert not hasattr(opened(tmp_path), "hf_quantizer")
    assert "model.embed_tokens.weight" in load_file(tmp_path / "model.safetensors")


def test_experts_are_calibrated_each_on_its_own_rows():
    plain, tokens = tiny("gpt_oss"), torch.arange(40)[None]
    errors = []
    for batches in (None, [tokens]):
        picks = lambda _, name: name.endswith("experts")  # noqa: E731
        packed = quant.quantize_(copy.deepcopy(plain), "mxfp4", filter=picks, calibrate=batches)
        errors.append((packed(tokens).logits - plain(tokens).logits).square().mean())
    assert errors[1] < errors[0] / 4


def test_the_command_calibrates(tmp_path, capsys):
    import tokenizers
    import transformers

    source, text = tmp_path / "in", tmp_path / "text.txt"
    letters = {letter: number for number, letter in enumerate("?\n abcdefghijklmnopqrstuvwxyz")}
    splitter = tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=splitter).save_pretrained(source)
    tiny("llama").save_pretrained(source)
    words = "the quick brown fox\njumps over the lazy dog"
    options = ("--format=mxfp4", "--tied=mxint8", "--calibrate", text)

    for content, problem in (
        (b" \r\n", "holds no text"),
        (words.encode("utf-16"), "must be UTF-8"),
    ):
        text.write_bytes(content)
        assert command(source, tmp_path / "out", *options) == 1
        assert problem in capsys.readouterr().err and not (tmp_path / "out").exists()

    text.write_text(words + "\n", encoding="utf-8-sig", newline="\r\n")
    assert command(source, tmp_path / "out", *options) == 0
    printed = capsys.readouterr()
    assert "calibrating: 100%" in printed.err and "model.embed_tokens.weight" in printed.out
    batch = torch.tensor([[letters[letter] for letter in words]])
    expected = quant.quantize_(tiny("llama"), "mxfp4", tied="mxint8", calibrate=batch)
    assert_same_model(opened(tmp_path / "out"), expected)
    assert (tmp_path / "out" / "tokenizer.json").exists()
