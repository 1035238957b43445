"""Conversions and ScaledTensor. The gate's quantization suite has the exhaustive comparisons."""

import copy
import math
import pickle

import numpy
import pytest
import torch

from agreement import agree, assert_same, noise
from custom_gate.suites import quantization
from torch_custom import quant, readback
from torch_custom.quant import ScaledTensor

DEVICES = ["cpu", "custom"]


def parts_and_values(format, **options):
    def function(x):
        scaled = quant.quantize(x, format, **options)
        return scaled.elements, scaled.block_scales, scaled.dequantize(x.dtype)

    return function


def assert_equal(actual, expected):
    layout = ("format", "shape", "axis", "block_size")
    assert [getattr(actual, field) for field in layout] == [
        getattr(expected, field) for field in layout
    ]
    assert_same(actual.elements, expected.elements.cpu())
    assert_same(actual.block_scales, expected.block_scales.cpu())
    assert_same(actual.dequantize(), expected.dequantize().cpu())


def soil_free_memory():
    dirty = [torch.full((2**n,), 255, dtype=torch.uint8, device="custom") for n in [*range(15)] * 3]
    del dirty


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("format", "dtype", "axis", "options"),
    [
        ("mxfp4", torch.float32, 1, {}),
        ("mxfp8_e4m3", torch.bfloat16, 0, {"scale": "rceil"}),
        ("mxint8", torch.float16, 1, {"block_size": 96, "rounding": "floor"}),
        ("nvfp4", torch.float32, 1, {}),
        ("hif4", torch.float32, 1, {}),
        ("hif4", torch.float32, 0, {}),
    ],
)
def test_ragged_and_special_blocks_match_the_reference(format, dtype, axis, options):
    x = noise((5, 551) if axis else (70, 21), dtype)
    x[1] = -0.0
    x[2] *= torch.finfo(dtype).tiny / 4
    if format != "nvfp4":
        x[3, 7], x[4, 20] = math.inf, math.nan
    soil_free_memory()
    agree(parts_and_values(format, axis=axis, **options), x)


@pytest.mark.kernels
def test_a_transposed_input():
    soil_free_memory()
    agree(lambda x: parts_and_values("mxfp4", axis=0)(x.T), noise((33, 131), torch.float32))


@pytest.mark.parametrize("axis", range(3))
def test_any_axis_of_a_strided_tensor_takes_one_launch(axis):
    def strided(x):
        return x[1:, ::2, 3:].permute(2, 0, 1)

    x = noise((36, 14, 44), torch.float32)
    agree(lambda x: parts_and_values("mxfp4", axis=axis)(strided(x)), x)
    placed = strided(x.to("custom"))
    with readback.track() as tracker:
        quant.quantize(placed, "mxfp4", axis=axis)
    assert tracker.launches == 1


@pytest.mark.parametrize("format", quant.FORMATS)
def test_the_reference_gives_the_worked_examples(format):
    examples = [example for example in quantization.EXAMPLES if example.format == format]
    assert examples
    for example in examples:
        x = torch.zeros(example.length)
        for place, value in example.values.items():
            x[place] = value
        scaled = quant.quantize(x, format, **example.options)
        assert scaled.block_scales.numpy().tobytes() == bytes.fromhex(example.scales), example.name
        for offset, text in (example.elements or {}).items():
            assert scaled.elements[offset:].numpy().tobytes().startswith(bytes.fromhex(text))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("shape", [(0,), (3, 0), (0, 40)])
def test_empty_tensors(device, format, shape):
    scaled = quant.quantize(torch.empty(shape, device=device), format)
    assert scaled.dequantize().shape == shape and scaled.elements.numel() == 0
    assert scaled.scales_as("cublas").numel() == scaled.scales_as("ascend").numel() == 0
    assert format != "nvfp4" or scaled.tensor_scale.item() == 1


@pytest.mark.parametrize(
    ("format", "options", "text"),
    [
        ("fp4", {}, "no format 'fp4'"),
        ("mxfp4", {"scale": "up"}, "no scale 'up'"),
        ("mxfp4", {"rounding": "up"}, "no rounding 'up'"),
        ("mxfp4", {"block_size": 48}, "multiple of 32 up to 1024, not 48"),
        ("mxfp4", {"block_size": 0}, "not 0"),
        ("nvfp4", {"block_size": 32}, "nvfp4 has block_size 16"),
        ("nvfp4", {"scale": "rceil"}, "nvfp4 defines its own scales"),
        ("hif4", {"rounding": "floor"}, "hif4 defines its own rounding"),
        ("mxint8", {"scale": "even"}, "mxint8 lacks"),
        ("mxfp8_e4m3", {"scale": "dynamic_range"}, "not mxfp8_e4m3"),
        ("mxfp4", {"scale": "dynamic_range", "block_size": 64}, "blocks of 64"),
        ("mxfp4", {"scale": "dynamic_range", "target_max": 13}, "not 13"),
        ("mxfp4", {"target_max": 7}, "target_max goes with"),
        ("mxfp4", {"lower_bound": 1.0}, "lower_bound goes with"),
        ("mxfp4", {"scale": "rceil", "lower_bound": math.nan}, "not nan"),
        ("mxfp4", {"tensor_scale": 1.0}, "mxfp4 has no tensor_scale"),
        ("nvfp4", {"tensor_scale": 0.0}, "positive"),
        ("nvfp4", {"tensor_scale": torch.ones(2)}, "one float"),
    ],
)
def test_invalid_combinations_are_refused_by_name(format, options, text):
    for device in DEVICES:
        with pytest.raises(ValueError, match=text):
            quant.quantize(torch.ones(64).to(device), format, **options)


