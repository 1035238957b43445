"""What `torch.save` wrote with each release, beside the results that it gave then."""

from pathlib import Path

import torch

from agreement import assert_same
from torch_custom import quant

DATA = Path(__file__).with_name("data")


def test_tensors_and_packed_models():
    stored = torch.load(DATA / "pickles-1.pt", weights_only=False)
    assert stored["base"].device.type == "custom"
    stored["base"].add_(1)
    assert stored["column"].tolist() == [2, 6, 10]
    assert type(stored["layers"][0]) is quant.QuantizedLinear
    assert_same(stored["layers"](stored["x"].custom()), stored["layers_give"], rtol=1e-5, atol=1e-6)
    assert len(stored["scaled"]) == 9
    for name, scaled in stored["scaled"].items():
        assert_same(scaled.dequantize(), stored["decoded"][name])
    assert (stored["tracker"].downloads, stored["properties"].runtime) == (1, "intel")


def test_packed_experts():
    stored = torch.load(DATA / "pickled-experts-1.pt", weights_only=False)
    result = stored["experts"](*(tensor.custom() for tensor in stored["inputs"]))
    assert_same(result, stored["experts_give"], rtol=1e-5, atol=1e-6)


def test_pickles_that_name_the_modules_in_folders():
    stored = torch.load(DATA / "pickles-2.pt", weights_only=False)
    assert_same(stored["layers"](stored["x"].custom()), stored["layers_give"], rtol=1e-5, atol=1e-6)
    assert_same(stored["scaled"].dequantize(), stored["decoded"])
