"""Random ops whose parameters are tensors, and permutations."""

import torch
from torch import Generator, Tensor

from custom_backend.kernels.copy.copy import copy
from custom_backend.kernels.core.bounds import CheckedOp
from custom_backend.kernels.random.draw import SamplerSpec
from custom_backend.kernels.random.multinomial import MAX_CATEGORIES, Distributions
from custom_backend.kernels.random.randperm import permutation
from torch_custom._device.memory import DTYPES, TORCH_DTYPES, view_of
from torch_custom._device.philox_state import reserve
from torch_custom._dispatch.outputs import deliver_checked, output
from torch_custom._dispatch.placement import no_overlap, same_device, writable
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core import checks
from torch_custom.ops.core.assertions import require_none
from torch_custom.ops.core.dtypes import FLOATS, REALS, require_dtype
from torch_custom.ops.random._draws import fill_random, require
from torch_custom.ops.random.fills import exact_digits

_BERNOULLI = SamplerSpec("uniform", "x < a")
_POISSON = SamplerSpec("rejection", "poisson(source, a)")
_BINOMIAL = SamplerSpec("rejection", "binomial(source, a, b)")
_GAMMA = SamplerSpec("rejection", "fmax(standard_gamma(source, a), b)")
_LOG_GAMMA = SamplerSpec("rejection", "log_standard_gamma(source, a)")
_RACE = SamplerSpec("exponential", "log(a) - log(x)")  # the largest of these is a multinomial draw


