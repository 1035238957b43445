import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from agreement import FLOATS, HALVES, WHOLE_FLOATS, agree, indices, noise, shapes, tensors

pytestmark = pytest.mark.kernels
widths = st.sampled_from([1, 3, 16, 70, 131])
paddings = st.sampled_from([None, 2, -1])
ROWS = 7


def with_gradients(function):
    def run(*arguments):
        leaves = [
            argument.detach().requires_grad_()
            if argument is not None and argument.is_floating_point()
            else argument
            for argument in arguments
        ]
        result = function(*leaves)
        weights = noise(result.shape, result.dtype, 5).to(result.device)
        wanted = [leaf for leaf in leaves if leaf is not None and leaf.requires_grad]
        return result, torch.autograd.grad(result, wanted, weights)

    return run


@given(
    st.data(), shapes(max_rank=2), widths, st.sampled_from(WHOLE_FLOATS), paddings, st.booleans()
)
def test_embedding_and_its_gradient(data, shape, width, dtype, padding, by_frequency):
    lookup = with_gradients(
        lambda ids, weight: F.embedding(ids, weight, padding, scale_grad_by_freq=by_frequency)
    )
    agree(lookup, data.draw(indices(shape, ROWS)), data.draw(tensors((ROWS, width), dtype)))


@pytest.mark.parametrize("dtype", HALVES)
def test_narrow_embedding_gradients_accumulate_in_float32(dtype):
    weight = torch.zeros(3, 2, dtype=dtype, device="custom", requires_grad=True)
    F.embedding(torch.ones(2560, dtype=torch.int64, device="custom"), weight).sum().backward()
    assert weight.grad.tolist() == [[0, 0], [2560, 2560], [0, 0]]


def bags(data, include_last_offset):
    lengths = torch.tensor([0, *data.draw(st.lists(st.integers(0, 6), min_size=1, max_size=6))])
    ids = data.draw(indices((int(lengths.sum()),), ROWS))
    offsets = lengths.cumsum(0).to(data.draw(st.sampled_from([torch.int64, torch.int32])))
    return ids, offsets if include_last_offset else offsets[:-1]


modes = st.sampled_from(["sum", "mean", "max"])


@given(st.data(), widths, st.sampled_from(FLOATS), modes, paddings, st.booleans())
def test_embedding_bag(data, width, dtype, mode, padding, last):
    def lookup(ids, offsets, weight):
        return F.embedding_bag(
            ids, weight, offsets, mode=mode, padding_idx=padding, include_last_offset=last
        )

    agree(lookup, *bags(data, last), data.draw(tensors((ROWS, width), dtype)))


@given(st.data(), widths, modes, paddings, st.booleans(), st.booleans())
def test_embedding_bag_gradients(data, width, mode, padding, last, is_weighted):
    def lookup(ids, offsets, weight, factors):
        options = {
            "padding_idx": padding,
            "include_last_offset": last,
            "per_sample_weights": factors,
        }
        return F.embedding_bag(ids, weight, offsets, mode=mode, **options)

    ids, offsets = bags(data, last)
    factors = (
        data.draw(tensors(ids.shape, torch.float64)) if is_weighted and mode == "sum" else None
    )
    weight = data.draw(tensors((ROWS, width), torch.float64))
    agree(with_gradients(lookup), ids, offsets, weight, factors, rtol=1e-12, atol=1e-12)


def test_bags_of_equal_length_make_their_offsets_on_the_device():
    agree(F.embedding_bag, torch.tensor([[0, 2], [1, 1], [2, 0]]), noise((3, 4), torch.float32))


def test_bag_gradients_scale_by_each_ids_own_frequency():
    """The CPU gives row 2 a gradient of 0.5 here, which is wrong."""
    weight = torch.zeros(3, 1, device="custom", requires_grad=True)
    ids = torch.tensor([[0, 0, 2]], device="custom")
    F.embedding_bag(ids, weight, mode="sum", scale_grad_by_freq=True).sum().backward()
    assert weight.grad.flatten().tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    "offsets, message",
    [
        ([1, 2], r"offsets\[0\] has to be 0"),
        ([0, 9], "length 4 but got offsets.* of 9"),
        ([0, 3, 1], "must not decrease"),
    ],
)
def test_bad_offsets(offsets, message):
    ids, weight = torch.tensor([0, 1, 2, 1], device="custom"), torch.ones(3, 2, device="custom")
    with pytest.raises(RuntimeError, match=message):
        F.embedding_bag(ids, weight, torch.tensor(offsets, device="custom"))


@pytest.mark.parametrize("mode", ["immediate", "deferred"])
@pytest.mark.parametrize("bad", [-1, 3])
def test_a_bad_id_leaves_the_weight_unlimited(bad, mode):
    weight, ids = torch.ones(3, 4, device="custom"), torch.tensor([0, bad], device="custom")
    with pytest.raises(IndexError), torch.custom.bounds_check(mode):
        torch.nn.functional.embedding(ids, weight, max_norm=0.1)
    assert weight.tolist() == [[1] * 4] * 3


def test_index_put_needs_an_index():
    agree(lambda x: x.index_put([], x[None], accumulate=True), torch.ones(()), raises=True)
