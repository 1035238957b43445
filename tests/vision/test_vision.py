"""torchvision's ops against vision_reference.py, or against its own kernels where it is installed."""

import math

import pytest
import torch

import vision_reference
from agreement import agree, assert_same, noise
from torch_custom import readback
from vision_reference import ops

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
vision_reference.install()


def boxes_in(count, size, dtype=torch.float32):
    """Some reach past the edges."""
    corners = torch.rand(count, 2, dtype=dtype) * size * 1.2 - size * 0.2
    return torch.cat([corners, corners + torch.rand(count, 2, dtype=dtype) * size / 2], 1)


def regions(count, images, size, dtype=torch.float32):
    rois = torch.cat([torch.randint(images, (count, 1)), boxes_in(count, size, dtype)], 1)
    rois[:1, 3:] = rois[:1, 1:3] - 1  # inside out
    return rois


def with_gradients(function, learned=1):
    def run(*tensors):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors[:learned]]
        results = function(*leaves, *tensors[learned:])
        out = results[0] if isinstance(results, tuple) else results
        weights = noise(out.shape, out.dtype).to(out.device) / 3
        return results, torch.autograd.grad(out, leaves, weights)

    return run


@pytest.mark.kernels
@pytest.mark.parametrize("count", [0, 1, 70, pytest.param(900, marks=pytest.mark.large)])
@pytest.mark.parametrize("threshold", [0.0, 0.4])
def test_nms_with_equal_scores(count, threshold):
    agree(ops.nms, boxes_in(count, 100), torch.rand(count).round(decimals=1), threshold)


def test_nms_compares_with_the_threshold_in_float64():
    boxes, scores = torch.tensor([[0.0, 0, 10, 1], [0, 0, 3, 1]]), torch.tensor([2.0, 1])
    assert agree(ops.nms, boxes, scores, 0.3).tolist() == [0]  # 0.3 rounds up in float32
    assert agree(ops.nms, boxes.double(), scores.double(), 0.3).tolist() == [0, 1]
    agree(ops.nms, torch.zeros(3, 4), torch.tensor([1, math.nan, 2]), 0.5)


# Few regions read the map where it lies, and many a channels-last copy.
SIZES = [(2, 3, 24), (6, 2, 5), pytest.param(40, 150, 14, marks=pytest.mark.large)]


@pytest.mark.kernels
@pytest.mark.parametrize(("count", "channels", "size"), SIZES)
@pytest.mark.parametrize(("ratio", "aligned"), [(-1, True), (2, False)])
def test_roi_align(count, channels, size, ratio, aligned):
    x, rois = noise((2, channels, size, size + 1), torch.float32), regions(count, 2, 2 * size)
    align = with_gradients(lambda x, rois: ops.roi_align(x, rois, 0.5, 2, 3, ratio, aligned))
    agree(align, x, rois, **CLOSE)


@pytest.mark.kernels
@pytest.mark.parametrize(("count", "channels", "size"), SIZES)
def test_roi_pool_with_ties(count, channels, size):
    x, rois = (
        noise((2, channels, size, size + 1), torch.float32).round(),
        regions(count, 2, 2 * size),
    )
    agree(with_gradients(lambda x, rois: ops.roi_pool(x, rois, 0.5, 3, 2)), x, rois, **CLOSE)


POOLS = {
    "align": lambda x, rois: ops.roi_align(x, rois, 1.0, 2, 2, -1, False),
    "pool": lambda x, rois: ops.roi_pool(x, rois, 1.0, 2, 2)[0],
}


@pytest.mark.parametrize("name", POOLS)
def test_float64_channels_last_and_no_regions(name):
    x = noise((2, 5, 9, 8), torch.float64).contiguous(memory_format=torch.channels_last)
    agree(with_gradients(POOLS[name]), x, regions(5, 2, 9, torch.float64), rtol=1e-9, atol=1e-9)
    assert POOLS[name](x.custom(), x.new_zeros(0, 5).custom()).shape == (0, 5, 2, 2)


@pytest.mark.kernels
@pytest.mark.parametrize("name", POOLS)
def test_corners_that_are_huge_or_not_numbers_take_no_time_and_stay_in_the_map(name):
    wild = [[0, -1e9, -1e9, 1e9, 1e9], [0, math.nan, 0, 3, 3], [0, 0, -math.inf, 2, math.inf]]
    pooled, (grad,) = with_gradients(POOLS[name])(
        torch.ones(1, 2, 4, 4).custom(), torch.tensor(wild).custom()
    )
    assert 0 <= pooled.min() <= pooled.max() <= 1 and grad.isfinite().all()