def _fresh(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty(like.shape, dtype=dtype or like.dtype, device=like.device)


def _widened(dtype: torch.dtype) -> torch.dtype:
    return TORCH_DTYPES[DTYPES[dtype].widened]


@kernel(
    *(
        f"normal.{overload}{suffix}"
        for overload in ("Tensor_float", "float_Tensor", "Tensor_Tensor")
        for suffix in ("", "_out")
    )
)
def normal(
    mean: Tensor | float,
    std: Tensor | float = 1.0,
    *,
    generator: Generator | None = None,
    out: Tensor | None = None,
) -> Tensor:
    tensors = [operand for operand in (mean, std) if isinstance(operand, Tensor)]
    device = same_device(*(tensor for tensor in tensors if tensor.dim() or not tensor.is_cpu), out)
    if isinstance(std, Tensor):
        require(not std.is_complex(), "normal expects standard deviation to be non-complex")
        message = "normal expects all elements of std >= 0.0"
        require_none("normal", ~(std.to(device) >= 0), RuntimeError, message)
    shape = checks.broadcast_shapes(*(tuple(tensor.shape) for tensor in tensors))
    if out is not None and not isinstance(std, Tensor):  # as on the CPU, the mean fills `out`
        shape = checks.broadcast_shapes(shape, tuple(out.shape))
    if out is not None:
        no_overlap(out, *tensors, in_step=True)
    noise = torch.empty(shape, dtype=(tensors[0] if out is None else out).dtype, device=device)
    if isinstance(std, Tensor):
        noise.normal_(generator=generator).mul_(std)
    else:
        noise.normal_(0, std, generator=generator)
    return torch.add(noise, mean, out=noise if out is None else out)


@kernel("bernoulli.out")
def bernoulli(p: Tensor, *, generator: Generator | None = None, out: Tensor) -> Tensor:
    same_device(p, out)
    no_overlap(out, p, in_step=True)
    return _bernoulli(out, p, generator, tuple(p.shape))


@kernel("bernoulli_.Tensor")
def bernoulli_(self: Tensor, p: Tensor, *, generator: Generator | None = None) -> Tensor:
    if p.is_cpu and not p.dim():
        p = p.to(self.device)
    same_device(self, p)
    p.expand(self.shape)  # raises unless it fits
    return _bernoulli(self, p, generator, tuple(self.shape))


def _bernoulli(
    out: Tensor, p: Tensor, generator: Generator | None, shape: tuple[int, ...]
) -> Tensor:
    if 0 in shape:
        return out.resize_(shape)
    require_dtype("bernoulli_", out.dtype, (*REALS, torch.bool))
    require_dtype("bernoulli_", p.dtype, FLOATS)
    message = "bernoulli expects all elements of p to be in [0, 1]"
    require_none("bernoulli", p.clamp(0, 1) != p, RuntimeError, message)
    if out.shape != shape:
        out.resize_(shape)
    device = view_of(p).device
    with device.lock, CheckedOp(device, "bernoulli") as check:
        return fill_random(out, _BERNOULLI, generator, p, status=check.flag)


@kernel("poisson")
def poisson(self: Tensor, generator: Generator | None = None) -> Tensor:
    require_dtype("poisson", self.dtype, FLOATS)
    message = "invalid Poisson rate, expected rate to be non-negative"
    require_none("poisson", ~(self >= 0), RuntimeError, message)
    return fill_random(_fresh(self), _POISSON, generator, self)


@kernel("binomial")
def binomial(count: Tensor, prob: Tensor, generator: Generator | None = None) -> Tensor:
    same_device(count, prob)
    for name, tensor in (("count", count), ("prob", prob)):
        if not tensor.is_floating_point():
            raise ValueError(
                f"binomial only supports floating-point dtypes for {name}, "
                f"got: {checks.type_name(tensor.dtype)}"
            )
    found, expected = (checks.type_name(tensor.dtype) for tensor in (prob, count))
    require(found == expected, f"Found dtype {found} but expected {expected}")
    require_dtype("binomial", count.dtype, FLOATS)
    shape = checks.broadcast_shapes(tuple(count.shape), tuple(prob.shape))
    return fill_random(count.new_empty(shape), _BINOMIAL, generator, count, prob)


@kernel("_standard_gamma")
def standard_gamma(self: Tensor, generator: Generator | None = None) -> Tensor:
    require_dtype("_standard_gamma", self.dtype, FLOATS)
    return fill_random(_fresh(self), _GAMMA, generator, self, torch.finfo(self.dtype).tiny)


@kernel("_sample_dirichlet")
def sample_dirichlet(self: Tensor, generator: Generator | None = None) -> Tensor:
    """Normalised as logarithms, because gamma draws of a small concentration all underflow."""
    require_dtype("_sample_dirichlet", self.dtype, FLOATS)
    logs = fill_random(_fresh(self, _widened(self.dtype)), _LOG_GAMMA, generator, self)
    limits = torch.finfo(self.dtype)
    return logs.softmax(-1).clamp_(limits.tiny, 1 - limits.eps / 2).to(self.dtype)


@kernel("multinomial", "multinomial.out")
def multinomial(
    self: Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: Generator | None = None,
    out: Tensor | None = None,
) -> Tensor:
    device = same_device(self, out)
    require(self.dim() in (1, 2), "prob_dist must be 1 or 2 dim")
    require(
        self.is_floating_point(),
        "multinomial only supports floating-point dtypes for input, "
        f"got: {checks.type_name(self.dtype)}",
    )
    if out is not None and out.dtype != torch.int64:
        raise RuntimeError(
            f"multinomial expects Long tensor out, got: {checks.type_name(out.dtype)}"
        )
    width = self.shape[-1]
    require(num_samples > 0, "cannot sample n_sample <= 0 samples")
    require(
        replacement or num_samples <= width,
        "cannot sample n_sample > prob_dist.size(-1) samples without replacement",
    )
    require(width <= MAX_CATEGORIES, "number of categories cannot exceed 2^24")
    require_dtype("multinomial", self.dtype, FLOATS)
    shape = (*self.shape[:-1], num_samples)
    if 0 in shape:
        return output(out, shape, torch.int64, device)
    require(width > 0, "invalid multinomial distribution (sum of probabilities <= 0)")

    weights = view_of(self)
    if self.dim() == 1:
        weights = weights.shaped((1, width), (0, *weights.strides))
    with weights.device.lock, CheckedOp(weights.device, "multinomial") as check:
        rows = Distributions(check, weights)
    if replacement or num_samples == 1:
        drawn = output(None, shape, torch.int64, device)
        rows.sample(reserve(device, generator), view_of(drawn))
    else:
        keys = fill_random(_fresh(self, _widened(self.dtype)), _RACE, generator, self)
        drawn = keys.topk(num_samples).indices
    if out is None:
        return drawn
    return deliver_checked(drawn, out)


@kernel("randperm.generator_out", sizes=["n"])
def randperm(n: int, *, generator: Generator | None = None, out: Tensor) -> Tensor:
    if n < 0:
        raise RuntimeError(f"n must be non-negative, got {n}")
    require_dtype("randperm", out.dtype, REALS)
    name = checks.type_name(out.dtype)
    if not out.is_floating_point():
        most = torch.iinfo(out.dtype).max + 1
    else:  # the CPU lets bfloat16 repeat its values
        most = n if out.dtype == torch.bfloat16 else 2 ** exact_digits(out.dtype) + 1
    if n > most:
        raise RuntimeError(f"n cannot be greater than {most} for {name} type.")
    if out.shape != (n,):
        out.resize_(n)
    writable(out)
    if n:
        target = view_of(out)
        copy(target, permutation(target.device, reserve(out.device, generator), n))
    return out
