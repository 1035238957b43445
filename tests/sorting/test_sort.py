import math

import pytest
import torch

from agreement import agree, noise, same_error
from samples import with_ties


def first_of_stable_sort(k, descending):
    return lambda x: [result[..., :k] for result in x.sort(stable=True, descending=descending)]


@pytest.mark.kernels
@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("shape", [(7, 20), (2, 1100), (1,), ()])
def test_sort_is_stable(shape, descending):
    agree(lambda x: x.sort(stable=True, descending=descending), with_ties(shape))


@pytest.mark.kernels
@pytest.mark.parametrize("shape, k", [((9, 8), 2), ((2, 1100), 5), ((1, 1500), 600)])
def test_topk_keeps_ties_in_order(shape, k):
    agree(lambda x: list(x.topk(k)), with_ties(shape), oracle=first_of_stable_sort(k, True))


def test_topk_of_rising_values():
    agree(lambda x: (x.topk(50), x.topk(7, largest=False)), torch.arange(50_000.0))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int8])
def test_sort_of_other_dtypes(dtype):
    agree(lambda x: x.sort(stable=True, dim=0), with_ties((300, 3), dtype))


def test_sort_of_the_whole_integer_range():
    x = noise((500,), torch.int64) * 2**56 + noise((500,), torch.int64, 1)
    x[:2] = torch.tensor([2**63 - 1, -(2**63)])
    agree(lambda x: x.sort(stable=True, descending=True), x)


def test_sort_into_its_input():
    agree(
        lambda x, ids: torch.sort(x, stable=True, out=(x, ids)),
        with_ties((300,)),
        torch.arange(300),
    )


def test_order_statistics():
    x = with_ties((12, 9))
    agree(lambda x: (x.median(1), x.nanmedian(1), x.median(), x.nanmedian()), x + 0)
    agree(lambda x: x.nanmedian(0).values, torch.full((5,), math.nan))
    agree(lambda x: x.kthvalue(3, 0, keepdim=True), noise((12, 9), torch.float32))
    agree(lambda x: x.mode(1), noise((12, 9), torch.int64) % 4)


def test_unique():
    both = {"return_inverse": True, "return_counts": True}
    x = noise((40, 5), torch.int64) % 2
    for dim in (None, 0, 1):
        agree(
            lambda x, dim=dim: (x.unique(dim=dim, **both), x.unique_consecutive(dim=dim, **both)), x
        )
    agree(lambda x: x.unique(**both), x[:0])


@pytest.mark.parametrize("right", [False, pytest.param(True, marks=pytest.mark.kernels)])
def test_searchsorted(right):
    sequence, values = with_ties((3, 30)).sort().values, with_ties((3, 100))
    agree(
        lambda sequence, values: torch.searchsorted(sequence, values, right=right), sequence, values
    )


def test_a_number_is_promoted_as_on_the_cpu():
    agree(
        lambda x: (torch.searchsorted(x, 1000), torch.bucketize(2.5, x)),
        torch.arange(5).to(torch.int8),
    )


@pytest.mark.parametrize("members", [0, 3, 2000])
@pytest.mark.parametrize("invert", [False, True])
def test_isin(members, invert):
    def oracle(x, y):
        return (x.unsqueeze(-1) == y).any(-1) != invert

    x, y = with_ties((30, 10)) / 2, with_ties((members,))
    agree(lambda x, y: torch.isin(x, y, invert=invert), x, y, oracle=oracle)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x - 1).bincount(),
        lambda x: x.topk(4),
        lambda x: x.kthvalue(0),
        lambda x: x[:0].median(0),
        lambda x: x.repeat_interleave(x - 1),
        lambda x: x.repeat_interleave(x, output_size=9),
        lambda x: torch.searchsorted(x, x, sorter=x + 1),
        lambda x: (x / 0).histc(),
    ],
)
def test_bad_calls(function):
    agree(function, torch.arange(3), raises=True)


def test_negative_ids_are_named():
    assert "non-negative" in same_error(torch.bincount, torch.tensor([3, -2]))


@pytest.mark.kernels
@pytest.mark.parametrize("length", [0, 1, 2, 7, 8, 9])
def test_searches_probe_as_the_cpus_do_even_in_an_unsorted_line(length):
    line, values = noise((length,), torch.float32).round(), noise((70,), torch.float32, 1).round()
    values[5] = math.nan
    agree(
        lambda *pair: [torch.searchsorted(*pair, right=right) for right in (False, True)],
        line,
        values,
    )
