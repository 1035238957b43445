"""A model is filled rightly from a folder, whatever its names, or the call raises."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from agreement import assert_same
from tiny_models import tiny
from torch_custom import cli, quant

pytestmark = pytest.mark.xdist_group("transformers")
DATA = Path(__file__).with_name("data")
TOKENS = torch.arange(6)[None]


@pytest.fixture
def transformers():
    import transformers

    return transformers


def llava(transformers):
    vision = transformers.CLIPVisionConfig(
        hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2,
        image_size=8, patch_size=4,
    )  # fmt: skip
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=tiny("llama").config, image_token_id=39
    )
    return transformers.LlavaForConditionalGeneration(config).eval()


def as_fp8(name, weight):
    scale = weight.abs().amax(1) / 448
    codes = (weight / scale[:, None]).to(torch.float8_e4m3fn)
    return {name: codes, f"{name}_scale": scale}, codes.float() * scale[:, None]


def as_nvfp4(name, weight):
    packed = quant.quantize(weight, "nvfp4")
    scales = packed.block_scales.view(torch.float8_e4m3fn)
    parts = {name: packed.elements, f"{name}_scale": scales, f"{name}_scale_2": packed.tensor_scale}
    return parts, packed.dequantize()


def exported(model, folder, encoders, described=None, more=None):
    """Writes the model as ModelOpt does, under its published names. Gives the decoded model."""
    model.save_pretrained(folder)
    path, stored = folder / "model.safetensors", dict(more or {})
    decoded = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for name, tensor in decoded.items():
        parts = {name: tensor}
        for word, encode in encoders.items():
            if word in name and tensor.dim() == 2:
                parts, decoded[name] = encode(name, tensor)
        stored |= parts
    expected = type(model).from_pretrained(None, config=model.config, state_dict=decoded)
    save_file(stored, path)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": described}))
    return expected


def assert_same_logits(model, expected):
    assert_same(model.cpu()(TOKENS).logits, expected(TOKENS).logits, rtol=1e-4, atol=1e-4)


MIXED = {"a": {"format": "float-quantized"}, "b": {"format": "nvfp4-pack-quantized"}}


@pytest.mark.parametrize(
    "described",
    [
        {"quant_method": "modelopt"},
        {"quant_method": "compressed-tensors", "config_groups": MIXED},
        None,
    ],
)
def test_fp8_beside_nvfp4_under_renamed_keys(tmp_path, transformers, described):
    encoders = {"self_attn": as_fp8, "mlp": as_nvfp4}
    caches = {"language_model.model.layers.0.self_attn.k_proj.k_scale": torch.ones(())}
    expected = exported(llava(transformers), tmp_path, encoders, described, caches)
    model, report = type(expected).from_pretrained(
        tmp_path, device_map="custom", output_loading_info=True
    )
    assert not any(report.values())
    assert {tensor.device.type for tensor in model.state_dict().values()} == {"custom"}
    assert_same_logits(model, expected)
    assert_same_logits(quant.load_(llava(transformers), tmp_path), expected)


@pytest.mark.parametrize("route", ["safetensors", "bin", "state_dict"])
def test_fp8_experts_by_every_route(tmp_path, route):
    expected = exported(tiny("mixtral"), tmp_path / "in", {"experts": as_fp8})
    source, options = tmp_path / "in", {}
    stored = load_file(source / "model.safetensors")
    if route == "bin":
        torch.save(stored, source / "pytorch_model.bin")
        options = {"use_safetensors": False}
    elif route == "state_dict":
        source, options = None, {"config": expected.config, "state_dict": stored}
    model = type(expected).from_pretrained(source, **options)
    assert_same_logits(model, expected)
    model.save_pretrained(tmp_path / "out")
    assert "quantization_config" not in (tmp_path / "out" / "config.json").read_text()


@pytest.mark.parametrize("kind", ["AutoModel", "AutoModelForCausalLM"])
@pytest.mark.parametrize("part", ["pre_quant_scale", "of_no_known_kind"])
def test_no_part_of_a_layer_is_dropped(tmp_path, transformers, kind, part):
    more = {f"model.layers.0.block_sparse_moe.experts.1.w2.{part}": torch.ones(64)}
    exported(tiny("mixtral"), tmp_path, {"experts": as_nvfp4}, more=more)
    with pytest.raises(quant.CheckpointError, match=f"no place for its .*{part}"):
        getattr(transformers, kind).from_pretrained(tmp_path)


def test_a_layer_that_the_model_lacks_is_dropped_only_by_another_class(tmp_path, transformers):
    more = {"model.layers.0.mlp.rotation.weight": torch.eye(64)}
    expected = exported(tiny("llama"), tmp_path, {"_proj": as_fp8}, more=more)
    with pytest.raises(quant.CheckpointError, match=r"no place for .*rotation"):
        type(expected).from_pretrained(tmp_path)
    weight = transformers.AutoModel.from_pretrained(tmp_path).layers[0].mlp.up_proj.weight
    assert_same(weight, expected.model.layers[0].mlp.up_proj.weight)


def test_another_class_does_not_make_up_weights_that_have_other_names(tmp_path, transformers):
    def misnamed(name, weight):
        return as_fp8(name.replace("up_proj", "w3"), weight)

    exported(tiny("llama"), tmp_path, {"up_proj": misnamed})
    with pytest.raises(quant.CheckpointError, match=r"no place for .*mlp\.w3\.weight"):
        transformers.AutoModel.from_pretrained(tmp_path)


def test_experts_that_transformers_may_transpose_come_back_packed(tmp_path, transformers):
    text = tiny("llama").config.to_diff_dict() | {"model_type": "qwen3_vl_moe_text"}
    text |= {"moe_intermediate_size": 96, "num_experts": 4}
    vision = {"depth": 0, "hidden_size": 32, "num_heads": 2, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    model = quant.quantize_(transformers.Qwen3VLMoeModel(config), "mxfp4")
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    torch.testing.assert_close(dict(loaded.state_dict()), dict(model.state_dict()), rtol=0, atol=0)


def test_names_are_found_with_and_without_the_base_models_prefix(tmp_path):
    saved, path = quant.quantize_(tiny("gpt2"), "mxfp4"), tmp_path / "m.safetensors"
    quant.save(saved.transformer, path)
    assert_same_logits(quant.load_(tiny("gpt2", seed=1), path), saved)
    quant.save(saved, path)
    loaded = quant.load_(tiny("gpt2", seed=1).transformer, path, strict=False)
    assert_same(loaded(TOKENS)[0], saved.transformer(TOKENS)[0])


def test_a_loose_load_says_what_it_leaves_unfilled(tmp_path):
    quant.save({"weight": torch.ones(2, 2)}, path := tmp_path / "m.safetensors")
    with pytest.warns(UserWarning, match="lacks 'bias', which stay as they are"):
        assert quant.load_(nn.Linear(2, 2), path, strict=False).weight.eq(1).all()
    with pytest.raises(quant.CheckpointError, match=r"No name .* 'weight', .* '0\.weight'"):
        quant.load_(nn.Sequential(nn.Linear(2, 2)), path, strict=False)


def test_plain_transformers_raises_on_our_folders(tmp_path, transformers):
    plain = llava(transformers)
    plain.save_pretrained(tmp_path / "plain")
    folders = [str(tmp_path / name) for name in ("plain", "converted", "saved")]
    assert cli.main(["quantize", *folders[:2], "--format=mxfp4", "--device=cpu"]) == 0
    quant.quantize_(plain, "mxfp4").save_pretrained(folders[2])
    program = """if True:
        import sys, transformers
        for folder in sys.argv[1:]:
            for kind in (transformers.AutoModel, transformers.CLIPVisionModel):
                try:
                    kind.from_pretrained(folder)
                except ValueError as error:
                    print("quant_method" in str(error) and "torch_custom" not in sys.modules)
    """
    command = [sys.executable, "-c", program, *folders[1:]]
    assert subprocess.check_output(command, text=True).split() == ["True"] * 4
    assert_same_logits(type(plain).from_pretrained(folders[2]), plain)


@pytest.mark.parametrize("version", [1, 2])
def test_the_folders_of_each_version(transformers, version):
    model = transformers.AutoModelForCausalLM.from_pretrained(DATA / f"folder-{version}")
    assert model.model.layers[0].mlp.up_proj.weight.format == "nvfp4"
    expected = torch.tensor(json.loads((DATA / "folder-logits.json").read_text()))
    assert_same(model(TOKENS).logits[0, -1], expected, rtol=1e-4, atol=1e-5)


def test_a_folder_of_a_later_version_is_refused(tmp_path, transformers):
    path = Path(shutil.copytree(DATA / "folder-2", tmp_path / "later"), "config.json")
    path.write_text(path.read_text().replace('"version": 2', '"version": 3'))
    with pytest.raises(quant.CheckpointError, match="version 3"):
        transformers.AutoModel.from_pretrained(path.parent)


def test_saving_over_a_folder_leaves_no_older_weights(tmp_path):
    (tmp_path / "notes.txt").touch()
    steps = [(None, "1GB"), ("mxfp4", "5KB"), ("nvfp4", "1GB"), (None, "20KB"), ("hif4", "1GB")]
    for seed, (format, size) in enumerate(steps):
        model = quant.quantize_(tiny("llama", seed), format) if format else tiny("llama", seed)
        model.save_pretrained(tmp_path, max_shard_size=size)
        assert_same_logits(type(model).from_pretrained(tmp_path), model)
        assert_same_logits(quant.load_(tiny("llama", 9), tmp_path), model)
    names = ["config.json", "generation_config.json", "model.safetensors", "notes.txt"]
    assert sorted(file.name for file in tmp_path.iterdir()) == names


def test_a_failed_save_leaves_the_folder_as_it_was(tmp_path):
    model = quant.quantize_(tiny("llama"), "mxfp4")
    model.save_pretrained(tmp_path, max_shard_size="5KB")
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    model.model.norm.to("meta")
    with pytest.raises(NotImplementedError):
        model.save_pretrained(tmp_path)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_ours_are_read_where_plain_weights_were_left_beside_them(tmp_path):
    packed = quant.quantize_(tiny("llama"), "mxfp4")
    tiny("llama", seed=1).save_pretrained(tmp_path / "sharded", max_shard_size="20KB")
    quant.save(packed, tmp_path / "sharded" / "model.safetensors")
    assert_same_logits(quant.load_(tiny("llama"), tmp_path / "sharded"), packed)
    packed.save_pretrained(tmp_path / "stale", max_shard_size="5KB")
    quant.save(tiny("llama", seed=1).state_dict(), tmp_path / "plain.safetensors")
    save_file(load_file(tmp_path / "plain.safetensors"), tmp_path / "stale" / "model.safetensors")
    assert_same_logits(type(packed).from_pretrained(tmp_path / "stale"), packed)
