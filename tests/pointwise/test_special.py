"""Special functions against mpmath, since some of the CPU's have only seven digits."""

import math
from functools import partial

import mpmath
import pytest
import torch
from torch import special

from agreement import WHOLE_FLOATS, agree, assert_same
from custom_backend.runtime import devices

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


def _scaled(function, sign):
    return lambda order, x: function(order, x) * mpmath.exp(sign * abs(x))


POSITIVE = torch.cat(
    [torch.logspace(-30, 0, 31), torch.linspace(1.01, 12, 150), torch.tensor([40.0, 80])]
)
SIGNED = torch.cat([POSITIVE, -POSITIVE[24:-2] - 0.003])
PROBABILITIES = torch.cat([torch.logspace(-37, -1, 73), torch.linspace(0.11, 0.9999, 90)])
FITTED = {
    "erfinv": (mpmath.erfinv, torch.cat([-PROBABILITIES, 1 - torch.logspace(-7, -1, 50)])),
    "ndtri": (lambda p: mpmath.sqrt(2) * mpmath.erfinv(2 * mpmath.mpf(p) - 1), PROBABILITIES[40:]),
    "gammaln": (
        lambda x: mpmath.loggamma(x).real,
        torch.cat([SIGNED, torch.tensor([1e30, 1.000001])]),
    ),
    "digamma": (mpmath.digamma, torch.cat([SIGNED, torch.tensor([3e38])])),
    "i0": (partial(mpmath.besseli, 0), SIGNED),
    "i1": (partial(mpmath.besseli, 1), SIGNED),
    "i0e": (partial(_scaled(mpmath.besseli, -1), 0), torch.cat([SIGNED, torch.tensor([1e9])])),
    "i1e": (partial(_scaled(mpmath.besseli, -1), 1), torch.cat([SIGNED, torch.tensor([1e9])])),
    "modified_bessel_k0": (partial(mpmath.besselk, 0), POSITIVE[::4]),
    "scaled_modified_bessel_k1": (partial(_scaled(mpmath.besselk, 1), 1), POSITIVE[::4]),
}


@pytest.fixture
def fitted():
    if not devices.get(0).has_fast_float64:
        pytest.skip("only a device with fast float64 uses the polynomials")


def test_k1_of_a_subnormal_overflows():
    agree(special.modified_bessel_k1, torch.tensor([1e-40, 1e-38]), rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", FITTED)
def test_fitted_functions_are_right_to_two_ulps(name, fitted):
    function, x = FITTED[name]
    true = exact(function, x)
    assert within(getattr(special, name)(x.custom()), true, true.abs(), 2)


@pytest.mark.parametrize(
    "op", [*(getattr(special, name) for name in FITTED), partial(special.polygamma, 1)]
)
def test_fitted_functions_agree_with_float64_at_poles_and_limits(op, fitted):
    x = torch.tensor([0, -0.0, 1, -1, 2, -2, 0.5, -0.5, 1e-40, 200, math.inf, -math.inf, math.nan])
    wide = op(x.custom().to(WHOLE_FLOATS[-1])).float().cpu()
    assert_same(op(x.custom()), wide, rtol=1e-6, atol=0)


SHAPES = torch.tensor([1e-9, 9e-5, 2e-4, 0.03, 0.5, 1, 2.5, 7, 30, 400])
POINTS_OF_TWO = {
    "gammainc": (partial(mpmath.gammainc, regularized=True), SHAPES, torch.logspace(-4, 2.7, 41)),
    "gammaincc": (partial(mpmath.gammainc, regularized=True), SHAPES, torch.logspace(-4, 2.7, 41)),
    "zeta": (mpmath.zeta, torch.tensor([1.0001, 1.5, 2, 3, 11, 25]), torch.logspace(-1, 3, 21)),
}


@pytest.mark.parametrize("name", POINTS_OF_TWO)
def test_functions_of_two_narrow_arguments_are_right_to_two_ulps(name, fitted):
    function, *axes = POINTS_OF_TWO[name]
    a, x = torch.cartesian_prod(*axes).T
    true = exact((lambda a, x: function(a, 0, x)) if name == "gammainc" else function, a, x)
    found = getattr(special, name)(a.custom(), x.custom())
    assert within(found, true, true.clamp(min=torch.finfo().tiny), 2)


@pytest.mark.parametrize(
    "op",
    [
        special.gammainc,
        special.gammaincc,
        special.zeta,
        lambda _, x: special.polygamma(3, x),
        lambda _, x: special.erfcx(x),
        lambda _, x: special.log_ndtr(x),
    ],
)
def test_lanes_that_finish_apart_agree_with_float64(op, fitted):
    values = [
        0,
        1,
        -1,
        2,
        3,
        0.5,
        -2.5,
        -8.5,
        1e-30,
        24,
        26,
        -40,
        200,
        2e4,
        math.inf,
        -math.inf,
        math.nan,
    ]
    a, x = torch.cartesian_prod(*[torch.tensor(values)] * 2).T.custom()
    wide = op(a.to(WHOLE_FLOATS[-1]), x.to(WHOLE_FLOATS[-1])).float().cpu()
    assert_same(op(a, x), wide, rtol=1e-6, atol=1e-44)


@pytest.mark.parametrize("op", [special.hermite_polynomial_he, special.legendre_polynomial_p])
def test_each_lane_of_a_polynomial_has_its_own_degree(op):
    x, degree = torch.cartesian_prod(torch.linspace(-2, 2, 9), torch.arange(-2.0, 9, 0.5)).T
    agree(op, x, degree, rtol=1e-5, atol=1e-5)
