"""Against differences of SciPy's quantile functions, since the CPU's are fits with three digits."""

import pytest
import torch
from scipy import stats
from torch import distributions

from agreement import WHOLE_FLOATS, agree
from torch_custom import readback

QUANTILES = torch.tensor([0.01, 0.2, 0.5, 0.8, 0.999], dtype=torch.float64)
SHAPES = torch.tensor([0.125, 0.75, 1, 3, 40, 900, 2**14], dtype=torch.float64)


def with_slope(quantile_of, shapes):
    step = 1e-4 * shapes
    x, above, below = (torch.from_numpy(quantile_of(shapes + k * step)) for k in (0, 1, -1))
    return x, (above - below) / (2 * step)


def assert_near(op, operands, true, dtype):
    found = op(*(operand.to(dtype).custom() for operand in operands)).cpu().double()
    torch.testing.assert_close(found, true, rtol=2e-5 if dtype == torch.float64 else 2e-3, atol=0)


@pytest.mark.parametrize("dtype", WHOLE_FLOATS)
def test_gamma(dtype):
    shapes, quantiles = torch.cartesian_prod(torch.cat([SHAPES, SHAPES[-1:] ** 2]), QUANTILES).T
    x, slope = with_slope(lambda shapes: stats.gamma.ppf(quantiles, shapes), shapes)
    assert_near(torch._standard_gamma_grad, (shapes, x), slope, dtype)


@pytest.mark.parametrize("dtype", WHOLE_FLOATS)
def test_dirichlet(dtype):
    a, b, quantiles = torch.cartesian_prod(SHAPES[:-1], SHAPES[1:-1], QUANTILES[:-1]).T
    x, slope = with_slope(lambda a: stats.beta.ppf(quantiles, a, b), a)
    assert_near(torch._dirichlet_grad, (x, a, a + b), slope / (1 - x), dtype)


def test_they_mean_what_the_cpus_do():
    shapes, x = torch.tensor([0.5, 2, 9, 3e7]), torch.tensor([0.1, 0.5, 0.7, 0.7501])
    agree(torch._standard_gamma_grad, shapes, 2 * x * shapes, rtol=2e-3, atol=0)
    agree(torch._dirichlet_grad, x, shapes, shapes * 4 / 3, rtol=2e-2, atol=0)


@pytest.mark.parametrize("family", [distributions.Gamma, distributions.Beta])
def test_the_gradient_of_a_samples_mean_is_that_of_the_mean(family):
    torch.manual_seed(0)
    parameters = torch.tensor([1.5, 4.0], device="custom", requires_grad=True)
    with readback.strict():
        distribution = family(*parameters)
        means = distribution.rsample((20_000,)).mean(), distribution.mean
        found, true = (torch.autograd.grad(mean, parameters, retain_graph=True) for mean in means)
    torch.testing.assert_close(found, true, rtol=0.03, atol=0)
