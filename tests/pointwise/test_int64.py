"""Casts and divisions that a CPU device spells out in floating point, at the values where that could round."""

import math

import pytest
import torch

from agreement import INTEGERS, WHOLE_FLOATS, agree

pytestmark = pytest.mark.kernels


def edges(dtype, every=1):
    """Beside each power of two, and beside the ties of float32 and float64 there."""
    limits = torch.iinfo(dtype)
    steps = {0, 1, -1}
    near = {
        sign * (2**bits + (2**bits >> digits) * odd + step)
        for bits in range(0, limits.bits, every)
        for digits, odd in ((64, 0), (24, 1), (24, 3), (53, 1))
        for step in steps
        for sign in (1, -1)
    }
    inside = {value for value in near if limits.min <= value <= limits.max}
    return torch.tensor(sorted({limits.min, limits.max, *inside}), dtype=dtype)


@pytest.mark.parametrize("dtype", [*WHOLE_FLOATS, torch.complex64])
def test_int64_is_rounded_once(dtype):
    agree(lambda x: x.to(dtype), edges(torch.int64), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", WHOLE_FLOATS)
def test_floats_are_truncated_to_int64(dtype):
    x = edges(torch.int64).to(dtype)
    fractions = torch.tensor([0.0, -0.0, 1e-40, 0.5, -0.999, 1.5, -2.5, math.pi], dtype=dtype)
    agree(lambda x: x.long(), torch.cat([x[x < 2.0**63], fractions]))


@pytest.mark.large
@pytest.mark.parametrize("dtype", INTEGERS)
def test_quotients_and_remainders_are_exact(dtype):
    generator, limits = torch.Generator().manual_seed(0), torch.iinfo(dtype)
    drawn = torch.randint(limits.min, limits.max, (200,), dtype=dtype, generator=generator)
    drawn >>= torch.randint(limits.bits, (200,), dtype=dtype, generator=generator)
    values = torch.cat([edges(dtype, 3), drawn])
    a, b = torch.cartesian_prod(values, values[values != 0]).T
    a = torch.where((a == limits.min) & (b == -1), a + 1, a)  # which traps on the CPU
    multiples = a - a.fmod(b)
    for dividend in (a, multiples, multiples - multiples.sign()):
        agree(lambda a, b: (a.div(b, rounding_mode="trunc"), a // b, a.fmod(b), a % b), dividend, b)
