"""GGUF's formats and grouped integers, against the gguf package and the formula."""

import copy
import pickle
from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

from agreement import agree, assert_same, noise
from dot_isas import OTHER_ISAS, only_isa
from gguf_files import FACTORS, random_blocks, write_gguf
from torch_custom import grouped, quant, readback

KINDS = [*FACTORS, "int4", "int8"]
DATA = Path(__file__).with_name("data")


def weight_of(kind, folder, *shape, order=None):
    """With its true values."""
    if kind in FACTORS:
        stored = random_blocks(kind, *shape)
        weight = quant.load(write_gguf(folder / "w.gguf", {"w": stored}))["w"]
        return weight, torch.from_numpy(gguf.dequantize(*stored))
    torch.manual_seed(0)
    most = 8 if kind == "int4" else 128
    codes, groups = torch.randint(-most, most, shape), -(-shape[-1] // 64)
    pairs = (torch.randn(*shape[:-1], groups, 2) / torch.tensor([20.0 * most, 50])).half().float()
    scales, offsets = pairs.repeat_interleave(64, -2)[..., : shape[-1], :].unbind(-1)
    nibbles = functional.pad(codes + 8, (0, shape[-1] % 2)).byte()
    elements = nibbles[..., ::2] | nibbles[..., 1::2] << 4 if kind == "int4" else codes.char()
    weight = quant.ScaledTensor(
        elements, pairs.flatten(-2), kind, shape=shape, block_size=64, order=order
    )
    values = codes * scales + offsets
    return weight, values if order is None else values[..., order.argsort()]


def layer_of(weight, folder, activations=None):
    quant.save({"weight": weight}, folder / "w.safetensors")
    layer = quant.load_(nn.Linear(*weight.shape[::-1], bias=False), folder / "w.safetensors")
    return quant.quantize_activations_(layer, activations)


def check_product(kind, folder, activations, rows, n, k):
    weight, values = weight_of(kind, folder, n, k)
    layer = layer_of(weight, folder, activations)
    on_device = copy.deepcopy(layer).to("custom")
    for m in rows:
        x = torch.randn(m, k)
        with readback.strict():
            product = on_device(x.to("custom"))
        assert_same(product, layer(x), rtol=2e-5, atol=2e-5 * k**0.5)
        error = (product.cpu() - x @ values.T).norm() / (x @ values.T).norm()
        assert error < {None: 2e-6, "int16": 5e-5, "int8": 2e-2}[activations]


@pytest.mark.kernels
@pytest.mark.parametrize("kind", KINDS)
def test_values(kind, tmp_path):
    weight, values = weight_of(kind, tmp_path, 3, 512)
    assert weight.format == kind.lower()
    for device in ("cpu", "custom"):
        assert_same(weight.to(device).dequantize(), values, rtol=0, atol=0)
    assert_same(weight.to("custom")[1:, 256:].dequantize(), values[1:, 256:], rtol=0, atol=0)


@pytest.mark.kernels
@pytest.mark.parametrize("activations", [None, "int16", "int8"])
@pytest.mark.parametrize("kind", KINDS)
def test_products(kind, activations, tmp_path):
    check_product(kind, tmp_path, activations, (1, 21), 9, 512)


@pytest.mark.parametrize("kind, k", [("Q5_0", 576), ("Q4_0", 96), ("Q6_K", 4352), ("int4", 333)])
def test_products_of_many_tiles_or_ragged_rows(kind, k, tmp_path):
    for activations in (None, "int16"):
        check_product(kind, tmp_path, activations, (1, 270), 301, k)


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHER_ISAS)
@pytest.mark.parametrize("kind", ["Q8_0", "Q5_0", "Q4_K", "Q6_K"])
def test_the_other_isas(name, kind, tmp_path):
    with only_isa(name):
        for activations in ("int16", "int8"):
            check_product(kind, tmp_path, activations, (1, 21), 33, 768)


