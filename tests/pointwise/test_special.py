"""Special functions against mpmath, since some of the CPU's have only seven digits."""

import math
from functools import partial

import mpmath
import pytest
import torch
from torch import special

from agreement import WHOLE_FLOATS, agree

WAVES = {
    special.bessel_j0: partial(mpmath.besselj, 0),
    special.bessel_j1: partial(mpmath.besselj, 1),
    special.bessel_y0: partial(mpmath.bessely, 0),
    special.bessel_y1: partial(mpmath.bessely, 1),
}
POINTS = torch.cat(
    [torch.logspace(-20, 0, 9), torch.linspace(1.1, 31, 60), torch.logspace(2, 9, 8)]
)


def exact(function, *operands):
    with mpmath.workprec(100):
        points = zip(*(operand.tolist() for operand in operands), strict=True)
        return torch.tensor([float(function(*point)) for point in points], dtype=torch.float64)


def within(found, true, sizes, places):
    return ((found.cpu() - true).abs() <= places * torch.finfo(found.dtype).eps * sizes).all()


@pytest.mark.parametrize("dtype", WHOLE_FLOATS)
@pytest.mark.parametrize("op", WAVES)
def test_bessel_functions(op, dtype):
    x = POINTS.to(dtype)
    true = exact(WAVES[op], x)
    assert within(op(x.custom()), true, true.abs().maximum((x > 0.5) / x.sqrt()), 8)


@pytest.mark.parametrize("dtype", WHOLE_FLOATS)
def test_the_airy_function(dtype):
    x = torch.linspace(-30, 20, 131, dtype=dtype)
    true = exact(mpmath.airyai, x)
    sizes = true.abs().maximum((x < 0) / 3) * (1 + x.abs() ** 1.5)  # as it magnifies x's rounding
    assert within(special.airy_ai(x.custom()), true, sizes, 4)


@pytest.mark.parametrize("op", [*WAVES, special.airy_ai])
def test_poles_signs_and_infinities(op):
    x = torch.tensor([0, -0.0, -1, -7, 200, math.inf, -math.inf, math.nan])
    agree(op, x, rtol=1e-4, atol=1e-6)


def test_the_upper_gamma_function_of_a_small_shape_does_not_cancel():
    dtype = WHOLE_FLOATS[-1]
    a, x = torch.cartesian_prod(torch.logspace(-9, 1, 9), torch.logspace(-3, 1, 9)).to(dtype).T
    true = exact(lambda a, x: mpmath.gammainc(a, x, regularized=True), a, x)
    assert within(torch.igammac(a.custom(), x.custom()), true, true, 32)
