"""Inputs that are quantized on the fly, and embeddings that are packed with their heads."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from agreement import agree, assert_same, noise
from dot_isas import OTHER_ISAS, only_isa
from torch_custom import quant, readback


def layer_of(format, activations, n, k, dtype=torch.float32):
    torch.manual_seed(0)
    layer = nn.Linear(k, n)
    layer.weight.data *= torch.randint(-3, 3, (n, k)).float().exp2()
    return quant.quantize_(layer, format, activations=activations).to(dtype)


def check_layer(format, activations, m, n, k, dtype=torch.float32):
    layer = layer_of(format, activations, n, k, dtype).requires_grad_(False)
    tolerance = 2e-5 if dtype == torch.float32 else 1e-2
    function = lambda x: copy.deepcopy(layer).to(x.device)(x[:, 1:])  # noqa: E731
    agree(function, noise((m, k + 1), dtype), rtol=tolerance, atol=tolerance)


@pytest.mark.kernels
@pytest.mark.parametrize("format, k", [("mxfp4", 160), ("mxint8", 96)])
def test_integer_matmuls(format, k):
    for m in (2, 7):
        check_layer(format, "int8", m, 9, k)


@pytest.mark.parametrize("name", OTHER_ISAS)
def test_integer_matmuls_in_the_other_isas(name):
    with only_isa(name):
        for format in ["mxfp4", "mxint8"][: 1 + (name == "avx2")]:
            for m in (1, 5):
                check_layer(format, "int8", m, 33, 224)


@pytest.mark.parametrize("m, n, k", [(1, 700, 576), (270, 70, 4128), (3, 5, 40_000), (0, 4, 128)])
def test_integer_matmuls_of_many_tiles_or_none(m, n, k):
    check_layer("mxfp4", "int8", m, n, k)


@pytest.mark.parametrize(
    "format, activations, k, dtype",
    [
        ("mxfp4_e1m2", "mxint8", 128, torch.bfloat16),
        ("mxfp4", "int8", 83, torch.float32),
        ("nvfp4", "int8", 128, torch.float32),
        ("mxfp4", "mxfp8_e4m3", 128, torch.float16),
    ],
)
def test_other_pairs_of_formats(format, activations, k, dtype):
    for m in (1, 6):
        check_layer(format, activations, m, 9, k, dtype)


@pytest.mark.parametrize("device", ["cpu", "custom"])
@pytest.mark.parametrize(
    "activations, expected",
    [("int8", [254, 4, -4, 8]), ("mxint8", [254, 4, -4, 8]), ("mxfp8_e4m3", [224, 3, -5, 7])],
)
def test_what_the_activations_become(device, activations, expected):
    """The steps of both integer forms are 2 here, and ties go to even."""
    layer = nn.Linear(128, 128, bias=False)
    nn.init.eye_(layer.weight)
    x = torch.zeros(5, 128)
    x[:, :4], x[:, 32] = torch.tensor([254, 3, -5, 7]), 0.25
    layer = quant.quantize_(layer, "mxint8", activations=activations).to(device)
    for rows in (1, 5):
        y = layer(x[:rows].to(device))
        assert y[-1, :4].tolist() == expected and y[-1, 32].item() == pytest.approx(0.25)


def test_values_that_are_not_finite_affect_only_their_row_or_column():
    layer, x = layer_of("mxfp4", "int8", 8, 160), noise((5, 160), torch.float32)
    x[0, 40], x[1, 159], x[2, :64] = torch.inf, torch.nan, 0
    layer.packed_weight.block_scales[3, 4] = 0xFF
    for rows in (3, 5):
        y = agree(lambda x: layer.to(x.device)(x), x[:rows], rtol=2e-5, atol=2e-5)
        assert y[:2].isnan().all() and y[2].isnan().tolist() == [n == 3 for n in range(8)]


def test_gradients_pass_straight_through():
    x, grad = noise((4, 128), torch.float32).custom().requires_grad_(), torch.ones(4, 9).custom()
    layers = (layer_of("mxfp4", name, 9, 128).custom() for name in ("int8", None))
    first, second = (torch.autograd.grad(layer(x), x, grad)[0] for layer in layers)
    assert_same(first, second.cpu())


def test_unknown_formats_change_nothing():
    layer = nn.Linear(32, 4)
    for options, text in (
        ({"activations": "nvfp4"}, "cannot be 'nvfp4'"),
        ({"tied": "q8"}, "'q8'"),
    ):
        with pytest.raises(ValueError, match=text):
            quant.quantize_(layer, "mxfp4", **options)
    assert type(layer) is nn.Linear


def tied(width=83, **options):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(11, width, **options), nn.Linear(width, width), nn.Linear(width, 11)
    )
    model[2].weight = model[0].weight
    return model


@pytest.mark.kernels
@pytest.mark.parametrize("format, dtype", [("mxint8", torch.int64), ("nvfp4", torch.int32)])
def test_lookups_from_packed_rows(format, dtype):
    table = quant.quantize(noise((11, 83), torch.float32), format)
    look_up = lambda ids: functional.embedding(ids.T, table.to(ids.device))  # noqa: E731
    ids = torch.tensor([[0, 10, 3], [3, 7, 1]], dtype=dtype)
    agree(look_up, ids, oracle=lambda ids: table.dequantize()[ids.T])
    assert_same(look_up(ids), table.dequantize()[ids.T])
    agree(look_up, ids[:0])
    for bad in (11, -1):
        error = agree(look_up, ids.index_fill(1, torch.tensor(2), bad), raises=True)
        assert isinstance(error, IndexError)


def test_a_tied_weight_is_packed_once():
    plain = tied()
    model = quant.quantize_(copy.deepcopy(plain), "mxfp4", tied="mxint8").to("custom")
    assert model[0].packed_weight is model[2].packed_weight
    assert [layer.weight.format for layer in model] == ["mxint8", "mxfp4", "mxint8"]
    assert [name for name, _ in model.named_parameters()] == ["1.bias", "2.bias"]
    for layer, format in zip(plain, ("mxint8", "mxfp4"), strict=False):
        layer.weight.data = quant.fake_quantize(layer.weight.data, format)
    ids = torch.arange(11).custom()
    with readback.strict(), readback.track() as tracker:
        y = model(ids)
    assert tracker.downloads == 1
    assert_same(y, plain(ids.cpu()), rtol=1e-4, atol=1e-4)
    assert model.bfloat16()[0](ids).dtype == torch.bfloat16


def test_an_embedding_that_rewrites_its_weight_stays_plain():
    with pytest.warns(UserWarning, match="0 and its head stay as they are"):
        model = quant.quantize_(tied(max_norm=1.0), "mxfp4", tied="mxint8")
    assert model[2].weight is model[0].weight


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_packed_layers_are_traced_whole_and_captured(format):
    model = quant.quantize_(tied(128), format, tied="mxint8", activations="int8").to("custom")
    ids = torch.tensor([3, 10]).custom()
    with torch.no_grad():
        expected = model(ids).cpu()
        assert_same(torch.compile(model, fullgraph=True, backend="aot_eager")(ids), expected)
        with torch.custom.graph(graph := torch.custom.Graph()):
            y = model(ids)
    ids.copy_(ids.flip(0))
    graph.replay()
    assert_same(y, expected.flip(0))
