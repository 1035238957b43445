import math
import struct
import sys
import threading
from functools import partial

import pytest
import torch
from torch import distributions as D
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from agreement import agree, assert_same, noise
from custom_backend.kernels.core import library
from custom_backend.runtime import devices, schedule
from torch_custom import readback

aten = torch.ops.aten
NAN, INF = math.nan, math.inf
empty = partial(torch.empty, device="custom")
# Counter, key and result, from the kat_vectors file of the authors' Random123.
KNOWN_ANSWERS = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


@pytest.fixture(autouse=True)
def seeded_and_strict():
    torch.manual_seed(0)
    with readback.strict():
        yield


def full(count, value, dtype=torch.float32):
    return torch.full((count,), value, dtype=dtype).custom()


def assert_follows(sample, cdf, discrete=False):
    """The Dvoretzky-Kiefer-Wolfowitz bound, at a false alarm rate of one in a million."""
    values, counts = sample.cpu().double().flatten().unique(return_counts=True)
    seen = counts.cumsum(0) / sample.numel()
    before = seen - counts / sample.numel()
    distance = max(
        (seen - cdf(values)).abs().max(), (before - cdf(values - discrete * 1)).abs().max()
    )
    assert distance < math.sqrt(math.log(2e6) / (2 * sample.numel()))


def wide(*numbers):
    return [torch.tensor(number, dtype=torch.float64) for number in numbers]


def summed(distribution, mean, spread):
    """The distribution function of a distribution on the integers."""
    support = torch.arange(max(int(mean - 9 * spread) - 9, 0), int(mean + 9 * spread) + 20).double()
    masses = distribution.log_prob(support).exp().nan_to_num(0)
    totals = torch.cat([masses.new_zeros(1), masses.cumsum(0)])
    return lambda values: totals[torch.searchsorted(support, values, right=True)]


@pytest.mark.kernels
def test_philox_gives_the_published_answers():
    device = devices.get(0)
    probe = """
        KERNEL probe(PhiloxState rng_state, ulong block, global uint *out) {
          uint one[4];
          uint16 many[4];
          philox(rng_state, block, one);
          philox16(rng_state, BLOCKS16(block - 3), many);
          if (get_global_id(0) == 0) for (int k = 0; k < 4; k++) out[k] = one[k], out[4 + k] = many[k].s3;
        }"""
    program = library.generated(device, f'#include "random/philox.cl"\n{probe}', "probe", str)
    out, host = device.allocate(32), bytearray(32)
    for counter, key, expected in KNOWN_ANSWERS:
        rng_state, block = struct.pack("4I", *key, *counter[2:]), struct.pack("2I", *counter[:2])
        device.launch(program, 1, rng_state, block, out)
        device.download(memoryview(host), out, 0, "explicit")
        assert list(struct.unpack("8I", host)) == expected * 2


@pytest.mark.kernels
def test_a_saved_state_is_the_seed_and_the_offset_and_keeps_its_meaning():
    generator = torch.Generator("custom")
    generator.set_state(torch.zeros(16, dtype=torch.uint8))
    drawn = empty(64).uniform_(generator=generator).cpu()
    assert drawn[::16].tolist() == [(word >> 8) / 2**24 for word in KNOWN_ANSWERS[0][2]]
    generator.manual_seed(7)
    empty(1).uniform_(generator=generator)
    assert generator.get_state().view(torch.int64).tolist() == [7, 4]


SMALL = {
    "uniform": lambda n: empty(n).uniform_(-1, 2),
    "normal": lambda n: empty(n).normal_(1, 2),
    "normal float64": lambda n: empty(n, dtype=torch.float64).normal_(),
    "exponential": lambda n: empty(n).exponential_(2),
    "cauchy": lambda n: empty(n).cauchy_(),
    "randint": lambda n: torch.randint(-5, 1000, (n,), device="custom"),
    "bernoulli": lambda n: torch.bernoulli(full(n, 0.3)),
    "dropout": lambda n: F.dropout(full(n, 2.0, torch.bfloat16)),
    "poisson": lambda n: torch.poisson(full(n, 30.0)),
    "binomial": lambda n: torch.binomial(full(n, 100.0), full(n, 0.4)),
    "gamma": lambda n: torch._standard_gamma(full(n, 0.7)),
    "multinomial": lambda n: noise((3, 700), torch.float32).abs().custom().multinomial(n, True),
    "randperm": lambda n: torch.randperm(n, device="custom"),
}


