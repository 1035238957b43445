"""Work that the gpu schedule splits among groups on a device of many units."""

import math

import pytest
import torch
from torch.nn import functional as F

from agreement import agree, noise
from custom_backend.kernels.core import lines
from custom_backend.kernels.linalg import team
from custom_backend.kernels.normalization import batch_norm
from custom_backend.runtime import schedule
from samples import with_ties
from torch_custom import readback

CLOSE = {"rtol": 2e-5, "atol": 2e-5}
pytestmark = pytest.mark.kernels


@pytest.fixture(params=[32, pytest.param(256, marks=pytest.mark.large)])
def group(request, large_gpu, monkeypatch):
    """Rows of eight elements for each item of a group are then split."""
    sizes = large_gpu.schedule.sizes._replace(group=request.param)
    monkeypatch.setattr(large_gpu, "schedule", large_gpu.schedule._replace(sizes=sizes))
    monkeypatch.setattr(lines, "_LONGEST_SHARE", 8)
    return request.param


def with_gradient(function):
    def run(x, *others):
        result = function(x := x.detach().requires_grad_(), *others)
        return result, torch.autograd.grad(result, x, x.detach().flip(-1))

    return run


def launches_of(function, *tensors):
    placed = [tensor.custom() for tensor in tensors]
    with readback.track() as seen:
        function(*placed)
    return seen.launches


def test_softmax(group):
    x = noise((2, 13 * group + 5), torch.float32)
    agree(with_gradient(lambda x: x.log_softmax(1)), x, **CLOSE)
    assert launches_of(lambda x: x.log_softmax(1), x) == 3


@pytest.mark.large
def test_softmax_of_special_values_and_of_long_columns(group):
    x = noise((5, 13 * group + 5), torch.float32)
    x[0], x[1, :-1], x[2, -3], x[3, 40] = -math.inf, -math.inf, math.inf, math.nan
    agree(lambda x: torch._safe_softmax(x, 1), x, **CLOSE)
    agree(lambda x: torch._safe_softmax(x, 0), x.repeat(4, 1).T.contiguous(), **CLOSE)


def test_group_norm(group):
    x, weight = noise((1, 6, 4 * group + 3), torch.float32) + 3, noise((6,), torch.float32, 1)
    agree(with_gradient(lambda x, w: F.group_norm(x, 2, w, w)), x, weight, **CLOSE)
    assert launches_of(lambda x, w: F.group_norm(x, 2, w, w), x, weight) == 3


@pytest.mark.large
def test_rms_norm_whose_squares_overflow(group):
    x = noise((2, 13 * group + 5), torch.float32) * torch.tensor([[1], [1e30]])

    def norm(x):
        return F.rms_norm(x, x.shape[1:], eps=1e-6)

    agree(norm, x, oracle=lambda x: norm(x.double()).float(), **CLOSE)


def test_batch_norm_of_many_parts(group, monkeypatch):
    def run(x):
        ones = x.new_ones(8)
        return F.batch_norm(x, ones * 0, ones.clone(), ones, ones, training=True)

    monkeypatch.setattr(batch_norm, "_SPLIT_ACROSS_CHANNELS", 2)
    agree(with_gradient(run), noise((2 * group + 7, 8), torch.float32) + 3, **CLOSE)


def test_multinomial_draws_what_the_cpu_schedule_does(group, large_gpu, monkeypatch):
    weights = noise((2, 13 * group + 5), torch.float32).clamp(min=0).custom()

    def drawn():
        torch.manual_seed(5)
        return weights.multinomial(300, True).cpu()

    found = drawn()
    with pytest.raises(RuntimeError, match="element < 0"):
        F.pad(weights, (0, 1), value=-1).multinomial(2, True)
    monkeypatch.setenv("TORCH_CUSTOM_SCHEDULE", "cpu")
    monkeypatch.setattr(large_gpu, "schedule", schedule.choose(large_gpu.info))
    assert torch.equal(found, drawn())


@pytest.mark.large
@pytest.mark.parametrize("length, k", [(513, 256), (1030, 1), (20_003, 50), (3000, 257)])
def test_topk_keeps_the_first_of_each_tile(group, length, k):
    x = with_ties((2, length))
    x[1] = math.nan  # ties with the padding
    for largest in (True, False):
        agree(
            lambda x, largest=largest: list(x.topk(k, largest=largest)),
            x,
            oracle=lambda x, down=largest: [
                result[:, :k] for result in x.sort(stable=True, descending=down)
            ],
        )
    assert launches_of(lambda x: x.topk(k), x) <= 5


def test_a_scatter_whose_groups_hold_one_digit(group):
    index = (torch.arange(9 * group) // (2 * group)).flip(0) * 7
    values = noise(index.shape, torch.float32)
    agree(lambda x, i, v: x.index_add_(0, i, v), torch.zeros(30), index, values)


@pytest.mark.parametrize("group", [32], indirect=True)
def test_a_matrix_is_scaled_and_its_vectors_arranged(group, monkeypatch):
    monkeypatch.setitem(team.BLOCKING, "gpu", team.BLOCKING["gpu"]._replace(unblocked=16))
    a = noise((math.isqrt(8 * group) + 1,) * 2, torch.float32)
    a = (a + a.T) * 1e25
    values, vectors = (result.cpu().double() for result in torch.linalg.eigh(a.tril().custom()))
    torch.testing.assert_close(
        values, torch.linalg.eigvalsh(a.double()), rtol=0, atol=1e-5 * values[-1]
    )
    torch.testing.assert_close(
        vectors * values @ vectors.T, a.double(), rtol=0, atol=1e-5 * values[-1]
    )
