"""Rules for ops that treat all elements alike: ufuncs, casts, simple losses, factories and random draws."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo

from custom_gate.comparing.operands import map_tensors, tensors_in
from custom_gate.suites._database import Sample, samples
from custom_gate.suites.large.rules import (
    IMAGES,
    LARGE,
    SHORT_ROWS,
    SQUARE,
    Make,
    calls,
    channels_last,
    mask,
    rule,
    sample,
    strided,
    transposed,
)

_Layout = Callable[[Tensor], Tensor]


def _arguments(small: Sample) -> tuple[Any, ...]:
    return small.input, small.args, small.kwargs


def _template(make: Make) -> Sample:
    """The entry's own sample with the most values in tensors of one shape."""

    def values_in(small: Sample) -> int:
        tensors = [tensor for tensor in tensors_in(_arguments(small)) if tensor.dim()]
        is_uniform = len({tensor.shape for tensor in tensors}) == 1
        return sum(tensor.numel() for tensor in tensors) if is_uniform else 0

    return max(samples(make.op, make.dtype, make.requires_grad), key=values_in)


def _like(small: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Values in the range of `small`, and so in the op's domain. Integers and labels are its own."""
    values = small.detach().flatten()
    if values.is_floating_point() and len(values.float().unique()) > 2:
        low, high = values.float().aminmax()
        large = torch.empty(shape).uniform_(float(low), float(high)).to(small.dtype)
    else:
        large = values[torch.randint(len(values), shape)]
    return large.requires_grad_(small.requires_grad)


def _grown(
    small: Sample,
    shape: tuple[int, ...],
    layout: _Layout = Tensor.contiguous,
    others: tuple[int, ...] | None = None,
) -> Sample:
    """The first tensor gets `shape` and `layout`. The rest are contiguous, in the shape `others`."""

    def grow(tensor: Tensor) -> Tensor:
        if tensor is small.input:
            return layout(_like(tensor, shape))
        return _like(tensor, others or shape) if tensor.dim() else tensor

    first, args, kwargs = map_tensors(grow, _arguments(small))
    kwargs.pop("memory_format", None)  # it may suit only the small shape
    return sample(first, *args, **kwargs)


@rule(
    """addcmul addcdiv clamp lerp where logaddexp2 masked.logaddexp clone contiguous
    zero_ zeros_like ones_like full_like empty_like alias_copy resolve_conj resolve_neg
    native_dropout_backward F.gelu F.hardswish F.leaky_relu F.feature_alpha_dropout.without_train
    F.mse_loss F.l1_loss F.smooth_l1_loss F.huber_loss F.soft_margin_loss F.binary_cross_entropy
    F.binary_cross_entropy_with_logits F.margin_ranking_loss F.hinge_embedding_loss F.kl_div
    F.poisson_nll_loss F.gaussian_nll_loss F.multilabel_soft_margin_loss dist""",
    classes=(UnaryUfuncInfo,),
)
def _same_shapes(make: Make) -> Iterator[Sample]:
    small = _template(make)
    yield _grown(small, LARGE)
    yield _grown(small, SHORT_ROWS, strided)
    yield _grown(small, IMAGES, channels_last)


@rule(classes=(BinaryUfuncInfo,))
def _broadcasting(make: Make) -> Iterator[Sample]:
    small = _template(make)
    yield _grown(small, LARGE)
    yield _grown(small, SHORT_ROWS, strided, others=SHORT_ROWS[1:])
    yield _grown(small, IMAGES, channels_last, others=(IMAGES[1], 1, 1))
    yield _grown(small, SQUARE, transposed)


@rule(
    """cauchy exponential geometric log_normal normal uniform bernoulli rand_like randn_like
    randint_like F.rrelu"""
)
def _random(make: Make) -> Iterator[Sample]:
    """One shape, since a random case is run dozens of times."""
    yield _grown(_template(make), SQUARE)


def _factory(make: Make, *args: Any, **kwargs: Any) -> list[Sample]:
    return [sample(*args, **kwargs, dtype=make.dtype, device="cpu")]


def _window(make: Make) -> list[Sample]:
    settings = samples(make.op, make.dtype)[-1].kwargs
    return [sample(1_000_003, **settings | {"requires_grad": False})]


def _compared(make: Make) -> list[Sample]:
    values = make.constant(*LARGE)
    last_differs = values.clone()
    last_differs[-1, -1] += 8
    return [sample(values, values.clone()), sample(values, last_differs)]


def _dropout(*shape: int, make: Make) -> list[Sample]:
    return [sample(make(*shape), p=0.3, training=True)]


_WINDOWS = """hamming hann bartlett blackman cosine exponential gaussian kaiser general_cosine
    general_hamming nuttall"""

calls(
    {
        "F.prelu": lambda make: [
            sample(make(*IMAGES), make(IMAGES[1])),
            sample(channels_last(make(*IMAGES)), make(1)),
        ],
        "to": lambda make: [
            sample(make(*LARGE), torch.float16),
            sample(make(*IMAGES), memory_format=torch.channels_last),
            sample(channels_last(make(*IMAGES)), memory_format=torch.contiguous_format, copy=True),
        ],
        "equal allclose": _compared,
        "masked_fill": lambda make: [
            sample(make(*LARGE), mask(*LARGE), 3),
            sample(strided(make(*SHORT_ROWS)), mask(SHORT_ROWS[0], 1), 3),
            sample(channels_last(make(*IMAGES)), mask(*IMAGES[2:]), 3),
        ],
        "F.dropout F.alpha_dropout": lambda make: _dropout(*SQUARE, make=make),
        "F.dropout2d F.feature_alpha_dropout": lambda make: _dropout(*IMAGES, make=make),
        "F.dropout3d": lambda make: _dropout(8, 48, 9, 15, 17, make=make),
        "multinomial": lambda make: [
            sample(make.constant(64, 15_013, low=0, high=1), 5, replacement=replacement)
            for replacement in (True, False)
        ],
        "zeros ones empty": lambda make: _factory(make, LARGE),
        "randn": lambda make: _factory(make, SQUARE),
        "randint": lambda make: _factory(make, 100, SQUARE),
        "full": lambda make: _factory(make, LARGE, 3),
        "empty_strided": lambda make: _factory(make, LARGE, (1, LARGE[0])),
        "empty_permuted": lambda make: _factory(make, IMAGES, (0, 2, 3, 1)),
        "eye": lambda make: _factory(make, *LARGE),
        "arange": lambda make: _factory(make, -5, 6_600_000, 3),
        "linspace logspace": lambda make: _factory(make, -2, 3, 2_200_003),
        "linspace.tensor_overload logspace.tensor_overload": lambda make: _factory(
            make, torch.tensor(-2.0), torch.tensor(3.0), 2_200_003
        ),
        "tril_indices triu_indices": lambda make: _factory(make, *SQUARE),
        "new_zeros new_ones new_empty": lambda make: [sample(make.constant(3), LARGE)],
        "new_full": lambda make: [sample(make.constant(3), LARGE, 3)],
        "new_empty_strided": lambda make: [sample(make.constant(3), LARGE, (1, LARGE[0]))],
        " ".join(f"signal.windows.{name}" for name in _WINDOWS.split()): _window,
    }
)
