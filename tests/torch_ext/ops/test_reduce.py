import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from agreement import INTEGERS, REALS, agree, noise, shapes, tensors

pytestmark = pytest.mark.kernels


def some_dims(data, shape):
    return data.draw(st.lists(st.sampled_from(range(-len(shape), 0)), min_size=1, unique=True))


@given(
    st.data(),
    shapes(min_rank=1),
    st.sampled_from([*INTEGERS, torch.bool, torch.float64, torch.complex128]),
    st.booleans(),
)
def test_sum(data, shape, dtype, keepdim):
    dims = some_dims(data, shape)
    tolerance = {"rtol": 1e-12, "atol": 1e-12} if dtype in (torch.float64, torch.complex128) else {}
    agree(lambda x: x.sum(dims, keepdim), data.draw(tensors(shape, dtype, True)), **tolerance)


@given(
    st.data(),
    shapes(min_rank=1, empty=False),
    st.sampled_from(REALS),
    st.sampled_from([torch.amax, torch.amin, torch.any, torch.all]),
)
def test_extremes_and_truth(data, shape, dtype, op):
    dims = some_dims(data, shape)
    agree(lambda x: op(x, dims), data.draw(tensors(shape, dtype, True)))


@pytest.mark.large
@pytest.mark.parametrize("shape, dim", [((3_000_000,), 0), ((40_000, 70), 0), ((7, 90_000), 1)])
def test_long_sums_stay_accurate(shape, dim):
    x = noise(shape, torch.float32).abs()
    agree(lambda x: x.sum(dim), x, oracle=lambda x: x.double().sum(dim).float(), rtol=1e-6, atol=0)
    agree(
        lambda x: x.sum(dim),
        x.bfloat16(),
        oracle=lambda x: x.double().sum(dim).bfloat16(),
        rtol=2**-7,
        atol=0,
    )


def test_whole_tensor_forms():
    x = noise((3, 4), torch.float32)
    agree(
        lambda x: (x.max(), x.min(), (x > 0).any(), (x > 0).all(), x.equal(x + 0), x.equal(x + 1)),
        x,
    )
    agree(lambda x: (x.max(), x.amin(0)), x.masked_fill(x > 3, torch.nan))
    agree(lambda x: (x.sum(), x.any(), x.all()), torch.zeros(0, 3))
    agree(lambda z: (z.any(), z.all()), torch.tensor([0j, 1j]))
    agree(torch.max, torch.zeros(0), raises=True)
    agree(lambda x: torch.sum(x, (0, -2), out=x.new_empty(0)), x, raises=True)