def test_invalid_inputs():
    with pytest.raises(TypeError, match=r"not torch\.float64"):
        quant.quantize(torch.ones(4, dtype=torch.float64), "mxfp4")
    with pytest.raises(ValueError, match="at least one dimension"):
        quant.quantize(torch.tensor(1.0), "mxfp4")
    with pytest.raises(IndexError, match="axis 1"):
        quant.quantize(torch.ones(4), "mxfp4", axis=1)


def test_a_negative_zero_lower_bound_is_zero():
    agree(parts_and_values("mxfp4", scale="rceil", lower_bound=-0.0), noise((64,), torch.float32))


def test_a_given_tensor_scale_is_copied():
    given = torch.tensor([0.5], device="custom")
    scaled = quant.quantize(torch.ones(16, device="custom"), "nvfp4", tensor_scale=given)
    given.zero_()
    assert scaled.tensor_scale.item() == 0.5


def test_parts_are_validated():
    def zeros(*shape, dtype=torch.uint8):
        return torch.zeros(shape, dtype=dtype)

    for error, text, arguments, options in [
        (ValueError, r"block_scales must have shape \[2, 2\]", (zeros(2, 32), zeros(2, 1), "mxfp4"), {}),
        (ValueError, r"elements must have shape \[8\]", (zeros(4), zeros(1), "mxfp4"), {"shape": [16]}),
        (TypeError, "elements must be", (zeros(4, dtype=torch.float8_e5m2), zeros(1), "mxfp8_e4m3"), {}),
        (TypeError, "block_scales must be", (zeros(4), zeros(1), "hif4"), {}),
        (ValueError, "needs a tensor_scale", (zeros(8), zeros(1), "nvfp4"), {}),
        (ValueError, "top bits", (zeros(4) + 64, zeros(1), "mxfp6_e2m3"), {}),
        (ValueError, "spare nibble", (zeros(2) + 16, zeros(1), "mxfp4"), {"shape": [3]}),
        (ValueError, "negative", (zeros(8), zeros(1) + 128, "nvfp4"), {"tensor_scale": 1.0}),
        (ValueError, "512 bytes", (zeros(8), zeros(1), "mxfp4"), {"scale_layout": "cublas"}),
        (RuntimeError, "same device", (zeros(8), zeros(1).to("custom"), "mxfp4"), {}),
    ]:  # fmt: skip
        with pytest.raises(error, match=text):
            ScaledTensor(*arguments, **options)


def test_the_raw_op_checks_sizes_before_its_kernel_runs():
    elements = torch.zeros(16, dtype=torch.uint8, device="custom")
    with pytest.raises(ValueError, match="elements must have shape"):
        torch.ops.torch_custom.dequantize(
            elements, elements[:1], None, "mxfp4", [2**30], 0, 32, torch.float32
        )


def test_attributes_are_read_only():
    scaled = quant.quantize(torch.ones(2, 40), "nvfp4")
    for name in (
        "elements",
        "block_scales",
        "tensor_scale",
        "block_size",
        "axis",
        "format",
        "shape",
    ):
        with pytest.raises(AttributeError):
            setattr(scaled, name, getattr(scaled, name))
    scaled.elements.t_()
    assert scaled.elements.shape == (2, 20)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", ["plain", "ascend", "cublas"])
@pytest.mark.parametrize("axis", range(3))
def test_scale_layouts_lead_back(device, layout, axis):
    x = noise((70, 33, 65), torch.float32) * noise((70, 33, 1), torch.float32).exp2()
    scaled = quant.quantize(x, "mxfp4", axis=axis).to(device)
    soil_free_memory()
    with readback.strict():
        theirs = scaled.scales_as(layout)
        again = ScaledTensor(
            scaled.elements, theirs, "mxfp4", shape=x.shape, axis=axis, scale_layout=layout
        )
    assert_same(again.block_scales, scaled.block_scales.cpu())
    assert theirs.cpu().count_nonzero() == scaled.block_scales.numel()


