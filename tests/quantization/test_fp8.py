"""FP8 weights with float scales are decoded into a model."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from agreement import assert_same, noise
from torch_custom import quant

CODES = (noise((192, 200), torch.float32) * 20).to(torch.float8_e4m3fn)


def loaded(folder, tensors, described=None):
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": described}))
    return quant.load_(nn.Linear(200, 192, bias=False), folder).weight


@pytest.mark.parametrize(
    "key, shape, block, described",
    [
        ("weight_scale", (), (192, 200), None),
        ("weight_scale", (1,), (192, 200), None),
        ("weight_scale", (192,), (1, 200), None),
        ("weight_scale", (192, 1), (1, 200), None),
        ("weight_scale", (192, 7), (1, 32), None),
        ("weight_scale", (2, 1, 2, 1), (128, 128), None),
        ("weight_scale_inv", (2, 2), (128, 128), None),
        ("weight_scale_inv", (2, 2), (96, 100), {"weight_block_size": [96, 100]}),
    ],
)
def test_each_value_meets_its_scale(tmp_path, key, shape, block, described):
    scales = torch.arange(1.0, torch.Size(shape).numel() + 1)
    grid = scales.view(-(-192 // block[0]), -1)
    expected = CODES.float() * grid[torch.arange(192) // block[0]][:, torch.arange(200) // block[1]]
    assert_same(loaded(tmp_path, {"weight": CODES, key: scales.view(shape)}, described), expected)


@pytest.mark.parametrize(
    "scales, text",
    [
        (torch.ones(200), r"shape \[200\] do not fit"),
        (torch.ones(193, 1), "do not fit"),
        (torch.ones(192, 4), "Nothing tells the size of its blocks"),  # 50 or 64
        (torch.ones(192, 1) / 0, "not all finite"),
        (torch.ones(1).int(), "scales are torch.int32"),
    ],
)
def test_scales_that_make_no_sense(tmp_path, scales, text):
    with pytest.raises(quant.CheckpointError, match=f"'weight' .* {text}"):
        loaded(tmp_path, {"weight": CODES, "weight_scale": scales})


def test_the_configuration_can_show_that_something_is_lacking(tmp_path):
    with pytest.raises(quant.CheckpointError, match=r"it holds torch\.float8_e4m3fn"):
        loaded(tmp_path, {"weight": CODES}, {"quant_method": "modelopt"})
    rotated = {"transform_config": {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}}
    with pytest.raises(quant.CheckpointError, match="activations to be transformed"):
        loaded(tmp_path, {"weight": CODES, "weight_scale": torch.ones(())}, rotated)


def test_a_damaged_configuration_is_not_passed_over(tmp_path):
    stored = {"weight": CODES, "weight_scale_inv": torch.ones(2, 2)}
    with pytest.raises(quant.CheckpointError, match=r"weight_block_size .* not \[96, None\]"):
        loaded(tmp_path, stored, {"weight_block_size": [96, None]})
    (tmp_path / "config.json").write_text("{,}")
    with pytest.raises(quant.CheckpointError, match=r"config\.json is not valid JSON"):
        quant.load_(nn.Linear(200, 192, bias=False), tmp_path)


def test_a_model_with_scales_of_its_own_gets_the_codes(tmp_path):
    model, stored = nn.Module(), {"weight": CODES, "weight_scale": torch.tensor(3.0)}
    for name, tensor in stored.items():
        model.register_buffer(name, torch.zeros_like(tensor))
    save_file(stored, tmp_path / "model.safetensors")
    torch.testing.assert_close(dict(quant.load_(model, tmp_path).state_dict()), stored)
