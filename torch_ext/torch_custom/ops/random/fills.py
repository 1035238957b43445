"""Random ops that fill a tensor from a distribution whose parameters are numbers."""

import math

import torch
from torch import Generator, Tensor

from custom_backend.kernels.random.draw import SamplerSpec
from torch_custom._dispatch.notices import warn
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core import checks
from torch_custom.ops.core.dtypes import FLOATS, REALS, require_dtype
from torch_custom.ops.random._draws import fill_random, probability_threshold, require, unsigned

_UNIFORM = SamplerSpec("uniform", "below(STORED(a + x * c), STORED(b), a)")
_NORMAL = SamplerSpec("normal", "a + b * x")
_LOG_NORMAL = SamplerSpec("normal", "exp(a + b * x)")
_CAUCHY = SamplerSpec("cauchy", "a + b * x")
_EXPONENTIAL = SamplerSpec("exponential", "fmax(x / a, b)")
_GEOMETRIC = SamplerSpec("exponential", "fmin(fmax(ceil(x / a), 1), b)")
_BERNOULLI = SamplerSpec("word", "x < a")
_INTEGER = SamplerSpec(
    "long", "as_long(a + (b ? mul_hi(x, b) : x))"
)  # a count of 0 stands for 2^64
_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)


def _real_parts(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


@kernel("uniform_")
def uniform_(
    self: Tensor, low: float = 0.0, high: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    parts = _real_parts(self)
    require_dtype("uniform_", parts.dtype, FLOATS)
    largest = torch.finfo(parts.dtype).max
    for name, end in (("from", low), ("to", high)):
        require(abs(end) <= largest, f"{name} is out of bounds for {parts.dtype}")
    found = f"but found from={low:g} > to={high:g}"
    require(low <= high, f"uniform_ expects to return a [from, to) range, {found}")
    require(high - low <= largest, f"uniform_ expects to-from <= {largest:g} for {parts.dtype}")
    fill_random(parts, _UNIFORM, generator, low, high, high - low)
    return self


@kernel("normal_")
def normal_(
    self: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    require(std >= 0, f"normal expects std >= 0.0, but found std {std:g}")
    if self.numel():
        parts = _real_parts(self)
        require_dtype("normal_", parts.dtype, FLOATS)
        fill_random(parts, _NORMAL, generator, mean, std / math.sqrt(1 + self.is_complex()))
    return self


@kernel("log_normal_")
def log_normal_(
    self: Tensor, mean: float = 1.0, std: float = 2.0, *, generator: Generator | None = None
) -> Tensor:
    require(std > 0, f"log_normal_ expects std > 0.0, but found std={std:g}")
    require_dtype("log_normal_", self.dtype, FLOATS)
    return fill_random(self, _LOG_NORMAL, generator, mean, std)


def _require_continuous(name: str, self: Tensor) -> None:
    require(
        self.is_floating_point(),
        f"{name} distribution is a continuous probability distribution. "
        f"dtype must be a floating point but you specified {self.dtype}",
    )
    require_dtype(name.lower(), self.dtype, FLOATS)


@kernel("cauchy_")
def cauchy_(
    self: Tensor, median: float = 0.0, sigma: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    require(sigma > 0, f"cauchy_ expects sigma > 0.0, but found sigma={sigma:g}")
    _require_continuous("Cauchy", self)
    return fill_random(self, _CAUCHY, generator, median, sigma)


@kernel("exponential_")
def exponential_(self: Tensor, lambd: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    require(lambd > 0, f"exponential_ expects lambda > 0.0, but found lambda={lambd:g}")
    _require_continuous("Exponential", self)
    limits = torch.finfo(self.dtype)  # a draw must not round to zero, whose logarithm is infinite
    least = limits.smallest_normal * limits.eps if math.isfinite(lambd) else 0.0
    return fill_random(self, _EXPONENTIAL, generator, lambd, least)


@kernel("geometric_")
def geometric_(self: Tensor, p: float, *, generator: Generator | None = None) -> Tensor:
    require(0 < p < 1, f"geometric_ expects p to be in (0, 1), but got p={p:g}")
    require_dtype("geometric_", self.dtype, REALS)
    ceiling = math.inf
    if not self.is_floating_point():  # the largest integer that float32 holds too
        largest = torch.iinfo(self.dtype).max
        ceiling = largest - (largest >> 24)
    return fill_random(self, _GEOMETRIC, generator, -math.log1p(-p), ceiling)


@kernel("bernoulli_.float")
def bernoulli_(self: Tensor, p: float = 0.5, *, generator: Generator | None = None) -> Tensor:
    require(0 <= p <= 1, f"bernoulli_ expects p to be in [0, 1], but got p={p:g}")
    require_dtype("bernoulli_", self.dtype, (*REALS, torch.bool))
    return fill_random(self, _BERNOULLI, generator, probability_threshold(p))


def exact_digits(dtype: torch.dtype) -> int:
    """A float type holds every integer up to two to this power."""
    return 1 - round(math.log2(torch.finfo(dtype).eps))


def _limits(dtype: torch.dtype) -> tuple[float, float]:
    if dtype == torch.bool:
        return 0, 1
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return info.min, info.max


def _floor_to_exact(number: int, dtype: torch.dtype) -> int:
    spare = max(abs(number).bit_length() - exact_digits(dtype), 0)
    return number >> spare << spare


@kernel("random_.from")
def random_from_(
    self: Tensor, low: int, high: int | None, *, generator: Generator | None = None
) -> Tensor:
    dtype = self.dtype
    if high is None and low == -(2**63):
        require_dtype("random_", self.dtype, REALS)
        require(
            dtype in (torch.int64, torch.float64, torch.float32, torch.bfloat16),
            "random_ over all 64-bit integers handles only int64, double, float and bfloat16",
        )
        return fill_random(self, _INTEGER, generator, unsigned(0), unsigned(0))
    require(
        not self.is_complex(), "random_ handles only integral, floating-point and boolean types"
    )
    require_dtype("random_", self.dtype, (*REALS, *_WIDE_UNSIGNED, torch.bool))
    least, most = _limits(dtype)
    if high is None:
        high = (2 ** exact_digits(dtype) if dtype.is_floating_point else int(most)) + 1
    require(
        low < high, f"random_ expects 'from' to be less than 'to', but got from={low} >= to={high}"
    )
    last = high - 1
    for name, end in (("from", low), ("to - 1", last)):
        require(least <= end <= most, f"{name} is out of bounds for {checks.type_name(dtype)}")
    if dtype.is_floating_point and max(-low, last) > 2 ** exact_digits(dtype):
        digits = exact_digits(dtype)
        for name, end in (("from", low), ("to - 1", last)):
            if abs(end) > 2**digits:
                warn(
                    f"{name} is out of bounds [-(2^{digits}), 2^{digits}], "
                    f"within which {dtype} holds every integer."
                )
        low, last = -_floor_to_exact(-low, dtype), _floor_to_exact(last, dtype)  # no rounding out
        require(low <= last, f"random_ finds no value of {dtype} between 'from' and 'to'")
    return fill_random(self, _INTEGER, generator, unsigned(low), unsigned(last - low + 1))


@kernel("random_.to")
def random_to_(self: Tensor, high: int, *, generator: Generator | None = None) -> Tensor:
    return random_from_(self, 0, high, generator=generator)


@kernel("random_")
def random_(self: Tensor, *, generator: Generator | None = None) -> Tensor:
    require_dtype("random_", self.dtype, (*REALS, torch.bool))
    return random_from_(self, 0, None, generator=generator)
