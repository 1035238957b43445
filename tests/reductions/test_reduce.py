import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.linalg import vector_norm

from agreement import agree, noise, shapes, tensors

CLOSE = {"rtol": 1e-5, "atol": 1e-5}


def some_dims(data, shape):
    return data.draw(st.lists(st.sampled_from(range(-len(shape), 0)), min_size=1, unique=True))


def in_float64(function):
    return lambda x: function(x.double()).to(x.dtype)


@given(st.data(), shapes(min_rank=1, max_rank=3), st.booleans())
def test_sum_in_any_layout(data, shape, keepdim):
    dims = some_dims(data, shape)
    agree(lambda x: x.sum(dims, keepdim), data.draw(tensors(shape, torch.int64, True)))


@pytest.mark.kernels
@pytest.mark.parametrize("shape, dim", [((140, 70), 0), ((3, 339), 1)])
def test_sums_along_and_across_rows(shape, dim):
    x = noise(shape, torch.float32).round()
    agree(lambda x: x.sum(dim), x)
    agree(lambda x: x.argmax(1), x)


@pytest.mark.parametrize("dim", [0, 1])
def test_first_extreme_wins_and_nan_beats_it(dim):
    x = noise((140, 70), torch.float32).round()
    x[3, 5] = x[3, 60] = x[139, 5] = math.nan
    agree(lambda x: (x.max(dim), x.argmax(dim, keepdim=True)), x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8])
def test_extremes_of_other_dtypes(dtype):
    agree(lambda x: (x.min(1), x.aminmax(), x.argmin()), noise((3, 70), dtype))


def test_accumulating_dtypes():
    agree(lambda x: (x.sum(), x.sum(dtype=torch.bool), x.count_nonzero()), torch.ones(300) > 0)
    agree(lambda x: x.sum(dtype=torch.int8), torch.full((300,), 1.9))
    assert torch.tensor([1.5, math.nan, 2.5], device="custom").nansum(dtype=torch.int64).item() == 3
    agree(lambda z: (z.prod(1), z.mean(1), z.var(1)), noise((2, 20), torch.complex128) / 3, **CLOSE)


@pytest.mark.parametrize("shape, dim", [((3_000_000,), 0), ((40_000, 70), 0), ((7, 90_000), 1)])
def test_long_sums_stay_accurate(shape, dim):
    x = noise(shape, torch.float32).abs()
    for function in (lambda x: x.sum(dim), lambda x: x.mean(dim), lambda x: x.norm(dim=dim)):
        agree(function, x, oracle=in_float64(function), rtol=1e-6, atol=0)
    total = in_float64(lambda x: x.sum(dim))
    agree(lambda x: x.sum(dim), x.bfloat16(), oracle=total, rtol=2**-7, atol=0)


def test_narrow_means_and_norms_do_not_overflow():
    x = torch.full((100_000,), 100.0, dtype=torch.float16)
    agree(lambda x: (x.mean(), vector_norm(x)), x, rtol=1e-3, atol=0)


def test_variance_ignores_a_large_mean():
    x = noise((4, 5000), torch.float32) + 1e6
    agree(lambda x: x.var(1), x, oracle=in_float64(lambda x: x.var(1)), rtol=1e-6, atol=0)
    assert torch.full((1000,), 0.1, device="custom").std().item() == 0


def test_too_few_degrees_of_freedom_warn():
    with pytest.warns(UserWarning, match="degrees of freedom"):
        assert torch.ones(1, device="custom").var().isnan()


@pytest.mark.parametrize("order", [0, 3, -1.5, -math.inf])
def test_vector_norms(order):
    agree(lambda x: vector_norm(x, order, 1), noise((3, 40), torch.float32).round(), **CLOSE)


def test_whole_tensor_forms():
    x = noise((3, 4), torch.float32)
    agree(lambda x: (x.max(), x.min(), (x > 0).any(), (x > 0).all()), x)
    agree(lambda x: (x.equal(x + 0), x.equal(x + 1)), x)
    agree(lambda x: (x.sum(), x.prod(), x.mean(), x.any(), x.all(), x.sum(0)), torch.zeros(0, 3))
    agree(lambda z: (z.any(), z.all()), torch.tensor([0j, 1j]))


def test_out_may_be_part_of_the_input():
    x = noise((200, 4), torch.int64)
    expected, actual = x.sum(0), x.to("custom")
    assert torch.sum(actual, 0, out=actual[0]).cpu().equal(expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:0].max(),
        lambda x: x[:0].argmax(0),
        lambda x: torch.max(x[:0], 0, out=(x[0], x[1].long())),
        lambda x: torch.sum(x, (0, -2), out=x[0]),
        lambda x: torch.mean(x, 2, out=x[0]),
        lambda x: torch.argmax(x, 0, out=x[0]),
        lambda x: x.long().var(),
        lambda x: vector_norm(x[:0], -1, 0, out=x[0]),
    ],
)
def test_bad_calls_write_nothing(function):
    agree(function, noise((3, 4), torch.float32), raises=True)


def test_the_gradient_of_no_distances_has_the_operands_shape():
    def gradient(x, y):
        distances = torch.cdist(x, y, 3)
        return torch.ops.aten._cdist_backward(distances, x, y, 3, distances)

    agree(gradient, noise((5, 3), torch.float32), torch.ones(2, 0, 3))


@pytest.mark.parametrize("p", [2, 3.5])
def test_distances_and_their_gradients(p):
    def distances(x, y):
        result = torch.cdist(x.requires_grad_(), y, p).sum() + torch.pdist(x, p).square().sum()
        return result, torch.autograd.grad(result, x)

    agree(
        distances,
        noise((5, 3), torch.float32),
        noise((4, 3), torch.float32, 1),
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.kernels
@pytest.mark.large
@pytest.mark.parametrize("width", [2, 7, 15])
def test_one_output_over_many_short_rows(width):
    x = noise((70_001 // width, width + 1), torch.int64)
    agree(lambda x: (x[:, 1:].sum(), x[:, 1:].amax(), x.float()[:, 1:].sum(), x[:, 1:].argmin()), x)
