"""Saving, loading, other libraries' layouts, and `torch-custom quantize`."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from agreement import assert_same, noise
from torch_custom import cli, quant

DATA = Path(__file__).with_name("data")


def model(seed=0):
    torch.manual_seed(seed)
    layers = nn.Sequential(
        nn.Embedding(9, 33), nn.Linear(33, 33), nn.Linear(33, 33), nn.Linear(33, 9)
    )
    layers[3].weight, layers[2].weight = layers[0].weight, layers[1].weight
    return layers


def hexadecimal(text, *shape):
    return (
        torch.tensor(list(bytes.fromhex(text)), dtype=torch.uint8).expand(*shape, -1).contiguous()
    )


@pytest.mark.parametrize("format", ["mxfp6_e2m3", "nvfp4", "hif4"])
@pytest.mark.parametrize("device", ["cpu", "custom", "meta"])
def test_a_model_comes_back(tmp_path, format, device):
    saved, path = quant.quantize_(model(), format), tmp_path / "m.safetensors"
    expected = saved(torch.arange(9))
    quant.save(saved.to("custom"), path)
    with torch.device(device if device == "meta" else "cpu"):
        empty = model(1)
    loaded = quant.load_(empty if device == "meta" else empty.to(device), path)
    assert loaded[1].weight.device.type == ("cpu" if device == "meta" else device)
    assert (
        loaded[3].weight is loaded[0].weight and loaded[1].packed_weight is loaded[2].packed_weight
    )
    assert_same(loaded.cpu()(torch.arange(9)), expected)
    assert "2.weight.elements" not in load_file(path) and list(tmp_path.iterdir()) == [path]


def test_version_1():
    stored = quant.load(DATA / "version-1.safetensors")
    assert stored["a"].dequantize().tolist() == [[1, -6, 0.5]]
    assert (stored["b"].format, stored["b"].axis, stored["b"].dtype) == ("nvfp4", 0, torch.bfloat16)
    assert stored["b"].dequantize().tolist() == [[10.5], [-5.25]]
    assert stored["c"].tolist() == [1, 2] and stored["d"] is stored["a"]


def test_a_failed_save_keeps_the_old_file(tmp_path):
    path = tmp_path / "m.safetensors"
    quant.save({"a": torch.ones(2)}, path)
    with pytest.raises(NotImplementedError):
        quant.save({"a": torch.zeros(2), "b": torch.empty(2, device="meta")}, path)
    assert quant.load(path)["a"].tolist() == [1, 1] and list(tmp_path.iterdir()) == [path]


def test_a_truncated_file_names_the_tensor(tmp_path):
    path = tmp_path / "m.safetensors"
    quant.save({"w": quant.quantize(torch.ones(4, 64), "mxfp4")}, path)
    whole = path.read_bytes()
    for length, text in (
        (-1, "within 'w.block_scales'"),
        (-9, "within 'w.elements'"),
        (20, "header"),
        (0, "header"),
    ):
        path.write_bytes(whole[:length])
        with pytest.raises(quant.CheckpointError, match=text):
            quant.load(path, "custom")


@pytest.mark.parametrize(
    ("corrupt", "text"),
    [
        (lambda parts, ours: parts.pop("w.block_scales"), "'w' .* lacks its part 'w.block_scales'"),
        (lambda parts, ours: parts.pop("w.tensor_scale"), "'w' .* needs a tensor_scale"),
        (lambda parts, ours: parts["w.tensor_scale"].neg_(), "'w' .* tensor scale is -"),
        (
            lambda parts, ours: ours["tensors"]["w"].update(shape=[4, 2**40]),
            "'w' .* must have shape",
        ),
        (lambda parts, ours: ours["tensors"]["w"].update(shape=[4.0, 64]), "'w' .* integer"),
        (lambda parts, ours: ours["tensors"]["w"].update(format="fp3"), "'w' .* no format 'fp3'"),
        (lambda parts, ours: ours["tensors"]["w"].pop("axis"), "'w' .* lacks 'axis'"),
        (lambda parts, ours: ours["aliases"].update(v="u"), "'v' .* another name for 'u'"),
        (lambda parts, ours: ours.update(version=5), "format version 5"),
        (lambda parts, ours: parts["w.tensor_scale"].div_(0), "'w' .* tensor scale is inf"),
    ],
)
def test_an_inconsistent_file_names_the_tensor(tmp_path, corrupt, text):
    path = tmp_path / "m.safetensors"
    quant.save({"w": quant.quantize(torch.ones(4, 64), "nvfp4")}, path)
    with safe_open(path, "pt") as file:
        ours = json.loads(file.metadata()["torch_custom.quant"])
    parts = {name: part.clone() for name, part in load_file(path).items()}
    corrupt(parts, ours)
    save_file(parts, path, {"torch_custom.quant": json.dumps(ours)})
    with pytest.raises(quant.CheckpointError, match=text):
        quant.load(path, "custom")


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    path, layer = tmp_path / "m.safetensors", nn.Linear(32, 32)
    before = layer.bias.clone()
    weight, bias = quant.quantize(torch.ones(32, 32), "mxfp4"), torch.ones(32)
    for stored, text in (
        ({"weight": weight}, "lacks 'bias'"),
        ({"weight": weight, "bias": bias, "more": bias + 1}, "no place for 'more'"),
        ({"weight": weight, "bias": bias[:3]}, r"'bias' has shape \[3\]"),
        ({"weight": weight[:3], "bias": bias}, r"'weight' has shape \[3, 32\]"),
        (
            {"weight": weight.astype("mxfp4", axis=0), "bias": bias},
            "'weight' has its blocks along axis 0",
        ),
    ):
        quant.save(stored, path)
        with pytest.raises(quant.CheckpointError, match=text):
            quant.load_(layer, path)
        assert type(layer) is nn.Linear and torch.equal(layer.bias, before)


@pytest.mark.parametrize("names", [("p_blocks", "p_scales"), ("p.blocks", "p.scales")])
def test_gpt_oss(tmp_path, names):
    parts = hexadecimal("A731" + "00" * 14, 2, 3, 1), hexadecimal("7D", 2, 3)
    save_file(dict(zip(names, parts, strict=True)), tmp_path / "m.safetensors")
    values = quant.load(tmp_path)["p"].dequantize()
    assert values.shape == (2, 3, 32) and values[1, 2, :4].tolist() == [1.5, -0.25, 0.125, 0.375]


E4M3 = torch.float8_e4m3fn
FP4 = hexadecimal("D702" + "00" * 14, 2)
NVFP4_SCALES = hexadecimal("7E38", 2).view(E4M3)
FOREIGN = {
    "modelopt": (
        {"weight": FP4, "weight_scale": NVFP4_SCALES, "weight_scale_2": torch.tensor(2.0**-8),
         "input_scale": torch.tensor(1.0)},
        [10.5, -5.25, 1.75, 0],
    ),
    "nvfp4-pack-quantized": (
        {"weight_packed": FP4, "weight_scale": NVFP4_SCALES, "weight_global_scale": torch.tensor([256.0])},
        [10.5, -5.25, 1.75, 0],
    ),
    "modelopt-mxfp4": ({"weight": FP4, "weight_scale": hexadecimal("80", 2)}, [12, -6, 2, 0]),
    "mxfp4-pack-quantized": ({"weight_packed": FP4, "weight_scale": hexadecimal("80", 2)}, [12, -6, 2, 0]),
    "mxfp6-pack-quantized": (
        {"weight_packed": hexadecimal("1F2206" + "00" * 21, 2), "weight_scale": hexadecimal("7F", 2)},
        [7.5, 1, -0.25, 0.125],
    ),
    "mxfp8-quantized": (
        {"weight": hexadecimal("7E38AA01" + "00" * 28, 2).view(E4M3), "weight_scale": hexadecimal("7F", 2)},
        [448, 1, -0.3125, 2**-9],
    ),
}  # fmt: skip


@pytest.mark.parametrize("layout", FOREIGN)
def test_other_libraries_linear_layers(tmp_path, layout):
    parts, values = FOREIGN[layout]
    path = tmp_path / "m.safetensors"
    save_file({f"0.{name}": part for name, part in parts.items()}, path)
    layers = quant.load_(nn.Sequential(nn.Linear(32, 2, bias=False)), path)
    assert isinstance(layers[0], quant.QuantizedLinear)
    assert layers(torch.eye(32))[:4, 1].tolist() == values
    save_file(
        {f"0.{name}": part[:1] if name == "weight_scale" else part for name, part in parts.items()},
        path,
    )
    with pytest.raises(quant.CheckpointError, match=r"'0\.weight' .* block_scales must have shape"):
        quant.load(path)


def sharded(folder):
    folder.mkdir()
    shards = {
        "a.safetensors": {"wte.weight": noise((9, 64), torch.float32), "h.c_fc.weight": noise((64, 6), torch.float32)},
        "b.safetensors": {"h.c_fc.bias": torch.ones(6), "h.out.weight": noise((5, 40), torch.float32)},
    }  # fmt: skip
    for file, tensors in shards.items():
        save_file(tensors, folder / file)
    places = {name: file for file, tensors in shards.items() for name in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text('{"model_type": "gpt2"}')
    return shards["a.safetensors"] | shards["b.safetensors"]


def command(*arguments):
    return cli.main(["quantize", *map(str, arguments), "--format", "mxfp4"])


def test_the_command_converts_shards(tmp_path, capsys):
    tensors = sharded(tmp_path / "in put")
    assert command(tmp_path / "in put", tmp_path / "out") == 0
    assert {file.name for file in (tmp_path / "out").iterdir()} == {
        file.name for file in (tmp_path / "in put").iterdir()
    }
    stored, printed = quant.load(tmp_path / "out"), capsys.readouterr()
    assert_same(stored["wte.weight"], tensors["wte.weight"])
    for name, axis in (("h.c_fc.weight", 0), ("h.out.weight", 1)):
        expected = quant.quantize(tensors[name], "mxfp4", axis=axis).dequantize()
        assert_same(stored[name].dequantize(), expected)
        error = (expected - tensors[name]).norm() / tensors[name].norm()
        assert any(
            line.startswith(name) and line.endswith(f"{error:.2%}")
            for line in printed.out.splitlines()
        )
    assert "100%" in printed.err


def test_the_command_converts_one_file(tmp_path):
    sharded(tmp_path / "in")
    target = tmp_path / "out.safetensors"
    assert (
        command(tmp_path / "in" / "a.safetensors", target, "--only", "w*", "--device", "cpu") == 0
    )
    assert [
        name for name, value in quant.load(target).items() if isinstance(value, quant.ScaledTensor)
    ] == ["wte.weight"]


def test_the_command_fails_cleanly(tmp_path, capsys):
    source, target = tmp_path / "in", tmp_path / "out"
    sharded(source)

    def fails(text, *arguments):
        assert command(*arguments) == 1 and text in capsys.readouterr().err
        assert list(tmp_path.iterdir()) == [source]

    fails("already exists", source, source)
    fails("No such file", tmp_path / "absent", target)
    fails("no folder", source, target / "deeper")
    fails("No tensor", source, target, "--skip", "*")
    fails("not 48", source, target, "--block-size", 48)
    fails("already quantized", DATA / "version-1.safetensors", target)
    save_file(
        {"h.c_fc.bias": torch.ones(6), "h.out.weight": torch.ones(5, 40) / 0},
        source / "b.safetensors",
    )
    fails("'h.out.weight' holds infinities", source, target)
    (source / "b.safetensors").unlink()
    fails("'h.c_fc.bias' should be in 'b.safetensors'", source, target)