@pytest.mark.parametrize("kind", ["Q5_K", "int4"])
def test_gradients_experts_and_lookups(kind, tmp_path):
    order = torch.randperm(256).int() if kind == "int4" else None
    weight, values = weight_of(kind, tmp_path, 40, 256, order=order)
    x = torch.randn(5, 256, device="custom", requires_grad=True)
    functional.linear(x, weight.to("custom")).sum().backward()
    assert_same(x.grad, values.sum(0).expand(5, -1), rtol=1e-5, atol=1e-5)

    quant.save({"weight": weight}, tmp_path / "table.safetensors")
    table = quant.load_(nn.Embedding(40, 256), tmp_path / "table.safetensors").to("custom")
    assert table.weight.format == kind.lower()
    assert_same(table(torch.tensor([39, 2], device="custom")), values[[39, 2]])

    experts, values = weight_of(kind, tmp_path, 2, 7, 256, order=order)
    ends = torch.tensor([2, 5], dtype=torch.int32, device="custom")
    expected = torch.cat([x[:2].cpu() @ values[0].T, x[2:].cpu() @ values[1].T])
    assert_same(grouped.matmul_nt(x, experts.to("custom"), ends), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("kind", ["Q6_K", "int4"])
def test_state_dicts_and_pickles(kind, tmp_path):
    order = torch.randperm(512).int() if kind == "int4" else None
    weight, values = weight_of(kind, tmp_path, 4, 512, order=order)
    layer = layer_of(weight, tmp_path)
    save_file(layer.state_dict(), tmp_path / "state.safetensors")
    again = quant.load_(nn.Linear(512, 4, bias=False), tmp_path / "state.safetensors")
    for restored in (again.weight, pickle.loads(pickle.dumps(weight)), copy.deepcopy(layer).weight):
        assert_same(restored.dequantize(), values)


def test_version_4():
    stored = quant.load(DATA / "version-4.safetensors")
    assert {weight.format for weight in stored.values() if not torch.is_tensor(weight)} == {
        kind.lower() for kind in KINDS
    }
    for kind in KINDS:
        assert_same(stored[kind].dequantize(), stored[f"values of {kind}"])


def test_they_are_only_loaded():
    with pytest.raises(ValueError, match="q4_k is only loaded"):
        quant.quantize(torch.ones(256), "q4_k")


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K", "Q6_K"])
def test_a_scale_that_is_not_finite_is_refused(kind, tmp_path):
    data, named = random_blocks(kind, 2, 256)
    data[1, FACTORS[kind][0][-1] + 1] = 0x7C
    with pytest.raises(quant.CheckpointError, match=r"'w' .* infinite or NaN"):
        quant.load(write_gguf(tmp_path / "w.gguf", {"w": (data, named)}))


@pytest.mark.parametrize("tiles, group, dtype", [(2, 32, torch.bfloat16), (8, 128, torch.float32)])
def test_int4pack(tiles, group, dtype):
    codes, pairs = torch.randint(16, (24, 256)).byte(), torch.randn(256 // group, 24, 2).to(dtype)
    scales, zeros = pairs.float().repeat_interleave(group, 0).unbind(-1)
    x = torch.randn(3, 256).to(dtype)
    with readback.strict():
        pairs_of_codes = (codes[:, ::2] << 4 | codes[:, 1::2]).to("custom")
        packed = torch._convert_weight_to_int4pack(pairs_of_codes, tiles)
        product = torch._weight_int4pack_mm(x.to("custom"), packed, group, pairs.to("custom"))
    expected = x.float() @ ((codes.T - 8.0) * scales + zeros)
    assert_same(product, expected.to(dtype), rtol=1e-2 if dtype.itemsize == 2 else 1e-5, atol=1e-3)
    # In CUDA's layout, lane 6 of the second tile of rows has these of row 9.
    lane = codes[9, [4, 12, 20, 28, 5, 13, 21, 29]].tolist()
    assert packed[1, 0, 6, 0].item() % 2**32 == sum(code << 4 * n for n, code in enumerate(lane))


def test_int8pack():
    weight = torch.randint(-128, 128, (12, 96)).char()
    agree(torch._weight_int8pack_mm, noise((4, 96), torch.float32), weight, torch.rand(12) / 128,
          rtol=1e-5, atol=1e-4)  # fmt: skip


def test_packed_products_name_what_does_not_fit():
    x, bytes_ = torch.ones(1, 64, device="custom"), torch.ones(8, 32, device="custom").byte()
    with pytest.raises(RuntimeError, match="multiples of 8 and 64"):
        torch._convert_weight_to_int4pack(bytes_, 8)
    packed = torch._convert_weight_to_int4pack(bytes_, 2)
    with pytest.raises(RuntimeError, match=r"floats of shape \[2, 8, 2\]"):
        torch._weight_int4pack_mm(x, packed, 32, x)
    with pytest.raises(RuntimeError, match="an int8 weight of 64 columns"):
        torch._weight_int8pack_mm(x, bytes_, x[0, :8])
