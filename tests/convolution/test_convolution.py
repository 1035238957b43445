"""Small integers make every sum exact, so any misplaced tap shows as a plain inequality."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from agreement import agree, noise
from custom_backend.kernels.convolution import winograd
from custom_gate.comparing.trial import try_case
from custom_gate.results import AGREES
from custom_gate.suite import Case

aten = torch.ops.aten
LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def whole(*shape, seed=0):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(seed)).double()


def check(
    image, filters, stride=1, padding=0, dilation=1, extra=None, groups=1, last=False,
    dtype=torch.float32,
):  # fmt: skip
    """The output and all three gradients. `extra` is the output padding of a transposed one."""
    transposed = extra is not None
    numbers = [
        [option] if isinstance(option, int) else option
        for option in (stride, padding, dilation, extra or 0)
    ]
    how = (*numbers[:3], transposed, numbers[3], groups)
    channels = filters[1] * groups if transposed else filters[0]

    def run(x, weight, bias):
        out = aten.convolution(x, weight, bias, *how)
        gradient = whole(*out.shape, seed=3).to(out)
        return out, *aten.convolution_backward(gradient, x, weight, [channels], *how, [True] * 3)

    def in_float64(*operands):
        return [
            result.to(dtype)
            for result in run(*(operand.double().contiguous() for operand in operands))
        ]

    x, weight, bias = whole(*image), whole(*filters, seed=1), whole(channels, seed=2)
    layout = LAST[len(image)] if last else torch.contiguous_format
    operands = x.to(dtype, memory_format=layout), weight.to(dtype), bias.to(dtype)
    results = agree(run, *operands, oracle=in_float64, rtol=0, atol=0)
    assert all(result.is_contiguous(memory_format=layout) for result in results[:3])


@pytest.mark.kernels
@pytest.mark.parametrize("last", [False, True])
def test_gemm_path(last):
    check((2, 4, 5, 7), (6, 2, 3, 3), padding=1, groups=2, last=last)


@pytest.mark.kernels
@pytest.mark.parametrize("last", [False, True])
def test_depthwise(last):
    for channels in (3, 16):  # part of a vector, and a whole one
        check((1, channels, 3, 11), (channels, 1, 3, 3), padding=1, groups=channels, last=last)


@pytest.mark.kernels
def test_stride_two_reads_nothing_beyond_the_input():
    x, weight = whole(2, 3, 6, 19).float(), whole(2, 3, 2, 3).float()
    agree(lambda x, w: F.conv2d(x, w, stride=2, padding=1), x, weight, rtol=0, atol=0)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    "case",
    [
        {"image": (3, 50, 20, 23), "filters": (70, 50, 3, 3), "padding": 1},  # several blocks
        {"image": (3, 20, 30, 31), "filters": (400, 20, 1, 1)},  # a gradient in parts
        {"image": (2, 3, 21, 40), "filters": (8, 3, 7, 7), "stride": 2, "padding": 3},
        {
            "image": (2, 6, 9, 8),
            "filters": (6, 3, 1, 1),
            "stride": 2,
            "groups": 2,
        },  # unreached inputs
        {"image": (2, 4, 9, 11), "filters": (5, 4, 3, 2), "stride": [3, 2], "dilation": [2, 4]},
        {"image": (2, 4, 3, 2), "filters": (5, 4, 2, 2), "padding": 4},  # patches of padding alone
        {
            "image": (2, 4, 5, 6),
            "filters": (4, 3, 4, 3),
            "stride": 2,
            "padding": 1,
            "extra": [1, 0],
        },
        {"image": (2, 4, 5, 6), "filters": (4, 3, 1, 1), "stride": 2, "extra": 1},  # the bias alone
        {
            "image": (3, 260, 15, 29),
            "filters": (260, 1, 3, 3),
            "stride": 2,
            "padding": 1,
            "groups": 260,
        },
        {"image": (2, 5, 7, 7), "filters": (10, 1, 5, 5), "padding": 2, "groups": 5},
    ],
    ids=lambda case: "-".join(map(str, case.values())),
)
def test_geometries(case, last):
    check(**case, last=last)


def test_one_and_three_dimensions():
    check((2, 4, 500), (6, 4, 5), stride=3, padding=2, dilation=2)
    check((2, 3, 4, 5, 6), (4, 3, 2, 3, 2), padding=[1, 0, 1], dilation=[1, 1, 2])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int64])
def test_dtypes(dtype):
    check((2, 4, 6, 9), (5, 4, 3, 3), padding=1, dtype=dtype)


def test_an_infinity_stays_within_its_patches():
    x = whole(2, 4, 6, 7).float()
    x[0, 1, 2, 6], x[1, 3, 0, 0] = torch.inf, torch.nan
    agree(lambda x, w: F.conv2d(x, w, padding=1), x, whole(5, 4, 3, 3).float() + 4, rtol=0, atol=0)


def test_a_long_weight_gradient_is_accurate_and_repeatable():
    x, gradient = (noise((16, 4, 64, 64), torch.float64, seed).abs() for seed in (0, 1))

    def run(x, gradient):
        return torch.nn.grad.conv2d_weight(x, (4, 4, 3, 3), gradient, padding=1)

    first, second = (run(x.float().to("custom"), gradient.float().to("custom")) for _ in range(2))
    assert torch.equal(first, second)
    torch.testing.assert_close(first.cpu().double(), run(x, gradient), rtol=1e-6, atol=0)


def test_patches_are_never_stored():
    x, weight = (
        torch.ones(4, 16, 64, 64, device="custom"),
        torch.ones(16, 16, 5, 5, device="custom"),
    )
    torch.custom.reset_peak_memory_stats()
    before = torch.custom.memory_allocated()
    out = F.conv2d(x, weight, padding=2)
    assert torch.custom.max_memory_allocated() - before < 1.1 * out.nbytes


def test_an_empty_batch_gives_zero_gradients():
    def run(x, weight, bias):
        operands = [tensor.requires_grad_() for tensor in (x, weight, bias)]
        out = F.conv2d(*operands)
        return out, *torch.autograd.grad(out, operands, torch.empty_like(out))

    agree(run, torch.ones(0, 2, 4, 4), torch.ones(3, 2, 2, 2), torch.ones(3))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, w: F.conv2d(x[:, :3], w),
        lambda x, w: F.conv2d(x, w, groups=4),
        lambda x, w: F.conv2d(x, w, dilation=3),
        lambda x, w: F.conv2d(x, w, stride=0),
        lambda x, w: F.conv2d(x, w, padding=-1),
        lambda x, w: F.conv2d(x, w.double()),
        lambda x, w: F.conv2d(x, w, w[:5, 0, 0, 0]),
        lambda x, w: F.conv2d(x.bool(), w.bool()),
        lambda x, w: F.conv_transpose2d(x, w[:4], output_padding=1),
        lambda x, w: torch.nn.grad.conv2d_input(x.shape, w, x),
    ],
)
def test_errors(call):
    agree(call, torch.ones(2, 4, 5, 5), torch.ones(6, 4, 3, 3), raises=True)


def test_an_axis_beyond_the_limit_is_refused():
    x, weight = torch.ones(1, 1, 4, device="custom"), torch.ones(1, 1, 2, device="custom")
    with pytest.raises(NotImplementedError, match=r"shorter than 2\^29"):
        F.conv1d(x, weight, padding=2**30, stride=2**30)


@pytest.mark.parametrize("last", [False, True])
class TestWinograd:
    @pytest.mark.kernels
    @pytest.mark.large
    def test_odd_sizes(self, last):
        check((7, 37, 9, 11), (35, 37, 3, 3), padding=[0, 1], last=last)

    @pytest.mark.kernels
    def test_a_size_for_the_simulator(self, last, monkeypatch):
        monkeypatch.setattr(
            winograd,
            "tile_for",
            lambda problem: winograd.SMALL if problem.source.device.schedule.is_cpu else None,
        )
        layout = LAST[4] if last else torch.contiguous_format
        x, weight = whole(1, 17, 4, 5).float(), whole(17, 17, 3, 3).float()
        agree(partial(F.conv2d, padding=1), x.contiguous(memory_format=layout), weight)

    def test_several_blocks_of_channels(self, last):
        check((2, 150, 8, 40), (270, 150, 3, 3), padding=2, last=last)

    def test_infinities_are_kept(self, last):
        x = whole(4, 32, 12, 12).float()
        x[0, 1, 2, 6], x[1, 3, 0, 0] = torch.inf, torch.nan
        x = x.contiguous(memory_format=LAST[4] if last else torch.contiguous_format)
        convolve = partial(F.conv2d, padding=1)

        def in_float64(x, weight):
            return convolve(x.double(), weight.double()).float()

        agree(convolve, x, whole(32, 32, 3, 3).float() + 4, oracle=in_float64, rtol=0, atol=0)

    @pytest.mark.parametrize("channels", [32, 256])
    def test_within_the_gates_tolerance(self, last, channels):
        x = noise((3, channels, 14, 14), torch.float32).relu()
        x = x.contiguous(memory_format=LAST[4] if last else torch.contiguous_format)
        case = Case(
            partial(F.conv2d, padding=1), (x, noise((64, channels, 3, 3), torch.float32, 1))
        )
        finding = try_case(case, torch.device("custom"), set(), 0)
        assert finding.verdict == AGREES, finding.detail