@pytest.mark.parametrize(
    "name, count", [*((name, 40_001) for name in SMALL), *(("randperm", n) for n in (1, 2, 9000))]
)
def test_both_schedules_draw_the_same_numbers(name, count, monkeypatch):
    device, results = devices.get(0), []
    for which in ("cpu", "gpu"):
        monkeypatch.setenv("TORCH_CUSTOM_SCHEDULE", which)
        monkeypatch.setattr(device, "schedule", schedule.choose(device.info))
        torch.manual_seed(5)
        results.append(SMALL[name](count).cpu())
    # A runtime's vector and scalar logarithms and tangents may differ in their last places.
    inexact = name.startswith(("normal", "exponential", "cauchy"))
    eps = torch.finfo(results[0].dtype).eps if inexact else 0
    torch.testing.assert_close(*results, rtol=8 * eps, atol=16 * eps)


@pytest.mark.kernels
@pytest.mark.parametrize("name", SMALL)
def test_a_small_draw_starts_a_longer_one(name):
    torch.manual_seed(5)
    short = SMALL[name](150).cpu()
    torch.manual_seed(5)
    longer = SMALL[name](331).cpu()
    if name == "randperm":
        assert longer.sort().values.equal(torch.arange(331)) and not longer.equal(torch.arange(331))
    else:
        assert_same(short.flatten()[:150], longer.flatten()[:150])
    assert short.unique().numel() > 1 and not SMALL[name](331).cpu().equal(longer)


