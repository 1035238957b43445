"""PyTorch's own quantization ops. The gate's affine suite has the breadth."""

import pytest
import torch
from torch.ao import quantization

from agreement import agree, assert_same, noise
from torch_custom import readback

pytestmark = pytest.mark.filterwarnings("ignore:.*(quantize_per_tensor|torch.ao.quantization).*")
needs_qint = pytest.mark.skipif(
    not hasattr(torch, "qint8"), reason="this torch has no qint tensors"
)
TIES = torch.arange(-40, 41).view(3, 27) / 8


@pytest.mark.kernels
def test_ties_round_before_an_odd_zero_point_is_added():
    def function(x):
        y = torch.fake_quantize_per_tensor_affine(x.requires_grad_(), 0.25, 7, 0, 15)
        return y, *torch.autograd.grad(y, x, x)

    agree(function, TIES)


def test_a_zero_point_out_of_range_is_found_on_the_device():
    zeros = torch.tensor([0, 16, 0]).int()
    agree(torch.fake_quantize_per_channel_affine, TIES, torch.ones(3), zeros, 0, 0, 15, raises=True)


def test_infinity_saturates_in_every_channel():
    x = torch.tensor([[torch.inf, -torch.inf]], device="custom")
    y = torch.fake_quantize_per_channel_affine(x, x.new_ones(1), x.new_zeros(1).int(), 0, -8, 7)
    assert y.tolist() == [[7, -8]]


def test_the_fused_observer_downloads_nothing():
    ours, theirs = (quantization.default_fused_act_fake_quant() for _ in range(2))
    ours.to("custom")
    for seed in range(3):
        x = noise((4, 9), torch.float32, seed)
        placed = x.to("custom")
        with readback.track() as tracker:
            y = ours(placed)
        assert not tracker.downloads
        assert_same(y, theirs(x), rtol=1e-6, atol=0)


@pytest.mark.parametrize("rows", [1, 9, 40])
@pytest.mark.parametrize("right", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_scaled_mm(right, rows):
    def function(a, b, *scales_and_bias):
        a, b = a.to(torch.float8_e4m3fn), b.to(right)
        return torch._scaled_mm(a, b.T, *scales_and_bias, out_dtype=torch.float32)

    def decoded(a, b, by_row, by_column, bias):  # older CPUs lack these scales
        a, b = a.to(torch.float8_e4m3fn).float(), b.to(right).float()
        return a @ b.T * by_row * by_column + bias

    a, b = noise((rows, 32), torch.float32), noise((7, 32), torch.float32)
    others = (noise(shape, torch.float32) for shape in ((rows, 1), (1, 7), (7,)))
    agree(function, a, b, *others, oracle=decoded, rtol=1e-5, atol=1e-3)


@needs_qint
def test_qint_tensors_are_made_moved_and_decoded():
    def made(x):
        scales, zeros = x.new_tensor([0.25, 0.1, 0.5]), torch.arange(3, device=x.device)
        yield torch.quantize_per_tensor(x, 0.25, 7, torch.quint8)
        yield torch.quantize_per_channel(x, scales, zeros, 0, torch.qint8)

    with readback.strict():
        for ours, theirs in zip(made(TIES.to("custom")), made(TIES), strict=True):
            assert ours.device.type == "custom" and torch.equal(ours.cpu(), theirs)
            assert_same(ours.int_repr(), theirs.int_repr())
            assert_same(theirs.to("custom").dequantize(), theirs.dequantize())


@needs_qint
def test_other_ops_refuse_qint_tensors_by_name():
    with pytest.raises(NotImplementedError, match=r"aten::relu.*quantized"):
        torch.quantize_per_tensor(TIES.to("custom"), 0.25, 7, torch.quint8).relu()
    with pytest.raises(NotImplementedError, match="quint4x2"):
        torch.quantize_per_tensor(TIES.to("custom"), 0.25, 7, torch.quint4x2)


@pytest.mark.parametrize("per_channel", [False, True])
def test_views_of_qint_tensors(per_channel):
    def views(x, scales, zero_points):
        if per_channel:
            q = torch.quantize_per_channel(x, scales, zero_points, 0, torch.qint8)
            found = [q[1], q[:, 1:], q[None], q[None].squeeze(0), q.clone()]
        else:
            q = torch.quantize_per_tensor(x, 0.25, 7, torch.quint8)
            found = [q[1], q.T, q.view(-1), q.T.reshape(-1), q[None].expand(2, -1, -1), q.flip(0)]
        return [tensor.dequantize() for tensor in found]

    agree(views, torch.arange(12.0).view(3, 4), torch.tensor([0.5, 1, 2]), torch.tensor([1, 0, 3]))
