"""`calibrate=`: codes and scales that are chosen from data."""

import copy

import pytest
import torch
from torch import nn

from agreement import assert_same, noise
from torch_custom import quant, readback
from torch_custom.quant.calibration import _calibrate


def inputs(rows, seed):
    """Correlated, as a layer's are."""
    mixing = noise((12, 70), torch.float32)
    return noise((rows, 12), torch.float32, seed) @ mixing + noise((rows, 70), torch.float32, seed)


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(70, 70), nn.Dropout(), nn.Linear(70, 24))


def error_of(packed, plain):
    x = inputs(200, 9)
    return (packed.cpu().eval()(x) - plain.eval()(x)).square().mean().item()


@pytest.mark.parametrize("format", quant.FORMATS)
def test_it_lessens_the_error_on_other_data(format):
    batches = (inputs(100, seed) for seed in (1, 2, 3))
    calibrated = quant.quantize_(model(), format, calibrate=batches)
    assert calibrated[0].weight.format == format and calibrated[1].training
    assert error_of(calibrated, model()) < 0.5 * error_of(quant.quantize_(model(), format), model())


def test_it_runs_on_the_device_and_keeps_the_options():
    options = {"calibrate": [inputs(300, 1)], "block_size": 64}
    with readback.strict():
        placed = quant.quantize_(model().to("custom"), "mxfp4", **options)
    assert (placed[0].weight.device.type, placed[0].weight.block_size) == ("custom", 64)
    on_cpu = quant.quantize_(model(), "mxfp4", **options)
    assert error_of(placed, model()) == pytest.approx(error_of(on_cpu, model()), rel=0.1)


def test_batches_of_any_form_and_several_passes_give_the_same(monkeypatch):
    x = inputs(100, 1)
    expected = quant.quantize_(model(), "mxfp4", calibrate=[x])[2].weight.dequantize()
    monkeypatch.setattr(_calibrate, "_BYTES_AT_ONCE", 1)
    for batches in (x, [(x,)], iter([{"input": x}])):
        packed = quant.quantize_(model(), "mxfp4", calibrate=batches)
        assert_same(packed[2].weight.dequantize(), expected)


def test_inputs_of_zeros_leave_a_weight_no_worse_than_rounding():
    plain = model()[0]
    errors = [
        (
            quant.quantize_(copy.deepcopy(plain), "mxfp4", calibrate=data).weight.dequantize()
            - plain.weight
        ).norm()
        for data in (torch.zeros(4, 70), None)
    ]
    assert errors[0] <= errors[1]


@pytest.mark.parametrize(
    "batches, error, text",
    [
        ([], ValueError, "no batches"),
        ("some text", TypeError, "not str"),
        ([torch.ones(2, 70), torch.ones(2, 3)], RuntimeError, None),
        ([torch.full((2, 70), torch.inf)], ValueError, r"inputs of 0\.weight are not finite"),
    ],
)
def test_bad_batches_change_nothing(batches, error, text):
    layers = model()
    with pytest.raises(error, match=text):
        quant.quantize_(layers, "mxfp4", calibrate=batches)
    assert type(layers[0]) is nn.Linear and layers.training and not layers[0]._forward_pre_hooks
