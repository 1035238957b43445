"""Grouped products from packed weights, and transformers' expert layers."""

import copy

import pytest
import torch
from safetensors.torch import save_file

from agreement import agree, assert_same, noise
from tiny_models import tiny
from torch_custom import cli, grouped, quant, readback

ENDS = torch.tensor([1, 1, 30, 36], dtype=torch.int32)  # and two rows that are in no group
WEIGHTS = quant.quantize(noise((4, 9, 45), torch.float32) / 10, "mxfp4")


def weights_for(x):
    return WEIGHTS.dequantize() if x.is_cpu else WEIGHTS.to(x.device)


@pytest.mark.parametrize("strategy", ["simple", pytest.param("tiled", marks=pytest.mark.kernels)])
def test_matmuls_and_gradients(strategy):
    def function(x, gradient, ends):
        w = weights_for(x)
        y = grouped.matmul_nt(x.requires_grad_(), w, ends, strategy=strategy)
        return y, *torch.autograd.grad(y, x, gradient)

    operands = noise((45, 38), torch.float32).T, noise((38, 9), torch.float32)
    agree(function, *operands, ENDS, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("device", ["cpu", "custom"])
def test_the_explicit_backward(device):
    x, gradient = noise((38, 45), torch.float32), noise((38, 9), torch.float32)
    expected = grouped.matmul_nt_backward(x, WEIGHTS.dequantize(), gradient, ENDS)
    actual = grouped.matmul_nt_backward(
        *(tensor.to(device) for tensor in (x, WEIGHTS, gradient, ENDS))
    )
    for got, wanted in zip(actual, expected, strict=True):
        assert_same(got, wanted, rtol=2e-5, atol=2e-5)


@pytest.mark.kernels
@pytest.mark.parametrize("ends", [[1, 0, 2, 3], [-1, 0, 2, 3], [1, 2, 3, 2**31 - 1]])
def test_bad_ends(ends):
    def function(x, ends):
        return grouped.matmul_nt(x, weights_for(x), ends)

    agree(function, torch.ones(5, 45), torch.tensor(ends).int(), raises=True)


def experts_of(model):
    return model.model.layers[0].mlp.experts


def only_experts(layer, name):
    return name.endswith("experts")


@pytest.mark.xdist_group("transformers")
@pytest.mark.parametrize("family", ["gpt_oss", "mixtral"])
def test_an_expert_layer_runs_packed(family):
    plain = experts_of(tiny(family))
    packed = quant.quantize_(copy.deepcopy(plain), "mxfp4").to("custom")
    assert all(parameter.dim() < 3 for parameter in packed.parameters())
    for weight in (plain.gate_up_proj, plain.down_proj):
        weight.data = quant.fake_quantize(weight.data, "mxfp4", axis=2 - plain.is_transposed)

    def function(x, scores, picks):
        y = (plain if x.is_cpu else packed)(x.requires_grad_(), picks, scores.requires_grad_())
        return y, *torch.autograd.grad(y, (x, scores), x)

    routing = noise((7, 4), torch.float32).softmax(-1).topk(2)
    agree(function, noise((7, 64), torch.float32) / 3, *routing, rtol=1e-4, atol=1e-4)


@pytest.mark.xdist_group("transformers")
def test_gpt_oss_checkpoints_load_without_being_decoded(tmp_path):
    plain, tokens = tiny("gpt_oss"), torch.arange(6)[None]
    packed = quant.quantize_(copy.deepcopy(plain), "mxfp4", filter=only_experts)
    published = plain.state_dict()
    for name in [name for name in published if name.endswith("_proj")]:
        weight = quant.quantize(published.pop(name).mT, "mxfp4")
        published[f"{name}_blocks"] = weight.elements.unflatten(-1, (-1, 16))
        published[f"{name}_scales"] = weight.block_scales
    save_file(published, tmp_path / "published.safetensors")
    quant.save(packed, tmp_path / "saved.safetensors")
    plain.save_pretrained(tmp_path / "plain")
    folders = [str(tmp_path / name) for name in ("plain", "converted")]
    assert cli.main(["quantize", *folders, "--format", "mxfp4", "--skip", "*self_attn*"]) == 0

    for source in ("published.safetensors", "saved.safetensors", "converted"):
        loaded = quant.load_(copy.deepcopy(plain), tmp_path / source)
        assert not hasattr(experts_of(loaded), "down_proj")
        assert_same(loaded(tokens).logits, packed(tokens).logits)


def test_no_expert_is_decoded_into_memory():
    w = quant.quantize(torch.ones(3, 512, 512, device="custom"), "mxfp4")
    x, ends = torch.ones(40, 512, device="custom"), torch.tensor([1, 1, 40]).int().to("custom")
    before = torch.custom.memory_allocated()
    torch.custom.reset_peak_memory_stats()
    with readback.track() as tracker:
        y = grouped.matmul_nt(x, w, ends)
    assert torch.custom.max_memory_allocated() - before < 2 * y.nbytes
    assert (tracker.launches, tracker.downloads) == (1, 1) and y.eq(512).all()


@pytest.mark.xdist_group("transformers")
def test_packed_experts_with_quantized_activations_are_traced_whole():
    layer = quant.quantize_(experts_of(tiny("gpt_oss")), "mxfp4", activations="mxfp8_e4m3")
    scores, picks = noise((7, 4), torch.float32).softmax(-1).topk(2)
    inputs = noise((7, 64), torch.float32) / 3, picks, scores
    with torch.no_grad():
        expected = layer(*inputs)
        compiled = torch.compile(layer.to("custom"), fullgraph=True, backend="aot_eager")
        assert_same(
            compiled(*(tensor.custom() for tensor in inputs)), expected, rtol=1e-4, atol=1e-4
        )