def test_a_region_far_larger_than_the_map():
    x, rois = noise((1, 2, 4, 5), torch.float64), torch.tensor([[0, -70.3, -41, 90, 3.2]]).double()
    agree(with_gradients(POOLS["align"]), x, rois, rtol=1e-9, atol=1e-12)


@pytest.mark.kernels
@pytest.mark.parametrize("mode", ["immediate", "deferred"])
@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize("image", [-1, 2, math.nan])
def test_a_bad_batch_index_raises(image, name, mode):
    rois = torch.tensor([[0, 0, 0, 2, 2], [image, 0, 0, 2, 2]]).float().custom()
    with (
        pytest.raises(IndexError, match="Region 1 has batch index"),
        torch.custom.bounds_check(mode),
    ):
        with_gradients(POOLS[name])(torch.ones(2, 3, 4, 4).custom(), rois)


def test_a_bad_argmax_raises():
    grad, rois = torch.ones(1, 1, 1, 1).custom(), torch.zeros(1, 5).custom()
    with pytest.raises(IndexError, match="argmax 16 is out of range"):
        ops._roi_pool_backward(grad, rois, (grad * 16).int(), 1.0, 1, 1, 1, 1, 4, 4)


def deformation(channels, filters, groups, offset_groups, use_mask=True, dtype=torch.float32):
    shapes = [
        (2, channels, 5, 6),
        (filters, channels // groups, 3, 2),
        (2, offset_groups * 12, 3, 4),
        (2, offset_groups * 6, 3, 4) if use_mask else (2, 1),
        (filters,),
    ]
    settings = 2, 1, 1, 0, 1, 2, groups, offset_groups, use_mask
    tensors = [noise(shape, dtype, seed) / 2 for seed, shape in enumerate(shapes)]
    return lambda *given: ops.deform_conv2d(*given, *settings), tensors


@pytest.mark.kernels
@pytest.mark.parametrize(
    "sizes",
    [
        (2, 3, 1, 1),
        (6, 4, 2, 3),
        (3, 3, 3, 1),
        pytest.param((140, 6, 1, 2), marks=pytest.mark.large),
    ],
)
def test_deform_conv2d(sizes):
    convolve, tensors = deformation(*sizes)
    agree(with_gradients(convolve, 5), *tensors, rtol=1e-4, atol=2e-3 if sizes[0] > 9 else 1e-4)


def test_deform_conv2d_without_a_mask_and_with_wild_offsets():
    convolve, tensors = deformation(4, 2, 1, 2, False, torch.float64)
    tensors[2][0, :2] = torch.tensor([1e30, -1e30])[:, None, None]
    agree(with_gradients(convolve, 3), *tensors, rtol=1e-9, atol=1e-9)
    tensors[2][1, 0, 0, 0] = math.nan
    is_nan = convolve(*(tensor.custom() for tensor in tensors)).isnan()
    assert is_nan[1, :, 0, 0].all() and is_nan.sum() == 2


@pytest.mark.parametrize("which", range(5))
def test_an_operand_of_another_shape_is_refused(which):
    convolve, tensors = deformation(4, 2, 1, 2)
    tensors[which] = tensors[which][:, 1:] if which < 4 else tensors[which][1:]
    with pytest.raises(RuntimeError, match="deform_conv2d: "):
        convolve(*(tensor.custom() for tensor in tensors))


def test_autocast_computes_in_float32():
    x, rois = noise((1, 3, 90, 90), torch.bfloat16).custom(), regions(4, 1, 90).custom()
    convolve, (first, *rest) = deformation(4, 2, 1, 1)
    tensors = [first.bfloat16().custom(), *(tensor.custom() for tensor in rest)]
    scores = rois[:, 1].bfloat16()
    with readback.strict(), torch.autocast("custom", torch.bfloat16):
        found = [POOLS["align"](x, rois), POOLS["pool"](x, rois), convolve(*tensors)]
        kept = ops.nms(rois[:, 1:], scores, 0.5)
    wanted = [pool(x.float(), rois) for pool in POOLS.values()] + [
        convolve(tensors[0].float(), *tensors[1:])
    ]
    for got, exact in zip(found, wanted, strict=True):
        assert_same(got, exact.bfloat16().cpu())
    assert kept.equal(ops.nms(rois[:, 1:], scores.float(), 0.5))
