import pytest
import torch
import torch.nn.functional as F

from agreement import agree, noise
from samples import LAYOUTS, image, with_gradients

aten = torch.ops.aten
CLOSE = {"rtol": 2e-5, "atol": 2e-5}


@pytest.mark.kernels
@LAYOUTS
def test_batch_norm(layout):
    def run(x, weight, bias, mean, var, gradient):
        out, *saved = torch.native_batch_norm(x, weight, bias, mean, var, True, 0.3, 1e-5)
        arguments = (gradient, x, weight, mean, var, *saved, True, 1e-5, [True] * 3)
        return out, saved, aten.native_batch_norm_backward(*arguments), out.stride()

    x = image(2, 9, 8, 9, layout=layout)
    vectors = [noise((9,), torch.float32, seed).abs() for seed in range(4)]
    agree(run, x, *vectors, x.flip(0, 1), rtol=1e-4, atol=1e-4)


@LAYOUTS
def test_batch_norm_is_accurate_far_from_zero(layout):
    x = image(4, 8, 70, 70, layout=layout) + 1e4

    def statistics(x):
        return torch.batch_norm_update_stats(x, None, None, 0.1)

    def in_float64(x):
        return [statistic.float() for statistic in statistics(x.double())]

    agree(statistics, x, oracle=in_float64, rtol=1e-6, atol=0)


def test_batch_norm_takes_float32_vectors_with_narrow_activations():
    vectors = [noise((4,), torch.float32, seed).abs() for seed in range(4)]
    x = image(3, 4, 5, 5, dtype=torch.bfloat16)
    agree(
        lambda *all: torch.native_batch_norm(*all, True, 0.1, 1e-5),
        x,
        *vectors,
        rtol=8e-3,
        atol=1e-5,
    )


def test_batch_norm_in_evaluation():
    def run(x, weight, bias):
        mean, var = (noise((4,), torch.float32, seed).abs().to(x.device) for seed in (1, 2))
        return F.batch_norm(x, mean, var, weight, bias)

    x, vector = image(3, 4, 5, 5), image(4).abs()
    agree(with_gradients(run), x, vector, vector, **CLOSE)
    agree(lambda x, v: aten._batch_norm_no_update(x, v, v, v, v, 0.1, 1e-5), x, vector, **CLOSE)


def test_short_batch_norm_vectors_are_refused():
    x, short = torch.ones(2, 3, 4, device="custom"), torch.ones(2, device="custom")
    with pytest.raises(RuntimeError, match="weight should contain 3 elements not 2"):
        torch.native_batch_norm(x, short, None, None, None, True, 0.1, 1e-5)


def test_the_stages_of_sync_batch_norm_make_batch_norm():
    def whole(x, gradient, weight, bias, mean, var):
        out, *saved = torch.native_batch_norm(x, weight, bias, mean, var, True, 0.3, 1e-5)
        arguments = (gradient, x, weight, mean, var, *saved, True, 1e-5, [True] * 3)
        return out, *aten.native_batch_norm_backward(*arguments)

    def in_stages(x, gradient, weight, bias, mean, var):
        shares = x.split([2, 3])
        counts = torch.tensor([share[:, 0].numel() for share in shares], device=x.device)
        rows = map(
            torch.stack,
            zip(*(torch.batch_norm_stats(share, 1e-5) for share in shares), strict=True),
        )
        joint = torch.batch_norm_gather_stats_with_counts(x, *rows, mean, var, 0.3, 1e-5, counts)
        sums = torch.batch_norm_backward_reduce(gradient, x, *joint, weight, True, True, True)
        of_input = torch.batch_norm_backward_elemt(gradient, x, *joint, weight, *sums[:2], counts)
        return torch.batch_norm_elemt(x, weight, bias, *joint, 1e-5), of_input, *sums[2:]

    x = image(5, 4, 3, 6)
    vectors = [noise((4,), torch.float32, seed).abs() for seed in range(4)]
    agree(in_stages, x, x.flip(0), *vectors, oracle=whole, **CLOSE)