@pytest.mark.parametrize("device", DEVICES)
def test_slices_hold_the_same_values(device):
    x = noise((3, 70, 75), torch.float32)
    s = numpy.s_
    for axis, indices in (
        (2, [s[1], s[-1, 3:50:2], s[..., 32:], s[:, :, :64], s[2:2], s[..., 5:5]]),
        (1, [s[:, 32:64], s[0, 64:, 3:8], s[..., 7], s[..., ::3], s[..., 2:5]]),
    ):
        scaled = quant.quantize(x, "mxfp4", axis=axis).to(device)
        for index in indices:
            part = scaled[index].cpu()
            assert_same(part.dequantize(), scaled.cpu().dequantize()[index])
            ScaledTensor(
                part.elements, part.block_scales, "mxfp4", shape=part.shape, axis=part.axis
            )


def test_a_slice_may_not_cut_a_block():
    scaled = quant.quantize(torch.ones(4, 70), "mxfp4")
    for index in (numpy.s_[:, 16:], numpy.s_[:, :40], numpy.s_[:, ::2], numpy.s_[:, 0]):
        with pytest.raises(ValueError, match="would cut a block of 32"):
            scaled[index]
    for error, index in (
        (IndexError, 4),
        (IndexError, (0, 0, 0)),
        (TypeError, [0]),
        (TypeError, None),
    ):
        with pytest.raises(error):
            scaled[index]


def test_astype_decodes_and_encodes():
    scaled = quant.quantize(noise((40, 6), torch.float32), "mxfp8_e4m3", axis=0)
    assert_equal(
        scaled.to("custom").astype("hif4"), quant.quantize(scaled.dequantize(), "hif4", axis=0)
    )


def test_copies_and_dlpack():
    scaled = quant.quantize(noise((3, 40), torch.float32), "nvfp4")
    for again in (copy.deepcopy(scaled), pickle.loads(pickle.dumps(scaled)), scaled.to("custom")):
        assert_equal(again, scaled)
    exported = numpy.from_dlpack(scaled.elements)
    assert exported.ctypes.data == scaled.elements.data_ptr()


@pytest.mark.parametrize("format", ["mxfp4", "mxfp6_e3m2", "mxfp8_e5m2", "mxint8", "nvfp4"])
def test_numkong_round_trip(format):
    x = noise((3, 45), torch.float32)
    x[1] = 0
    scaled = quant.quantize(x, format)
    elements, scales, whole = scaled.to("custom").to_numkong()
    again = ScaledTensor.from_numkong(elements, scales, format, tensor_scale=whole, shape=x.shape)
    assert_equal(again.cpu(), scaled)


def test_numkong_reads_scale_zero_as_zero():
    tiny = quant.quantize(torch.full((32,), 2.0**-126), "mxfp8_e4m3")
    with pytest.raises(ValueError, match="as zero"):
        tiny.to_numkong()
    theirs = ScaledTensor.from_numkong(tiny.elements, tiny.block_scales, "mxfp8_e4m3")
    assert not theirs.dequantize().any()
    with pytest.raises(ValueError, match="last axis"):
        quant.quantize(torch.ones(4, 4), "mxfp4", axis=0).to_numkong()


@pytest.mark.parametrize("device", DEVICES)
def test_fake_quantization_passes_gradients_straight_through(device):
    x = noise((4, 40), torch.float32).to(device).requires_grad_()
    y = quant.fake_quantize(x, "mxfp4", scale="even")
    assert_same(y, quant.quantize(x.cpu(), "mxfp4", scale="even").dequantize())
    y.backward(y.detach())
    assert_same(x.grad, y.cpu())


@pytest.mark.parametrize("device", DEVICES)
def test_opcheck(device):
    ops, x = torch.ops.torch_custom, noise((5, 37), torch.float32).to(device)
    w = quant.quantize(x, "nvfp4")
    parts = (w.elements, w.block_scales, w.tensor_scale, "nvfp4", [5, 37])
    bias = torch.ones(5, device=device, requires_grad=True)
    checks = ["test_schema", "test_faketensor", "test_aot_dispatch_dynamic"]
    if device == "cpu":  # opcheck refuses this one on devices that it does not know
        checks.append("test_autograd_registration")
    for op, arguments in (
        (ops.nvfp4_tensor_scale, (x,)),
        (ops.quantize, (x, "mxfp4", 0, 32, "floor", "rint", None, None, None)),
        (ops.dequantize, (*parts, 1, 16, torch.float32)),
        (ops.scaled_matmul, (x.clone().requires_grad_(), *parts, 16, bias, False)),
    ):
        results = torch.library.opcheck(op.default, arguments, test_utils=checks)
        assert list(results.values()) == ["SUCCESS"] * len(checks)
