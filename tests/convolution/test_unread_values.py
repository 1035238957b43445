"""An output is not touched by a value that it never reads."""

import math

import pytest
import torch
from torch.nn import functional

from agreement import agree, noise
from samples import LAYOUTS
from torch_custom import readback

# Channels in and out, groups, kernel size, stride, padding and dilation.
GEOMETRIES = [
    pytest.param((2, 2, 2, 3, 2, 0, 1), marks=pytest.mark.kernels),
    (3, 5, 1, 3, 1, 1, 1),
    (4, 6, 2, (2, 5), (3, 2), 1, (2, 1)),
]


def in_float64(function):
    """There the CPU takes its plain path, whatever the sizes."""
    return lambda *operands: [
        result.float() for result in function(*(x.double() for x in operands))
    ]


@LAYOUTS
@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
@pytest.mark.parametrize("convolve", [functional.conv2d, functional.conv_transpose2d])
def test_a_value_that_is_not_finite_spreads_as_on_the_cpu(convolve, geometry, layout):
    inputs, outputs, groups, size, stride, padding, dilation = geometry
    size = size if isinstance(size, tuple) else (size, size)
    channels = (
        (outputs, inputs // groups)
        if convolve is functional.conv2d
        else (inputs, outputs // groups)
    )

    def forward(x, weight):
        return convolve(x, weight, None, stride, padding, groups=groups, dilation=dilation)

    def run(x, weight, grad):
        y = forward(x.requires_grad_(), weight.requires_grad_())
        return y.detach(), *torch.autograd.grad(y, (x, weight), grad)

    x, weight = noise((2, inputs, 6, 7), torch.float32), noise((*channels, *size), torch.float32, 1)
    operands = [x, weight, noise(forward(x, weight).shape, torch.float32, 2)]
    for which in range(3):
        for corner, value in ((0, math.inf), (-1, math.nan)):
            poisoned = [operand.clone(memory_format=layout) for operand in operands]
            poisoned[which][corner, corner, corner, corner] = value
            agree(run, *poisoned, oracle=in_float64(run), rtol=1e-4, atol=1e-3)


def masked_row(weight):
    weight[:, :, 2] = 0


def small_row(weight):
    weight[:, :, 2] *= 1e-5


def one_zero(weight):
    weight[7, 7, 2, 1] = 0


@LAYOUTS
@pytest.mark.parametrize("mask", [masked_row, small_row, one_zero])
def test_a_small_tap_hides_a_large_input(mask, layout):
    weight, x = noise((32, 32, 3, 3), torch.float32).abs() + 1, torch.full((1, 32, 24, 24), 0.3)
    mask(weight)
    x[0, 7, 11, 11] = x[0, 7, 6, 6] = 1e9

    def run(x, weight):
        return functional.conv2d(x, weight, padding=1), functional.conv_transpose2d(
            x, weight, padding=1
        )

    agree(
        run, x.contiguous(memory_format=layout), weight, oracle=in_float64(run), rtol=1e-5, atol=0
    )


def test_a_large_tap_over_the_padding():
    weight, x = torch.full((32, 32, 3, 3), 0.1), torch.full((1, 32, 24, 24), 0.3)
    weight[:, :, 0] = 1e5
    with readback.strict():
        top = functional.conv2d(x.custom(), weight.custom(), padding=1)[:, :, 0, 1:-1]
    torch.testing.assert_close(top.cpu(), torch.full(top.shape, 0.03 * 6 * 32), rtol=1e-5, atol=0)
