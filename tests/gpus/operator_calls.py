"""PyTorch's OpInfo database as calls for a GPU on paper: every op, in every dtype."""

import re
from contextlib import suppress
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from custom_gate.suites import _database

_MOST_SAMPLES = 12
_USES_FLOAT64 = re.compile(
    # Their samples ask for it.
    r"(to|c?double|float_power|rand\w*|\S+\.with_dtype) "
    # PyTorch's own formulas have it.
    r"|renorm|pinverse|linalg\.(pinv|matrix_rank|lstsq)"
    # For the range of a total, or the accuracy of an exponent.
    r"|nanmean|nn\.functional\.(nll_loss|\w*cross_entropy)|logspace"
    r"|(masked\.)?(prod|cumprod|logcumsumexp)|linalg\.vander"
).match


def is_all_float32(name):
    return name.endswith(" float32") and not _USES_FLOAT64(name)


def _maker(op, dtype):
    def placed(tensor):
        return tensor.detach().custom().requires_grad_(tensor.requires_grad)

    def call(samples):
        for sample in samples:
            # Refusals, and the effects of reading zeros, are for the gate to judge.
            with suppress(Exception):
                first, rest, named = tree_map_only(torch.Tensor, placed, sample)
                results = tree_leaves(op(first, *rest, **named))
                results = [result for result in results if getattr(result, "requires_grad", False)]
                torch.autograd.backward(results, [torch.empty_like(result) for result in results])

    def make():
        with torch.device("cpu"):
            torch.default_generator.manual_seed(0)
            samples = _database.samples(op, dtype, dtype in op.supported_backward_dtypes("cpu"))
        samples = samples[:: len(samples) // _MOST_SAMPLES + 1]
        named = [
            sample.kwargs | {"device": "custom"} if "device" in sample.kwargs else sample.kwargs
            for sample in samples
        ]
        return partial(
            call,
            [(sample.input, sample.args, by) for sample, by in zip(samples, named, strict=True)],
        )

    return make


def makers():
    return {
        f"{op.full_name} {str(dtype)[6:]}": _maker(op, dtype)
        for op in _database.ops()
        for dtype in sorted(op.supported_dtypes("cpu"), key=str)
    }
