import pytest
import torch

from agreement import agree, noise
from samples import EDGES


@pytest.mark.kernels
def test_positions_follow_any_layout():
    x = noise((3, 18, 5), torch.float32)
    agree(lambda x: (x.mT.tril(-1), x.flip(0, 2)), x)
    agree(lambda x: torch.arange(3, 57, 3, out=x[1, :, 2]), x)


def test_ranges_end_exactly():
    assert (
        torch.linspace(0.1, 0.7, 1001, device="custom")[[0, -1]]
        .cpu()
        .equal(torch.tensor([0.1, 0.7]))
    )
    assert torch.arange(2**53, 2**53 + 3, device="custom").tolist() == [2**53 + n for n in range(3)]


@pytest.mark.parametrize(
    "indices, offset", [(torch.tril_indices, -99998), (torch.triu_indices, 99998)]
)
def test_a_small_triangle_of_a_huge_matrix(indices, offset):
    agree(lambda x: indices(10**5, 10**5, offset, device=x.device), EDGES)


@pytest.mark.kernels
@pytest.mark.parametrize("base", [3, 7, 10])
def test_integer_powers_are_exact(base):
    found = torch.logspace(0, 11, 12, base, dtype=torch.int64, device="custom")
    assert found.tolist() == [base**exponent for exponent in range(12)]
