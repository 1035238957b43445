import pytest
import torch
from safetensors.torch import save_file

from torch_custom import quant

CODES, SCALE = torch.full((2, 32), 100.0), torch.full((2, 1), 0.01)
FP8 = {"weight": CODES.to(torch.float8_e4m3fn), "weight_scale": SCALE}
FOREIGN = {
    "W8A8": {"weight": CODES.to(torch.int8), "weight_scale": SCALE},
    "FP8 with an offset": FP8 | {"weight_zero_point": SCALE + 0},
    "FP8 with two scales": FP8 | {"weight_scale_inv": SCALE + 0},
    "SVDQuant": FP8 | {"svdquant_lora_a": SCALE + 0},
    "a rotation": FP8 | {"v_input.weight": SCALE + 0},
    "W4A16": {"weight_packed": CODES.int(), "weight_scale": SCALE},
    "ModelOpt's INT4": {"weight": CODES.to(torch.uint8), "weight_scale": SCALE},
    "ComfyUI": {"weight": CODES.to(torch.float8_e5m2), "scale_weight": SCALE},
    "codes as floats": {"weight": CODES.half(), "weight_scale": SCALE},
    "bitsandbytes": {"weight": CODES.to(torch.int8), "SCB": SCALE},
    "quanto": {"weight._data": CODES.to(torch.int8), "weight._scale": SCALE},
    "GPTQ": {"qweight": CODES.int(), "scales": SCALE},
    "AWQ's smoothing": {"weight": CODES, "pre_quant_scale": SCALE},
    "no scale at all": {"weight": CODES.to(torch.int8)},
    "MXFP4 with an offset": {
        "weight_packed": torch.zeros(2, 16, dtype=torch.uint8),
        "weight_scale": torch.full((2, 1), 127, dtype=torch.uint8),
        "weight_zero_point": SCALE,
    },
}


def loaded(tensors, folder, strict):
    model = torch.nn.Sequential(torch.nn.Linear(32, 2, bias=False)).to("custom")
    before = model[0].weight.clone()
    save_file({f"0.{key}": tensor for key, tensor in tensors.items()}, folder / "model.safetensors")
    try:
        return quant.load_(model, folder / "model.safetensors", strict=strict)[0].weight
    except quant.CheckpointError:
        assert model[0].weight.equal(before)
        raise


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("name", FOREIGN)
def test_codes_are_never_taken_for_weights(name, strict, tmp_path):
    with pytest.raises(quant.CheckpointError, match=r"'0\.weight' in .* cannot be decoded"):
        loaded(FOREIGN[name], tmp_path, strict)


@pytest.mark.parametrize("name", ["W8A8", "W4A16", "ModelOpt's INT4", "FP8 with two scales"])
def test_load_gives_them_as_stored(name, tmp_path):
    save_file(FOREIGN[name], tmp_path / "model.safetensors")
    torch.testing.assert_close(quant.load(tmp_path), FOREIGN[name], rtol=0, atol=0)


def test_scales_of_activations_and_of_the_kv_cache_are_ignored(tmp_path):
    extras = ("input_scale", "output_scale", "k_scale", "v_zero_point", "input_quantizer._amax")
    weight = loaded(FP8 | {key: SCALE.clone() for key in extras}, tmp_path, True)
    assert weight.cpu().equal(FP8["weight"].float() * SCALE)


def test_what_does_not_change_a_weights_meaning_is_passed_over(tmp_path):
    extras = ("input_scale", "k_scale", "logit_scale", "weight_mask")
    tensors = {"weight": (CODES / 50).to(torch.float8_e4m3fn), "weight_zero_point": SCALE * 0}
    assert (loaded(tensors | {key: SCALE.clone() for key in extras}, tmp_path, False) == 2).all()
