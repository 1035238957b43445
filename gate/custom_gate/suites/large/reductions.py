"""Rules for ops that work along a dimension: reductions, scans, softmax, sorting and transforms."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.testing._internal.opinfo.core import ReductionOpInfo, SpectralFuncInfo

from custom_gate.suites._database import Sample
from custom_gate.suites.large.rules import (
    CUBE,
    IMAGES,
    LARGE,
    LONG_ROWS,
    SHORT_ROWS,
    SQUARE,
    Make,
    Rule,
    calls,
    channels_last,
    indices,
    mask,
    rule,
    sample,
    strided,
)


def _along(make: Make) -> Iterator[tuple[Tensor, int]]:
    """Inputs, each with the dimension to work along."""
    draw = make.near_one if make.op.name.endswith("prod") else make
    yield draw(*LARGE), 1
    yield draw(*SHORT_ROWS), 1
    yield draw(*LONG_ROWS), 1
    yield strided(draw(*SQUARE)), 0
    yield channels_last(draw(*IMAGES)), 2


def _options(make: Make, x: Tensor) -> dict[str, Any]:
    if make.op.name.startswith("masked."):
        return {"mask": mask(*x.shape, share=0.9)}
    if "_safe_softmax" in make.op.name and make.is_integer:
        return {"dtype": torch.float32}
    return {"dtype": torch.float64} if make.op.variant_test_name == "with_dtype" else {}


@rule("var_mean std_mean aminmax median nanmedian", classes=(ReductionOpInfo,))
def _reduction(make: Make) -> Iterator[Sample]:
    for x, dim in _along(make):
        yield sample(x, dim=dim, **_options(make, x))
    yield from _whole(make)


@rule(
    """max.reduction_no_dim min.reduction_no_dim norm.fro std.unbiased var.unbiased
    std_mean.unbiased var_mean.unbiased"""
)
def _whole(make: Make) -> Iterator[Sample]:
    x = (make.near_one if make.op.name.endswith("prod") else make)(*LARGE)
    unbiased = [False] if make.op.variant_test_name == "unbiased" else []
    yield sample(x, *unbiased, **_options(make, x))


@rule(
    """max.reduction_with_dim min.reduction_with_dim logsumexp cumsum cumprod cummax cummin
    logcumsumexp softmax log_softmax F.softmin torch.ops.aten._safe_softmax.default mode
    masked.cumsum masked.cumprod masked.median masked.softmax masked.log_softmax masked.softmin
    masked.logsumexp"""
)
def _with_dim(make: Make) -> Iterator[Sample]:
    for x, dim in _along(make):
        yield sample(x, dim, **_options(make, x))


@rule("sort argsort diff gradient trapz trapezoid cumulative_trapezoid F.normalize")
def _with_named_dim(make: Make) -> Iterator[Sample]:
    for x, dim in _along(make):
        yield sample(x, dim=dim)


@rule("norm masked.norm masked.normalize")
def _norm(make: Make) -> Iterator[Sample]:
    order = float("inf") if make.op.variant_test_name == "inf" else 2.0
    for x, dim in _along(make):
        yield sample(x, order, dim, **_options(make, x))


def _each(
    arguments: Callable[[Make, Tensor, int], tuple[Any, ...]],
) -> Rule:
    return lambda make: [sample(x, *arguments(make, x, dim)) for x, dim in _along(make)]


@rule("linalg.vecdot F.cosine_similarity")
def _pairs(make: Make) -> Iterator[Sample]:
    for x, dim in _along(make):
        yield sample(x, make(*x.shape), dim=dim)


@rule("fft.fftshift fft.ifftshift", classes=(SpectralFuncInfo,))
def _transform(make: Make) -> Iterator[Sample]:
    """Lengths that are powers of two, have small factors, and are prime."""
    if make.op.name.endswith(("2", "n", "shift")):
        yield sample(make(2, 512, 1024), dim=(1, 2))
        yield sample(make(100, 90, 61), dim=(0, 1))
    else:
        yield sample(make(1100, 2048))
        yield sample(make(1000, 401), dim=0)
        yield sample(make(30_011, 16))
        yield sample(make(2, 100_003))


def _unique(make: Make) -> list[Sample]:
    """Few repeats, and many."""
    few, many = (make.leaf(indices(limit, 1_000_003)) for limit in (700_000, 100))
    return [sample(few), sample(many, return_inverse=True, return_counts=True)]


def _searches(make: Make) -> list[Sample]:
    pairs = [(make.constant(size).sort().values, make.constant(*SQUARE)) for size in (31, 100_003)]
    if make.op.name == "bucketize":
        return [sample(values, edges) for edges, values in pairs]
    rows = make.constant(*SQUARE).sort().values, make.constant(SQUARE[0], 301)
    return [sample(*pair) for pair in (*pairs, rows)]


def _spectrum(make: Make) -> list[Sample]:
    real = torch.empty(0, dtype=make.dtype).real.dtype
    return [sample(make(8, 257, 301), 512, window=torch.hann_window(512, dtype=real))]


calls(
    {
        "topk": _each(lambda make, x, dim: (min(50, x.shape[dim] // 3), dim)),
        "kthvalue": _each(lambda make, x, dim: (x.shape[dim] // 3, dim)),
        "quantile nanquantile": _each(lambda make, x, dim: (0.3, dim)),
        "renorm": _each(lambda make, x, dim: (2, dim - 1, 0.5)),
        "_softmax_backward_data": _each(
            lambda make, x, dim: (make.leaf(make(*x.shape).softmax(dim)), dim, make.dtype)
        ),
        "msort": lambda make: [sample(make(*SQUARE)), sample(make(1_000_003))],
        "sum_to_size": lambda make: [
            sample(make(*LARGE), (1, LARGE[1])),
            sample(make(*IMAGES), (1, IMAGES[1], 1, 1)),
            sample(make(*CUBE), (CUBE[0], 1, CUBE[2])),
        ],
        "trace": lambda make: [sample(make(*LARGE))],
        "unique unique_consecutive": _unique,
        "searchsorted bucketize": _searches,
        "isin": lambda make: [
            sample(make.constant(*SQUARE), make.constant(size)) for size in (7, 5003)
        ],
        "histc histogram": lambda make: [sample(make(*LARGE), bins) for bins in (10, 1000)],
        "histogramdd": lambda make: [sample(make(300_007, 3), [5, 6, 7])],
        "stft": lambda make: [
            sample(make(8, 48_000), 400, 160, window=make(400), return_complex=True)
        ],
        "istft": _spectrum,
    }
)
