"""Operands that the tests of several families share."""

import math

import pytest
import torch

from agreement import noise

LAYOUTS = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
EDGES = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-42, -1.0, 1.0, 2.5, -90, 3e38])


def image(*shape, layout=torch.contiguous_format, dtype=torch.float32):
    return noise(shape, dtype).contiguous(memory_format=layout)


def with_gradients(function):
    """The results, their memory formats, and the gradients of the first."""

    def run(*operands):
        results = function(*(operand.requires_grad_() for operand in operands))
        results = results if isinstance(results, tuple) else (results,)
        cotangent = torch.empty_like(results[0]).copy_(noise(results[0].shape, torch.float32, 5))
        gradients = torch.autograd.grad(results[0], operands, cotangent)
        return results, gradients, results[0].is_contiguous(), gradients[0].is_contiguous()

    return run


def with_ties(shape, dtype=torch.float32):
    x = noise(shape, torch.float32).round()
    if dtype.is_floating_point:
        x.view(-1)[1::13], x.view(-1)[2::17], x.view(-1)[3::19] = math.nan, -math.inf, math.inf
    return x.to(dtype)
