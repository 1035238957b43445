"""A result that float32 can hold is not lost in an intermediate. The oracle is the CPU in float64."""

import pytest
import torch
from torch import linalg
from torch.nn import functional

from agreement import noise
from torch_custom import readback

LARGEST = torch.finfo(torch.float32).max
SCALES = [8e37, 1e19, 3e17, 1e-20, 1e-24, 1e-37]


def spread(*shape):
    """Up to four times the scale, and mostly positive, so that sums grow."""
    return (noise(shape, torch.float32) / 3 + 1).clamp(-4, 4)


def holds(function, x, scales=SCALES):
    if not torch.custom.get_device_properties().has_float64:
        pytest.skip("needs float64")
    compared = 0
    for scale in scales:
        with readback.strict():
            results = function((x * scale).custom())
        wanted = function((x * scale).to(torch.promote_types(x.dtype, torch.float64)))
        for got, exact in zip(
            *(value if isinstance(value, tuple) else [value] for value in (results, wanted)),
            strict=True,
        ):
            if (peak := exact.abs().max().item()) < LARGEST:
                compared += 1
                margin = max(2e-5 * peak, 1e-44)
                torch.testing.assert_close(
                    got.cpu().to(exact.dtype),
                    exact,
                    rtol=0,
                    atol=margin,
                    msg=lambda text, scale=scale: f"at {scale}: {text}",
                )
    assert compared >= len(scales) / 2


REDUCTIONS = {
    "mean": torch.mean,
    "nanmean": torch.nanmean,
    "std": torch.std_mean,
    "var": torch.var,
    "norm": lambda x, dim: linalg.vector_norm(x, 2, dim),
    **{f"{p}-norm": lambda x, dim, p=p: linalg.vector_norm(x, p, dim) for p in (3, -2)},
    "cancelling sum": lambda x, dim: torch.cat([x, -x, x.narrow(dim, 0, 1)], dim).sum(dim),
}


@pytest.mark.kernels
@pytest.mark.parametrize("dim", [0, 1])
def test_both_directions_of_a_reduction(dim):
    holds(lambda x: torch.std_mean(x, dim), spread(18, 20), [8e37, 1e-24])


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions(name):
    for dim in (0, 1):
        holds(lambda x, dim=dim: REDUCTIONS[name](x, dim), spread(140, 270))


def test_long_and_complex_reductions():
    holds(torch.std_mean, spread(150_000))
    holds(lambda x: (x.mean(), x.std(), x.norm()), torch.complex(spread(40), spread(41)[1:]) / 2)


@pytest.mark.parametrize("order", [20, -20])
def test_norms_whose_powers_leave_float64_too(order):
    x = spread(5, 40)
    for scale in (2.0**120, 2.0**-100):
        found = linalg.vector_norm(x.custom() * scale, order, 1) / scale
        torch.testing.assert_close(found.cpu(), linalg.vector_norm(x.double(), order, 1).float())


def test_only_the_outputs_out_of_range_change():
    x = spread(30, 600)
    before = x.custom().std(0)
    x[:, 300] *= 1e30
    after = x.custom().std(0)
    assert (after != before).nonzero().tolist() == [[300]]
    assert after[300].item() == pytest.approx(before[300].item() * 1e30, rel=1e-6)


def test_a_product_that_passes_through_the_subnormals():
    x = torch.tensor([1e-22, 1e-22, 1e30, 1e14, 1e30, 1e30, 1e-30, 1e-30])
    holds(torch.prod, x, [1])


def with_gradient(function):
    def run(x):
        y = function(x.requires_grad_())
        return y.detach(), *torch.autograd.grad(y, x, noise(y.shape, torch.float32, 3).to(y))

    return run


NORMS = {
    "layer": lambda x: functional.layer_norm(x, x.shape[1:], eps=0),
    "rms": lambda x: functional.rms_norm(x, x.shape[1:], eps=0),
    "group": lambda x: functional.group_norm(x, 2, eps=0),
    "batch": lambda x: torch.native_batch_norm(x, None, None, None, None, True, 0, 0)[0],
    "channels last": lambda x: NORMS["batch"](x.contiguous(memory_format=torch.channels_last)),
    "weight": lambda x: torch._weight_norm(x / 16, x.new_ones(3, 1, 1, 1)),
}


@pytest.mark.kernels
@pytest.mark.parametrize("name", NORMS)
def test_norms_and_their_gradients(name):
    holds(with_gradient(NORMS[name]), spread(3, 8, 2, 3), SCALES[:-1])


def test_constant_rows_of_the_largest_values():
    x = torch.full((2, 40), 3e38, device="custom")
    assert not functional.layer_norm(x, (40,)).any()
    assert not functional.batch_norm(x.T, None, None, training=True).any()


def test_sync_batch_norm_statistics():
    x = spread(6, 3) * 1e30
    stats = [torch.batch_norm_stats(half.custom(), 1e-5) for half in x.split(3)]
    mean, invstd = torch.batch_norm_gather_stats(
        x.custom(), *map(torch.stack, zip(*stats, strict=True)), None, None, 0, 1e-5, 3
    )
    std, wanted = torch.std_mean(x.double(), 0, correction=0)
    torch.testing.assert_close((mean.cpu(), 1 / invstd.cpu()), (wanted.float(), std.float()))


LOSSES = {
    "mse": lambda x: functional.mse_loss(x, -x),
    "l1": lambda x: functional.l1_loss(x, x / 2),
    "smooth l1": lambda x: functional.smooth_l1_loss(x, -x),
    "huber": lambda x: functional.huber_loss(x, -x),
    "nll": lambda x: functional.nll_loss(x, torch.arange(len(x), device=x.device) % 4),
    "logits": lambda x: functional.binary_cross_entropy_with_logits(x, torch.zeros_like(x)),
    "cdist": lambda x: torch.cdist(x[:5] / 4, x[5:9] / 8),
}


@pytest.mark.parametrize("name", LOSSES)
def test_losses_and_their_gradients(name):
    holds(with_gradient(LOSSES[name]), spread(200, 4), [8e37, 3e18, 1e-20, 1e-24])
