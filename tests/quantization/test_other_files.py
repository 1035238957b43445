"""GGUF files, F4 entries, the keys of a state_dict, and the second version of our own files."""

from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from agreement import assert_same, noise
from torch_custom import quant

TYPES = gguf.GGMLQuantizationType
WEIGHT = noise((3, 64), torch.float32)


@pytest.fixture
def gguf_file(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_tensor("bias", WEIGHT[:, 0].contiguous().numpy())
    for name, kind in (("halves", TYPES.BF16), ("bytes", TYPES.Q8_0), ("weight", TYPES.MXFP4)):
        writer.add_tensor(name, gguf.quantize(WEIGHT.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tmp_path / "m.gguf"


def test_gguf(gguf_file):
    def as_gguf_decodes(kind):
        return torch.from_numpy(gguf.dequantize(gguf.quantize(WEIGHT.numpy(), kind), kind))

    stored = quant.load(gguf_file, "custom")
    assert stored["weight"].format == "mxfp4"
    assert_same(stored["weight"].dequantize(), as_gguf_decodes(TYPES.MXFP4))
    assert_same(stored["bytes"], as_gguf_decodes(TYPES.Q8_0))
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
