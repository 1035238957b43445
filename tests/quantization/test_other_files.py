"""GGUF files, F4 entries, the keys of a state_dict, and the second version of our own files."""

from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from agreement import assert_same, noise
from gguf_files import TYPES, write_gguf
from torch_custom import quant

WEIGHT = noise((3, 64), torch.float32)


@pytest.fixture
def gguf_file(tmp_path):
    tensors = {"bias": (WEIGHT[:, 0].contiguous().numpy(), None)}
    for name, kind in (("halves", TYPES.BF16), ("offset", TYPES.Q4_1), ("weight", TYPES.MXFP4)):
        tensors[name] = gguf.quantize(WEIGHT.numpy(), kind), kind
    return write_gguf(tmp_path / "m.gguf", tensors)


def test_gguf(gguf_file):
    def as_gguf_decodes(kind):
        return torch.from_numpy(gguf.dequantize(gguf.quantize(WEIGHT.numpy(), kind), kind))

    stored = quant.load(gguf_file, "custom")
    assert stored["weight"].format == "mxfp4"
    assert_same(stored["weight"].dequantize(), as_gguf_decodes(TYPES.MXFP4))
    assert_same(stored["offset"], as_gguf_decodes(TYPES.Q4_1))
    assert_same(stored["halves"], WEIGHT.bfloat16())
    layer = quant.load_(nn.Linear(64, 3), gguf_file, strict=False)
    assert_same(layer.weight.elements, stored["weight"].elements.cpu())
    assert_same(layer.bias, WEIGHT[:, 0])


def test_a_gguf_file_cut_anywhere_is_refused(gguf_file):
    whole = gguf_file.read_bytes().rstrip(b"\0")
    for length in range(4, len(whole), 7):
        gguf_file.write_bytes(whole[:length])
        text = "'weight' in .* is truncated" if length > len(whole) - 100 else "truncated"
        with pytest.raises(quant.CheckpointError, match=text):
            quant.load(gguf_file)


@pytest.mark.parametrize("scales", [[], [0.25], [0.25, 4]])
def test_nvfp4_in_a_split_gguf_file(tmp_path, scales):
    raw = torch.arange(2 * 3 * 72).mul(37).to(torch.uint8).view(2, 3, 2, 36)
    raw[..., :4] &= 0x7F
    raw[0, 0, 0, 0] = 0x7F
    raw, factors = raw.flatten(-2).numpy(), torch.tensor(scales or [1.0])
    tensors = {"exps.weight": (raw, TYPES.NVFP4), "bias": (WEIGHT.numpy(), None)}
    tensors |= {"exps.scale": (factors.numpy(), None)} if scales else {}
    write_gguf(tmp_path / "m.gguf", tensors, split_max_tensors=1)
    files = sorted(tmp_path.iterdir())
    expected = torch.from_numpy(gguf.dequantize(raw, TYPES.NVFP4)) * factors.view(-1, 1, 1)
    for file in files:
        stored = quant.load(file)
        assert stored.keys() == {"exps.weight", "bias"}
        assert stored["exps.weight"].dequantize().equal(expected)
    files[1].unlink()
    with pytest.raises(quant.CheckpointError, match=f"{files[1].name} is missing"):
        quant.load(files[0])
    with pytest.raises(quant.CheckpointError, match="is not named like"):
        quant.load(files[0].rename(tmp_path / "m.gguf"))


def test_our_own_files_are_not_guessed_at(tmp_path):
    path, model = tmp_path / "m.safetensors", nn.Module()
    names = ("mask", "mask_blocks", "weight_packed", "weight", "weight_scale")
    stored = {name: torch.ones(4, 4, dtype=torch.uint8) for name in names}
    for name, tensor in stored.items():
        model.register_buffer(name, tensor * 0)
    quant.save(stored, path)
    torch.testing.assert_close(quant.load(path), stored)
    torch.testing.assert_close(dict(quant.load_(model, path).state_dict()), stored)

    packed = quant.quantize_(nn.Linear(32, 3), "nvfp4")
    quant.save(packed.state_dict(), path)
    assert quant.load(path).keys() == packed.state_dict().keys()
    assert_same(quant.load_(nn.Linear(32, 3), path).weight.elements, packed.weight.elements)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_global_scale_must_be_finite_unless_the_tensor_was_not(tmp_path, value):
    weight, path = quant.quantize(WEIGHT, "nvfp4"), tmp_path / "m.safetensors"
    scales = weight.block_scales.view(torch.float8_e4m3fn)
    for codes, whole in (("weight", "weight_scale_2"), ("weight_packed", "weight_global_scale")):
        save_file(
            {codes: weight.elements, "weight_scale": scales, whole: torch.tensor(value)}, path
        )
        with pytest.raises(quant.CheckpointError, match=r"'weight' .* tensor scale is"):
            quant.load(path)
    quant.save({"w": quant.quantize(WEIGHT * value, "nvfp4")}, path)
    assert quant.load(path)["w"].dequantize().isnan().all()


def test_f4_entries(tmp_path):
    weight, path = quant.quantize(WEIGHT, "mxfp4"), tmp_path / "m.safetensors"
    codes = weight.elements.view(torch.float4_e2m1fn_x2)
    scales = weight.block_scales.view(torch.float8_e8m0fnu)
    save_file({"weight": codes, "weight_scale": scales, "alone": codes.clone()}, path)
    stored = quant.load(path)
    assert_same(stored["weight"].dequantize(), weight.dequantize())
    quant.save({"weight": stored["alone"]}, path)
    assert_same(load_file(path)["weight"].view(torch.uint8), weight.elements)
    with pytest.raises(quant.CheckpointError, match=r"'weight' .* holds torch\.float4"):
        quant.load_(nn.Linear(32, 3, bias=False), path)


@pytest.mark.parametrize("length, block_size", [(33, 32), (512, 64), (20, 96)])
def test_a_state_dict_records_neither_odd_lengths_nor_blocks(tmp_path, length, block_size):
    saved = quant.quantize_(nn.Linear(length, 3), "mxfp4", block_size=block_size)
    save_file(saved.state_dict(), tmp_path / "m.safetensors")
    loaded = quant.load_(nn.Linear(length, 3), tmp_path)
    assert_same(loaded.weight.dequantize(), saved.weight.dequantize())


def test_a_block_size_is_not_guessed(tmp_path):
    saved = quant.quantize_(nn.Linear(128, 3), "mxfp4", block_size=96)
    save_file(saved.state_dict(), tmp_path / "m.safetensors")
    with pytest.raises(quant.CheckpointError, match=r"'weight' .* any size in \[64, 96\]"):
        quant.load_(nn.Linear(128, 3), tmp_path)


def test_version_2():
    model = nn.Sequential(nn.Embedding(2, 3), nn.Linear(3, 2, bias=False))
    model[1].weight = model[0].weight
    quant.load_(model, Path(__file__).with_name("data") / "version-2.safetensors")
    assert model[0](torch.tensor(1)).tolist() == [0, 1, 0]
    assert model[1](torch.tensor([127, 2.5, 1])).tolist() == [127 - 12 + 0.5, 2]
