"""Random ops, from Inductor's seeds, with the range and precision of the eager kernels.

Inductor's own pass draws every dtype in float32 and then rounds, which can give 1.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._inductor import config, inductor_prims
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_custom._inductor.decompositions.reductions import widened
from torch_custom._inductor.decompositions.registry import register_decomposition
from torch_custom.ops.core.dtypes import FLOATS
from torch_custom.ops.random.fills import exact_digits

aten = torch.ops.aten
_DIGITS = exact_digits(torch.float64)


def _unless_eager(function: Callable[..., Any]) -> Callable[..., Any]:
    def decompose(*args: Any, generator: Any = None, **kwargs: Any) -> Any:
        is_eager = config.fallback_random or generator is not None
        return NotImplemented if is_eager else function(*args, **kwargs)

    return decompose


def _uniform(size: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    seed = inductor_prims.seed(device)
    if dtype == torch.float64:
        return inductor_prims.randint(0, 2**_DIGITS, size, seed).double() * 2.0**-_DIGITS
    drawn = inductor_prims.random(size, seed, "rand").to(dtype)
    return drawn if dtype == torch.float32 else torch.where(drawn < 1, drawn, 0)


def _normal(size: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    if dtype != torch.float64:
        return inductor_prims.random(size, inductor_prims.seed(device), "randn").to(dtype)
    radius = (-2 * torch.log1p(-_uniform(size, dtype, device))).sqrt()  # Box and Muller's method
    return radius * torch.cos(2 * torch.pi * _uniform(size, dtype, device))


def _floats(
    draw: Callable[..., Tensor], size: Sequence[int], *, dtype: Any = None, device: Any, **_: Any
) -> Any:
    dtype = dtype or torch.get_default_dtype()
    return draw(size, dtype, device) if dtype in FLOATS else NotImplemented


register_decomposition(aten.rand.default, aten.rand.generator)(
    _unless_eager(partial(_floats, _uniform))
)
register_decomposition(aten.randn.default, aten.randn.generator)(
    _unless_eager(partial(_floats, _normal))
)


@register_decomposition(aten.randint.low)
@_unless_eager
def _integers(
    low: int, high: int, size: Sequence[int], *, dtype: Any = None, device: Any, **_: Any
) -> Any:
    """The eager kernel refuses a range that is empty or too wide, or fits it to a float."""
    dtype = dtype or torch.int64
    if dtype in FLOATS:
        least, most = -(2 ** exact_digits(dtype)), 2 ** exact_digits(dtype)
    elif dtype == torch.bool:
        least, most = 0, 1
    elif dtype.is_floating_point or dtype.is_complex:
        return NotImplemented
    else:
        least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    limits = [] if dtype == torch.int64 else [least <= low, high - 1 <= most]
    if not all(map(statically_known_true, [low < high, *limits])):
        return NotImplemented
    return inductor_prims.randint(low, high, size, inductor_prims.seed(device)).to(dtype)


@register_decomposition(aten.exponential.default)
@_unless_eager
def _exponential(self: Tensor, rate: float = 1) -> Any:
    """A draw is neither zero nor infinite."""
    if self.dtype not in FLOATS or not 0 < rate < torch.inf:
        return NotImplemented
    drawn, limits = torch.rand_like(widened(self)), torch.finfo(self.dtype)
    above_zero = drawn.clamp_min(torch.finfo(drawn.dtype).eps / 4)
    least = limits.smallest_normal * limits.eps
    return (-torch.log1p(-above_zero) / rate).clamp_min(least).to(self.dtype)


@register_decomposition(aten.native_dropout.default)
@_unless_eager
def _dropout(input: Tensor, p: float, train: bool | None) -> Any:
    """A draw in a narrow dtype would round the probability."""
    if train is False or input.dtype not in FLOATS or not 0 <= p < 1:
        return NotImplemented
    mask = torch.rand_like(input, dtype=torch.float32) >= p
    return mask * input * (1 / (1 - p)), mask


@register_decomposition(aten.bernoulli.p)
@_unless_eager
def _bernoulli(self: Tensor, p: float) -> Any:
    if not 0 <= p <= 1:
        return NotImplemented
    return (torch.rand_like(self, dtype=torch.float32) < p).to(self.dtype)
