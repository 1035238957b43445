"""Pooling, batch norm, interpolation, padding, patches and grid sampling."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from agreement import agree, noise
from custom_backend.kernels.resampling import resample
from samples import LAYOUTS, image, with_gradients
from torch_custom import readback
from torch_custom._shim import library as shim

aten = torch.ops.aten
CLOSE = {"rtol": 2e-5, "atol": 2e-5}


@pytest.mark.kernels
@LAYOUTS
def test_max_pool_picks_the_cpus_element(layout):
    x = image(1, 3, 6, 37, layout=layout).round()  # with ties
    x[0, 0, :3, :3], x[0, 1, 2, 3:6] = -torch.inf, torch.nan
    agree(lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True), x)
    agree(lambda x: F.max_pool2d(x, 3, 2, 1, dilation=2, return_indices=True), x)


@pytest.mark.kernels
def test_adaptive_and_fractional_windows():
    x = image(2, 2, 7, 9)
    samples = torch.rand(2, 2, 2, generator=torch.Generator().manual_seed(0))
    agree(lambda x: F.adaptive_max_pool2d(x, (3, 11), return_indices=True), x)
    agree(lambda x, s: aten.fractional_max_pool2d(x, (2, 3), (4, 5), s), x, samples)


@pytest.mark.kernels
def test_wild_fractional_samples_stay_inside():
    samples = torch.tensor([[[torch.nan, 1e30], [-1e30, torch.inf]]], device="custom")
    x = image(1, 2, 7, 9)
    values, indices = aten.fractional_max_pool2d(x.to("custom"), (2, 3), (4, 5), samples)
    assert torch.equal(x.flatten(2).gather(2, indices.cpu().flatten(2)), values.cpu().flatten(2))


@pytest.mark.kernels
def test_averages_and_picks():
    x = image(1, 2, 5, 19)
    agree(with_gradients(lambda x: F.avg_pool2d(x, 3, 2, 1, True, False)), x, **CLOSE)
    agree(lambda x: F.interpolate(x, (7, 11)), x)


@pytest.mark.kernels
@LAYOUTS
@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_padding_and_cropping_by_any_amount(mode, layout):
    x = image(1, 2, 4, 7, layout=layout)
    for padding in ((3, -2, 1, 3), (6, 6, 0, 0), (-3, 5, 3, -2), (0, 0, -1, -1), (-6, 2, 2, 2)):
        agree(with_gradients(partial(F.pad, pad=padding, mode=mode)), x, **CLOSE)
    agree(with_gradients(partial(F.pad, pad=(1, 2, 0, 3, 1, 1), mode=mode)), x, **CLOSE)
    agree(with_gradients(lambda x: F.pad(x[..., :1], (0, 0, 2, 3), mode)), x, **CLOSE)


@pytest.mark.large
@LAYOUTS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_large_images_go_through_another_layout(layout, dtype):
    x = image(2, 19, 23, 21, layout=layout, dtype=dtype).round()  # with ties
    agree(partial(F.adaptive_max_pool2d, output_size=(5, 1), return_indices=True), x)
    agree(partial(F.avg_pool2d, kernel_size=2, stride=1), x, rtol=0, atol=0)
    agree(with_gradients(partial(F.pad, pad=(2, 3, 1, 0), mode="reflect")), x.float(), **CLOSE)
    agree(with_gradients(partial(F.interpolate, size=40, mode="bilinear")), x.float(), **CLOSE)


@pytest.mark.kernels
@pytest.mark.parametrize("shape", [(1, 2, 5, 6), (1, 32, 8, 9)])
def test_two_axes_in_one_launch_round_as_two_launches_do(shape, monkeypatch):
    x = noise(shape, torch.float32).to("custom", memory_format=torch.channels_last)

    def results():
        shim.reset_plans()
        leaf = x.detach().requires_grad_()
        with readback.track() as seen:
            pooled = F.avg_pool2d(leaf, (2, 3), padding=1, count_include_pad=False)
            (grad,) = torch.autograd.grad(pooled, leaf, pooled.detach())
            found = pooled.detach(), grad, F.adaptive_avg_pool2d(x, (2, 3))
        return seen.launches, [result.cpu() for result in found]

    monkeypatch.setattr(resample, "_FEW_READS", 10**6)
    few, fused = results()
    monkeypatch.setattr(resample, "_resample_pair", lambda *_: False)
    many, apart = results()
    assert (few, many) == (3, 6) and all(map(torch.equal, fused, apart))


@pytest.mark.kernels
def test_grid_sample():
    grid = noise((2, 3, 12, 2), torch.float32, 1) / 3
    sample = partial(F.grid_sample, align_corners=False)
    agree(with_gradients(sample), image(2, 2, 4, 5), grid, **CLOSE)
    grid[0, 0, :4, 0] = torch.tensor([torch.nan, torch.inf, -1e30, 1e30])
    agree(sample, image(2, 2, 4, 5), grid, **CLOSE)


@LAYOUTS
@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.max_pool2d(x, 3, 2, 1),
        lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape),
        lambda x: F.avg_pool2d(x, (2, 3), 1, 1, divisor_override=5),
        lambda x: F.adaptive_avg_pool2d(x, (4, 30)),
        lambda x: F.interpolate(x, scale_factor=1.7),
        lambda x: F.interpolate(x, scale_factor=(0.6, 7.3), mode="nearest-exact"),
        lambda x: F.interpolate(x, (20, 9), mode="bilinear", align_corners=True),
        lambda x: F.interpolate(x, scale_factor=2.3, mode="bicubic"),
        lambda x: F.interpolate(x, (4, 7), mode="bicubic", antialias=True),
        pytest.param(
            lambda x: F.interpolate(x, (4, 30), mode="lanczos", antialias=True),
            marks=pytest.mark.skipif(
                not hasattr(torch.ops.aten, "_upsample_lanczos2d_aa"), reason="a newer torch's mode"
            ),
        ),
        lambda x: F.pad(x, (30, -2, 0, 3), "replicate"),
        lambda x: F.fold(F.unfold(x, 3, 2, 1, 2), x.shape[2:], 3, 2, 1, 2),
        lambda x: F.instance_norm(x),
    ],
)
def test_values_gradients_and_memory_formats(function, layout):
    agree(with_gradients(function), image(2, 4, 9, 21, layout=layout), **CLOSE)


@pytest.mark.parametrize(
    ("mode", "antialias"), [("bilinear", False), ("bicubic", False), ("bicubic", True)]
)
def test_bytes_are_resized_exactly(mode, antialias):
    x = image(1, 3, 31, 20, dtype=torch.uint8)
    agree(lambda x: F.interpolate(x, (12, 47), mode=mode, antialias=antialias), x)


def test_patches_of_a_channels_last_image_are_contiguous():
    assert agree(
        lambda x: F.unfold(x, 2), image(2, 3, 4, 5, layout=torch.channels_last)
    ).is_contiguous()


def test_an_axis_too_long_for_a_kept_table():
    function = with_gradients(lambda x: F.interpolate(x, scale_factor=2, mode="linear"))
    agree(function, image(1, 2, 40_000), **CLOSE)


@pytest.mark.parametrize("index", [-1, 16])
def test_a_bad_unpooling_index_writes_nothing(index):
    indices = torch.tensor([[[[0, 3], [index, 15]]]], device="custom")
    values, out = (
        torch.ones(1, 1, 2, 2, device="custom"),
        torch.full((1, 1, 4, 4), 7.0, device="custom"),
    )
    with pytest.raises(RuntimeError, match=f"invalid max index: {index}"):
        aten.max_unpool2d.out(values, indices, [4, 4], out=out)
    with pytest.raises(RuntimeError, match=f"invalid max index: {index}"):
        aten.adaptive_max_pool2d_backward.grad_input(values, out.clone(), indices, grad_input=out)
    assert out.eq(7).all()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: aten.avg_pool2d.out(x, [9], out=x.new_empty(0)),
        lambda x: aten.avg_pool2d.out(x, [2], [0], out=x.new_empty(0)),
        lambda x: aten.upsample_bilinear2d.out(x[0], [3, 3], False, out=x.new_empty(0)),
        lambda x: aten.upsample_nearest2d_backward(x, [4, 4], [2, 3, 2, 2]),
        lambda x: aten.reflection_pad2d(x, [5, 0, 0, 0]),
        lambda x: aten.replication_pad2d_backward(x, x, [1, 1, 1, 1]),
        lambda x: F.max_pool2d(x, 2, padding=2),
        lambda x: F.fold(x[0], (4, 4), 2),
        lambda x: F.grid_sample(x, x, align_corners=False),
        lambda x: F.batch_norm(x, None, None, x[0, :, 0, 0].double(), training=True),
        lambda x: F.channel_shuffle(x, 2),
    ],
)
def test_errors(call):
    agree(call, image(2, 3, 5, 5), raises=True)


@pytest.mark.skipif(not hasattr(torch.ops.aten, "_upsample_inter_area2d"), reason="a newer mode")
@pytest.mark.parametrize("size", [(3, 4), (7, 5), (11, 4), (16, 20)])
def test_interpolation_by_areas(size):
    x = noise((2, 3, 7, 9), torch.float32)
    agree(
        lambda x: torch.nn.functional.interpolate(x, size, mode="inter-area"),
        x,
        rtol=1e-5,
        atol=1e-5,
    )


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_maxima_across_many_channels_keep_the_first_tie_and_the_last_nan(dtype):
    x = noise((1, 5, 6, 21), dtype).round().permute(0, 3, 1, 2)
    x[0, 3, 1:3, 2], x[0, 20] = torch.nan, -torch.inf
    agree(partial(F.max_pool2d, kernel_size=3, stride=2, padding=1, return_indices=True), x)
    agree(partial(F.adaptive_max_pool2d, output_size=(2, 4), return_indices=True), x)


@pytest.mark.parametrize(
    "function, rank",
    [
        (partial(F.pixel_unshuffle, downscale_factor=2), 4),
        (partial(F.avg_pool3d, kernel_size=2), 5),
        (lambda x: F.conv3d(x.long(), x[:, :, :3, :3, :3].long()), 5),
        (lambda x: aten._prelu_kernel_backward(x.contiguous(), x, x[:1, :1, :1, :1])[0], 4),
        (
            lambda x: aten.adaptive_max_pool3d_backward(
                (y := F.adaptive_max_pool3d(x, 2, True))[0], x, y[1]
            ),
            5,
        ),
    ],
    ids=[
        "pixel_unshuffle",
        "avg_pool3d",
        "conv3d",
        "prelu backward",
        "adaptive_max_pool3d backward",
    ],
)
def test_results_of_channels_last_inputs_have_the_cpus_strides(function, rank):
    x = noise((2, *[4] * (rank - 2), 3), torch.float32).round().movedim(-1, 1)
    assert agree(function, x).stride() == function(x).stride()


@pytest.mark.large
@pytest.mark.parametrize("size, step", [(512, 128), (400, 160), (100, 130), (400, 5)])
def test_overlapping_windows_of_a_long_signal_are_added_up(size, step):
    agree(with_gradients(lambda x: x.unfold(0, size, step).clone()), image(60_001, 2), **CLOSE)
