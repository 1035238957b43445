"""Calls whose outcome depends on the version of PyTorch."""

import pytest
import torch
from torch.nn import functional

from agreement import EVERY_DTYPE, follows, noise


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.complex64], ids=str)
@pytest.mark.parametrize("bounds", [(0, 2.5, 1), (0, 4, 1.5), (-0.5, 3, 1.5), (5, 0, -2)])
def test_ranges_of_fractions(bounds, dtype):
    follows(lambda x: torch.arange(*bounds, dtype=dtype, device=x.device), torch.zeros(1))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8], ids=str)
@pytest.mark.parametrize("function", [torch.clamp, functional.hardtanh])
@pytest.mark.parametrize(
    "limits", [(-5, 300), (-300, 5), (300, 400), (-400, -300), (-1.5, 2.5), (-0.5, 2.5), (0, 1e30)]
)
def test_limits_beyond_the_dtype(limits, function, dtype):
    follows(lambda x: function(x, *limits), torch.tensor([0, 1, 100], dtype=dtype))


@pytest.mark.parametrize("dtype", [dtype for dtype in EVERY_DTYPE if dtype.is_complex], ids=str)
def test_casts_through_every_complex_dtype(dtype):
    for other in {
        value for value in vars(torch).values() if getattr(value, "is_complex", 0) is True
    }:
        follows(lambda x, other=other: x.to(other).to(dtype), noise((9,), dtype))