COUNT = 400_000
CONTINUOUS = {
    "uniform": (lambda x: x.uniform_(-1, 3), D.Uniform(*wide(-1, 3)).cdf),
    "normal": (lambda x: x.normal_(2, 3), D.Normal(*wide(2, 3)).cdf),
    "log_normal": (lambda x: x.log_normal_(0.5, 0.3), D.LogNormal(*wide(0.5, 0.3)).cdf),
    "cauchy": (lambda x: x.cauchy_(1, 2), D.Cauchy(*wide(1, 2)).cdf),
    "exponential": (lambda x: x.exponential_(4), D.Exponential(*wide(4)).cdf),
    **{
        f"gamma {shape}": (
            lambda x, shape=shape: torch._standard_gamma(x.fill_(shape)),
            D.Gamma(*wide(shape, 1)).cdf,
        )
        for shape in (0.2, 1, 3.5, 1e7)
    },
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_distributions(name, dtype):
    draw, cdf = CONTINUOUS[name]
    sample = draw(empty(COUNT, dtype=dtype)).cpu()
    assert_follows(sample, cdf)
    ranks = cdf(sample.double()) - 0.5
    for lag in (1, 16, 32, 48, 64):  # a Philox block serves elements 16 apart
        for power in (1, 2):
            pair = torch.stack([ranks[lag:], ranks[:-lag]]) ** power
            assert pair.corrcoef()[0, 1].abs() < 5 / math.sqrt(COUNT)


@pytest.mark.parametrize("rate", [0.01, 3, 9.9, 10, 14.5, 300.25, 8e6])
def test_poisson(rate):
    cdf = summed(D.Poisson(*wide(rate)), rate, math.sqrt(rate))
    assert_follows(torch.poisson(full(COUNT, rate)), cdf, discrete=True)


@pytest.mark.parametrize(
    ("count", "p"),
    [(1, 0.25), (19, 0.5), (20, 0.5), (50, 0.875), (1000, 0.25), (2**23, 2**-20), (2**23, 0.625)],
)
def test_binomial(count, p):
    exact = D.Binomial(*wide(count, p), validate_args=False)
    cdf = summed(exact, count * p, math.sqrt(count * p * (1 - p)))
    assert_follows(torch.binomial(full(COUNT, count), full(1, p)), cdf, discrete=True)


def test_other_discrete_distributions():
    follows = partial(assert_follows, discrete=True)
    follows(empty(COUNT, dtype=torch.int32).geometric_(0.2), lambda k: 1 - 0.8**k)
    follows(torch.randint(-3, 4, (COUNT,), device="custom"), lambda k: (k + 4) / 7)
    follows(torch.randint(3 * 2**40, (COUNT,), device="custom"), lambda k: k / (3 * 2**40))
    follows(empty(COUNT, dtype=torch.int64).random_(-(2**63), None), lambda k: k / 2.0**64 + 0.5)
    for sample in (empty(COUNT).bernoulli_(0.3), torch.bernoulli(full(COUNT, 0.3))):
        follows(sample, lambda k: (k >= 0) * 0.7 + (k >= 1) * 0.3)


def test_ends_of_ranges():
    halves = empty(COUNT, dtype=torch.bfloat16).uniform_(1, 2).cpu()
    assert (halves.min(), halves.max()) == (1, 2 - 2**-7)
    for dtype, last in [(torch.int8, 127), (torch.bool, 1), (torch.bfloat16, 256)]:
        values = empty(COUNT, dtype=dtype).random_().cpu()
        assert (values.min(), values.max()) == (0, last)
    with pytest.warns(UserWarning, match="out of bounds"):
        values = empty(COUNT, dtype=torch.bfloat16).random_(1001, 1023).cpu()
    assert (values.min(), values.max()) == (1004, 1020)
    assert empty(99, dtype=torch.int32).geometric_(1e-30).cpu().min() > 2**30
    agree(lambda x: (x.clone().bernoulli_(0), x.bernoulli_(1)), torch.empty(COUNT))
    agree(torch.binomial, torch.tensor([-1.0, 0, 5, 5, 5]), torch.tensor([0.5, 0.5, -1, 2, NAN]))
    agree(torch._standard_gamma, torch.tensor([0, NAN, INF]))
    assert torch.poisson(full(1, INF)).item() == INF
    assert torch.binomial(full(1, NAN), full(1, 0.5)).cpu().isnan()


def test_complex_normals_have_unit_variance():
    parts = torch.view_as_real(torch.randn(COUNT, dtype=torch.complex64, device="custom"))
    assert_follows(parts, D.Normal(*wide(0, math.sqrt(0.5))).cdf)


def test_normal_with_tensor_parameters():
    mean, std = torch.tensor([[-50.0], [50.0]]), torch.linspace(0.5, 3, COUNT)
    sample = torch.normal(mean.custom(), std.custom()).cpu()
    assert_follows((sample - mean) / std, D.Normal(*wide(0, 1)).cdf)


@pytest.mark.kernels
def test_any_layout_is_filled_and_nothing_else():
    base = torch.zeros(7, 30).custom()
    base[1:6:2, 3:25].T.uniform_(1, 2)
    expected = torch.zeros(7, 30, dtype=torch.bool)
    expected[1:6:2, 3:25] = True
    assert (base.cpu() >= 1).equal(expected)
    p = (noise((22, 3), torch.float32) > 0).float()
    agree(lambda x, p: x[1:6:2, 3:25].T.bernoulli_(p), torch.full((7, 30), 5.0), p)
    agree(lambda x: x[1:].bernoulli_(x[:-1].clone()), p.flatten())
    shifted = p.flatten().custom()
    assert_same(shifted[1:].bernoulli_(shifted[:-1]), p.flatten()[:-1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_dropout_is_one_launch_each_way(dtype):
    values = noise((500, 401), dtype).T
    values[0] = NAN
    x, upstream = values.custom().requires_grad_(), noise((401, 500), dtype, 1)
    with readback.track() as seen:
        result, mask = aten.native_dropout(x, 0.75, True)
    assert (seen.launches, seen.downloads) == (1, 0)
    assert_follows(mask, lambda k: (k >= 0) * 0.75 + (k >= 1) * 0.25, discrete=True)
    assert_same(result, values * mask.cpu() * 4)
    gradient = upstream.custom()
    with readback.track() as seen:
        (gradient,) = torch.autograd.grad(result, x, gradient)
    assert (seen.launches, seen.downloads) == (1, 0)
    assert_same(gradient, upstream * mask.cpu() * 4)


def test_rrelu_records_its_slopes():
    values, slopes = noise((COUNT,), torch.float32), empty(COUNT)
    result = aten.rrelu_with_noise_(values.custom(), slopes, 0.1, 0.5, True)
    assert_same(result, values * slopes.cpu())
    assert (slopes.cpu()[values > 0] == 1).all()
    assert_follows(slopes.cpu()[values <= 0], D.Uniform(*wide(0.1, 0.5)).cdf)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(reentrant):
    x = torch.ones(1000).custom().requires_grad_()
    result = checkpoint(lambda x: F.dropout(x * x), x, use_reentrant=reentrant)
    torch.rand(1, device="custom")
    later = torch.custom.get_rng_state()
    result.sum().backward()
    assert_same(x.grad, 2 * result.detach().cpu())
    assert torch.custom.get_rng_state().equal(later)


@pytest.mark.parametrize("scale", [1, 1e-30, 1e37])
def test_multinomial_with_replacement(scale):
    weights = noise((2, 1003), torch.float32).clamp(min=0) * scale
    drawn = weights.T.contiguous().custom().T.multinomial(COUNT, True).cpu()
    for row, picks in zip(weights.double(), drawn, strict=True):
        assert (row[picks] > 0).all()
        totals = F.pad(row.cumsum(0) / row.sum(), (1, 0))
        assert_follows(picks, lambda k, totals=totals: totals[k.long() + 1], discrete=True)


def test_every_permutation_is_as_likely():
    orders = torch.stack([torch.randperm(3, device="custom").cpu() for _ in range(1200)])
    counts = orders.unique(dim=0, return_counts=True)[1]
    assert len(counts) == 6 and ((counts - 200) ** 2 / 200).sum() < 36  # chi-squared at 1e-6


X = torch.tensor([0.5, 0.25, 1.0])
REFUSED = [
    *(lambda x, bad=bad: (x * bad).multinomial(1) for bad in (-1, NAN, INF, 0)),
    *(lambda x, bad=bad: x.bernoulli_(x * bad) for bad in (-1, 2, NAN)),
    lambda x: (x * 0).multinomial(2, True),
    lambda x: (x - 0.3).multinomial(2),
    lambda x: x.multinomial(4),
    lambda x: x[:0].multinomial(2, True),
    lambda x: torch.poisson(-x),
    lambda x: torch.normal(x, -x),
    lambda x: x.uniform_(2, 1),
    lambda x: x.uniform_(-3e38, 3e38),
    lambda x: x.normal_(0, NAN),
    lambda x: x[:1].expand(3).normal_(),
    lambda x: x.random_(3, 3),
    lambda x: x.byte().random_(0, 300),
    lambda x: x.long().uniform_(),
    lambda x: x.geometric_(1),
    lambda x: torch.binomial(x, x.half()),
    lambda x: aten.native_dropout(x, 2.0, True),
    lambda x: torch.randperm(300, dtype=torch.uint8, device=x.device),
]


@pytest.mark.kernels
@pytest.mark.parametrize("function", REFUSED)
def test_bad_arguments_raise_as_on_the_cpu_and_write_nothing(function):
    agree(function, X, raises=True)


def test_the_limit_on_categories():
    with pytest.raises(RuntimeError, match=r"cannot exceed 2\^24"):
        X.to("custom")[:1].expand(2**24 + 1).multinomial(1)


@pytest.mark.kernels
def test_a_deferred_check_downloads_nothing_and_guards_the_write():
    x, bad = X.custom(), (-X).custom()
    with (
        pytest.raises(RuntimeError, match=r"(?s)element < 0.*Found in multinomial"),
        torch.custom.bounds_check("deferred"),
    ):
        with readback.track() as seen:
            drawn = bad.multinomial(5, True)
            x.bernoulli_(bad)
        assert seen.downloads == 0
    assert drawn.tolist() == [0] * 5
    assert_same(x, X)


def test_a_cpu_generator_gives_the_philox_state():
    first, second = (torch.Generator().manual_seed(1) for _ in range(2))
    state = torch.custom.get_rng_state()
    draws = [empty(9).normal_(generator=generator).cpu() for generator in (first, second, first)]
    assert draws[0].equal(draws[1]) and not draws[0].equal(draws[2])
    assert torch.custom.get_rng_state().equal(state)


def test_threads_never_share_a_philox_offset():
    def draw(results):
        results += [torch.randint(2**62, (1,), device="custom").item() for _ in range(300)]

    alone, together, interval = [], [], sys.getswitchinterval()
    for _ in range(4):
        draw(alone)
    torch.manual_seed(0)
    threads = [threading.Thread(target=draw, args=(together,)) for _ in range(4)]
    sys.setswitchinterval(1e-6)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert sorted(together) == sorted(alone)


def test_dirichlet_keeps_its_corners_for_small_concentrations():
    sample = torch._sample_dirichlet(full(2 * COUNT, 1e-4).view(-1, 2)).cpu()
    assert 0 < sample.min() <= sample.max() < 1 and (sample.amax(1) > 0.99).float().mean() > 0.99
    first = torch._sample_dirichlet(torch.tensor([2.0, 1.0]).custom().expand(COUNT, 2))[:, 0]
    assert_follows(first, lambda x: x**2)


def test_multinomial_without_replacement():
    p = torch.tensor([0.1, 0.0, 0.2, 0.7], dtype=torch.float64)
    first, second = p.float().custom().expand(COUNT // 4, 4).multinomial(2).cpu().T
    pairs = (p[:, None] * p / (1 - p[:, None])).fill_diagonal_(0).flatten()
    assert (pairs[4 * first + second] > 0).all()
    totals = F.pad(pairs.cumsum(0), (1, 0))
    assert_follows(4 * first + second, lambda k: totals[k.long() + 1], discrete=True)


def test_an_exponential_never_rounds_to_zero():
    x = torch.empty(1000, dtype=torch.float16, device="custom")
    assert x.exponential_(1e7).min().item() == 2**-24
