"""Ops that torch.compile moves into a GEMM's epilogue, and the layouts that it picks for convolutions."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from agreement import assert_same, noise
from compiling import as_in_eager_mode, compiled, on_device, tracked, with_gradients
from custom_backend.kernels.convolution import winograd
from custom_backend.runtime import devices
from custom_gate.comparing.trial import try_case
from custom_gate.results import AGREES
from custom_gate.suite import Case
from schedules import gpu_schedule
from torch_custom import quant
from torch_custom._inductor import channels_last, epilogues

pytestmark = pytest.mark.xdist_group("compiler")


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(epilogues, "_MIN_MULTIPLICATIONS", 1)
    monkeypatch.setattr(channels_last, "_MIN_MULTIPLICATIONS", 1)
    with torch.compiler.config.patch(cache_key_tag="at any size"):
        yield


def floats(*shape, seed=0, dtype=torch.float32):
    return noise(shape, dtype, seed) / 8


def launches_as_in_eager_mode(function, *arguments, **tolerance):
    """Bit for bit, unless a tolerance is given, and with the same strides."""
    placed, fused = on_device(*arguments), compiled(function)
    with torch.no_grad():
        wanted = function(*placed)
        for _ in range(5):  # by then, weights are packed
            found = fused(*placed)
            torch.testing.assert_close(
                found,
                wanted,
                check_stride=True,
                equal_nan=True,
                **tolerance or {"rtol": 0, "atol": 0},
            )
        return tracked(fused, *placed).launches


def block(x, weight, bias, residual, row_scale, column_scale):
    y = F.linear(x, weight, bias)
    return (F.gelu(y) * row_scale + y * column_scale.exp() + residual).clamp(min=-1)


def block_operands(batch, rows, k, n, dtype=torch.float32):
    shapes = [(batch, rows, k), (n, k), (n,), (batch, rows, n), (batch, rows, 1), (n,)]
    return [floats(*shape, seed=seed, dtype=dtype) for seed, shape in enumerate(shapes)]


@pytest.mark.kernels
def test_bias_activation_and_every_extent_of_operand_take_one_launch():
    assert launches_as_in_eager_mode(block, *block_operands(2, 7, 9, 19)) == 1


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        ((1, 1, 70, 600), torch.float32),
        ((3, 90, 300, 200), torch.bfloat16),
        ((1, 30, 200, 33), torch.float16),
    ],
)
def test_narrow_floats_are_rounded_where_eager_mode_rounds_them(sizes, dtype):
    may_split_k = not devices.get(0).schedule.is_cpu
    assert launches_as_in_eager_mode(block, *block_operands(*sizes, dtype)) <= 1 + may_split_k


@pytest.mark.kernels
def test_split_k_is_finished_by_the_epilogue():
    with gpu_schedule(units=128):
        assert (
            launches_as_in_eager_mode(block, *block_operands(1, 5, 130, 16), rtol=1e-5, atol=1e-5)
            == 2
        )


def test_gating_and_casts():
    def gated(x, gate, up, keep):
        return torch.where(keep, F.silu(x @ gate) * (x @ up), 0).bfloat16()

    operands = (
        floats(20, 40),
        floats(40, 24, seed=1),
        floats(40, 24, seed=2),
        noise((20, 24), torch.bool),
    )
    assert launches_as_in_eager_mode(gated, *operands) == 2


def test_a_clamp_that_the_dtype_cannot_hold_is_not_moved_past_a_rounding():
    def clamped(x, weight):
        return (x @ weight).float().clamp(-0.3, 0.3), (x @ -weight).float().clamp(
            0, 0.5
        ).bfloat16() * 3

    launches_as_in_eager_mode(
        clamped, floats(20, 9, dtype=torch.bfloat16), floats(9, 16, dtype=torch.bfloat16)
    )


def test_what_is_needed_elsewhere_or_cannot_be_addressed_is_left_out():
    def partly(x, weight, positions):
        y = F.linear(x, weight).relu()
        return y, (y + positions).tanh(), F.linear(x, -weight) + positions

    launches_as_in_eager_mode(partly, floats(3, 7, 9), floats(16, 9), floats(7, 16))


def test_a_residual_that_is_updated_in_place_and_sizes_that_change():
    def update(x, weight):
        return x.add_((x @ weight).relu()).sum(0)

    calls = [(floats(rows, 32), floats(32, 32)) for rows in (20, 3, 50)]
    as_in_eager_mode(update, *calls, rtol=1e-5, atol=1e-5)


def test_gradients():
    def layers(x, first, second):
        return F.linear(F.linear(x, first).relu(), second).sigmoid()

    operands = on_device(floats(20, 24), floats(32, 24, seed=1), floats(16, 32, seed=2))
    torch.testing.assert_close(
        with_gradients(compiled(layers))(*operands), with_gradients(layers)(*operands)
    )


@pytest.mark.parametrize("activations", [None, "int8"])
@pytest.mark.parametrize("rows", [1, 30])
def test_quantized_layers(activations, rows):
    layers = nn.Sequential(nn.Linear(64, 40), nn.SiLU()).custom()
    quant.quantize_(layers, "mxint8", activations=activations)
    x = floats(rows, 64)
    assert launches_as_in_eager_mode(layers, x) == tracked(layers, x.custom()).launches - 1


@pytest.mark.kernels
@pytest.mark.parametrize("sizes", [(2, 9, 16), pytest.param((20, 70, 64), marks=pytest.mark.large)])
def test_projections_of_one_input_share_a_gemm_and_see_writes_to_each_weight(sizes):
    rows, k, n = sizes
    layers = nn.ModuleList(nn.Linear(k, n) for _ in range(3)).custom()

    def attend(x):
        q, keys, v = (layer(x) for layer in layers)
        return torch.stack([q, keys, v]).flip(0)

    x, fused = floats(1, rows, k).custom(), compiled(attend)
    with torch.no_grad():
        for layer in layers:
            for _ in range(20 if n > 16 else 1):
                assert_same(fused(x), attend(x).cpu())
            layer.weight.add_(1)
        assert_same(fused(x), attend(x).cpu())
        assert tracked(fused, x).launches <= 3  # the biases, the GEMM and the stack


def with_statistics(model):
    for seed, norm in enumerate(
        module for module in model.modules() if isinstance(module, nn.BatchNorm2d)
    ):
        norm.running_mean, norm.running_var = (
            floats(norm.num_features, seed=seed),
            floats(norm.num_features).abs() + 0.5,
        )
    return model.eval().custom()


class Inverted(nn.Module):
    def __init__(self, width, wide):
        super().__init__()
        self.first = nn.Sequential(
            nn.Conv2d(3, width, 3, 2, 1), nn.BatchNorm2d(width), nn.Hardswish()
        )
        self.rest = nn.Sequential(
            *(nn.Conv2d(width, wide, 1, bias=False), nn.BatchNorm2d(wide), nn.ReLU6()),
            *(nn.Conv2d(wide, wide, 3, padding=1, groups=wide), nn.BatchNorm2d(wide), nn.ReLU6()),
            *(nn.Conv2d(wide, width, 2, padding=1, dilation=2, groups=2), nn.BatchNorm2d(width)),
        )

    def forward(self, x):
        x = self.first(x)
        return self.rest(x) + x


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("shape", "wide", "dtype", "tolerance"),
    [
        ((1, 3, 5, 6), 18, torch.float32, 1e-5),
        pytest.param((2, 3, 33, 40), 300, torch.bfloat16, 3e-2, marks=pytest.mark.large),
    ],
)
def test_a_network_stays_channels_last_with_a_launch_for_each_convolution(
    shape, wide, dtype, tolerance
):
    model, x = with_statistics(Inverted(16, wide)).to(dtype), floats(*shape, dtype=dtype)
    launches = launches_as_in_eager_mode(model, x, rtol=tolerance, atol=tolerance)
    if devices.get(0).schedule.is_cpu and devices.get(0).info.is_native_cpu:
        assert launches <= 4 + 2 + 3  # two transposes, and under verify mode three packers


def test_ops_that_depend_on_strides_see_eager_modes():
    first, second = nn.Conv1d(3, 16, 3).custom(), nn.Conv1d(16, 16, 3).custom()
    for last in (
        lambda y: (
            y.view(2, -1),
            y[:, 1:],
            F.max_pool1d(y, 2),
            y.cumsum(1),
            F.pad(y, (1, 2), "reflect"),
        ),
        lambda y: (y.as_strided((5,), (3,)), y.view(torch.complex64)),
    ):
        launches_as_in_eager_mode(
            lambda x, last=last: last(second(first(x).relu())),
            floats(2, 3, 12),
            rtol=1e-5,
            atol=1e-5,
        )


class TestLargerWinogradTiles:
    @pytest.fixture
    def convolve(self, monkeypatch):
        if not (devices.get(0).schedule.is_cpu and devices.get(0).info.is_native_cpu):
            pytest.skip("needs the cpu schedule on a real processor")
        sizes, correlate = [], winograd.correlate
        monkeypatch.setattr(
            winograd, "correlate", lambda *given: sizes.append(given[2]) or correlate(*given)
        )
        fused = compiled(lambda x, weight: F.conv2d(x, weight, padding=1).relu())

        def run(x, weight):
            x = x.contiguous(memory_format=torch.channels_last)
            return fused(x, weight) if x.is_custom else F.conv2d(x, weight, padding=1).relu()

        yield run
        assert sizes and winograd.SMALL not in sizes

    @pytest.mark.parametrize(
        ("channels", "height", "dtype"),
        [(32, 19, torch.float16), (150, 6, torch.bfloat16), (512, 19, torch.bfloat16)],
    )
    def test_within_the_gates_tolerance(self, convolve, channels, height, dtype):
        case = Case(
            convolve,
            (
                noise((2, channels, height, 22), dtype).relu(),
                noise((136, channels, 3, 3), dtype, 1),
            ),
        )
        finding = try_case(case, torch.device("custom"), set(), 0)
        assert finding.verdict == AGREES, finding.detail

    @pytest.mark.parametrize("outlier", [1e9, torch.inf, 0])
    def test_an_input_does_not_reach_outputs_beyond_its_windows(self, convolve, outlier):
        dtype = torch.bfloat16
        x, weight = floats(1, 64, 20, 20, dtype=dtype), floats(48, 64, 3, 3, seed=1, dtype=dtype)
        if outlier:
            x[0, 3, 8, 8] = outlier
        else:
            x[:, :, 5:11, 5:11] = 0
        wanted = convolve(x.double(), weight.double()).to(dtype)
        found = convolve(x.custom(), weight.custom()).cpu()
        assert_same(found, wanted, rtol=torch.finfo(dtype).eps, atol=1e-5)
        assert outlier or not found[:, :, 6:10, 6:10].any()
