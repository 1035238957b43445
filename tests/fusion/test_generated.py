"""The kernels that torch.compile generates, in each shape of loop."""

import pytest
import torch
from torch.nn import functional

from agreement import FLOAT8, REALS, agree, assert_same, noise
from compiling import CLOSE, compiled, fuses, on_device, with_gradients
from custom_backend.runtime import counters

pytestmark = pytest.mark.xdist_group("compiler")
kernels = pytest.mark.kernels


def floats(*shape, seed=0):
    return noise(shape, torch.float32, seed)


@kernels
def test_a_chain_with_broadcasts_views_and_casts_is_one_launch():
    def chain(x, row, counts):
        return (functional.gelu(x[:, 1:] * row).sin() + counts.unsqueeze(1)).clamp(max=50).half()

    arguments = floats(5, 84), floats(83), noise((5,), torch.int16)
    fuses(chain, *arguments, launches=1, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pointwise_results_are_the_eager_kernels_bit_for_bit(dtype):
    def chain(x, y):
        gated = functional.silu(x) * functional.gelu(y, approximate="tanh") / 3 + x.exp().log1p()
        return torch.lerp(gated, y.tanh(), 0.3).addcmul(x, y, value=0.1) % 1.7, x > 0.1

    arguments = on_device(*(noise((7, 131), dtype, seed) for seed in (1, 2)))
    for fused, eager in zip(compiled(chain)(*arguments), chain(*arguments), strict=True):
        assert_same(fused, eager.cpu())


def test_every_dtype():
    def each(values, narrow):
        totals = [
            (torch.where(value > 0, value, value * value), value.amax(1), value.any(0))
            for value in values
        ]
        return totals, [(dtype.float() * 2).to(dtype.dtype) for dtype in narrow]

    fuses(
        each,
        [noise((9, 19), dtype) for dtype in REALS],
        [noise((19,), dtype) for dtype in FLOAT8[:4]],
    )


@kernels
def test_integers_divide_and_wrap_as_in_eager_mode():
    def arithmetic(x):
        steps = torch.arange(-20, 20, device=x.device)
        return x * x * 50, x // -3, x % 7, x.fmod(-4), x << 3, steps // 3, steps % -6, steps * 2**40

    fuses(arithmetic, noise((40,), torch.int8))


@kernels
@pytest.mark.parametrize("shape, dim", [((3, 150), 1), ((70, 21), 0), ((2, 9, 5), 1)])
def test_reductions_fuse_with_what_is_around_them(shape, dim):
    def statistics(x):
        variance, mean = torch.var_mean(x * 2, dim)
        return variance.sqrt() + mean, x.argmax(dim), (x > 2).any(dim), x.amin(dim)

    fuses(statistics, floats(*shape), launches=3, **CLOSE)


@kernels
def test_softmax_and_norms_with_their_gradients():
    def layer(x, weight):
        return (functional.layer_norm(x, (45,), weight) * 2).softmax(-1) + functional.rms_norm(
            x, (45,)
        )

    arguments = floats(6, 45), floats(45)
    agree(with_gradients(compiled(layer)), *arguments, oracle=with_gradients(layer), **CLOSE)
    fuses(layer, *arguments, launches=1, **CLOSE)


@kernels
def test_extremes_keep_nan_and_the_first_position():
    x = torch.zeros(4, 200)
    x[0, [70, 150]], x[1, [3, 199]], x[2], x[3, 130] = torch.nan, 5, -torch.inf, -1
    fuses(lambda x: (x.max(1), x.min(1), x.T.argmax(), x.T.contiguous().max(0)), x)


@kernels
@pytest.mark.large
def test_long_reductions_are_split_and_stay_accurate():
    def totals(x, tall):
        return x.sum(), x.argmin(), x.log_softmax(0), tall.mean(0), tall.var(0), tall.argmax(0)

    def in_float64(x, tall):
        results = totals(x.double(), tall.double())
        return [result.float() if result.is_floating_point() else result for result in results]

    x, tall = floats(1_000_003) + 10, floats(70_001, 19) + 10
    agree(compiled(totals), x, tall, oracle=in_float64, rtol=3e-6, atol=0)


@kernels
def test_a_split_reduction_is_free_of_races(monkeypatch):
    monkeypatch.setattr("custom_backend.kernels.fusion.generated._LONGEST_SUM", 2)
    function, x = lambda x: (x.flatten().log_softmax(0), x.var(0), x.argmax(0)), floats(12, 90)
    agree(compiled(function, dynamic=True), x, oracle=function, **CLOSE)


@kernels
def test_transposes_cats_and_pads():
    def rearranged(x, y):
        first, second = x.chunk(2, 1)
        rotated = torch.cat([-second, first], 1) * x
        return (
            rotated + y.T,
            functional.pad(x, (2, -1, 1, 0), value=7).flip(0),
            x.view(35, 20, 2).flip(2),
        )

    fuses(rearranged, floats(35, 40), floats(40, 35, seed=1), launches=3)


@kernels
def test_an_optimizer_update_writes_its_inputs_in_one_launch():
    def update(weight, grad, mean):
        weight.add_(mean.mul_(0.5).add_(grad), alpha=-0.25)

    fuses(update, *(floats(3, 37, seed=seed) for seed in range(3)), launches=1, **CLOSE)


@kernels
def test_random_ops_fuse_follow_the_seed_and_have_their_distributions():
    def draws(x):
        digits = torch.randint(3, 9, x.shape, device=x.device)
        return torch.rand_like(x), torch.randn_like(x), digits, functional.dropout(x, 0.25).T + 0

    fused, x = compiled(draws), torch.ones(20, 75, device="custom")
    results = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append([result.cpu().float() for result in fused(x)])
    assert all(map(torch.equal, results[0], results[1]))
    assert not any(map(torch.equal, results[0], results[2]))
    moments = [(0.5, 12**-0.5), (0, 1), (5.5, 1.708), (1, 3**-0.5)]
    for found, (mean, spread) in zip(results[0], moments, strict=True):
        assert (
            abs(found.mean() - mean) < 4 * spread / 1500**0.5
            and abs(found.std() / spread - 1) < 0.08
        )
    assert results[0][0].unique().numel() > 1490


def test_the_gradient_of_dropout_uses_the_same_mask():
    x = torch.ones(33, 70, device="custom", requires_grad=True)
    result = compiled(lambda x: functional.dropout(x, 0.5).T * 1)(x)
    result.sum().backward()
    assert torch.equal(x.grad, result.T) and 0.9 < x.grad.mean() < 1.1


def test_dynamic_shapes_build_nothing_for_a_new_size():
    def attend(x, ids):
        return (x[ids] / x.shape[1] ** 0.5).softmax(1).sum(0), x.T.flatten()[1:] * 2

    fused, builds = compiled(attend, dynamic=True), []
    for rows, columns in [(70, 90), (83, 101), (67, 129), (3, 5), (3000, 70)]:
        arguments = floats(rows, columns), torch.arange(rows + 9) % rows
        agree(fused, *arguments, oracle=attend, **CLOSE)
        builds.append(counters.totals()["builds"])
    assert len(set(builds)) == 1


def test_autocast():
    def layer(x, weight):
        return functional.linear(x, weight).relu() * 2

    x, weight = floats(5, 16).round(), floats(8, 16).round()
    with torch.autocast("custom", torch.bfloat16), torch.autocast("cpu", torch.bfloat16):
        fuses(layer, x, weight, launches=4)


def test_what_is_not_generated_runs_as_an_eager_kernel():
    def mixed(x, ids):
        spread = torch.zeros_like(x).index_add(0, ids, x * 2).sort(1).values.cumsum(0)
        pooled = functional.max_unpool1d(*functional.max_pool1d(x, 2, return_indices=True), 2)
        return spread + 1, pooled, torch.complex(x, x).exp().real, x.erfinv()

    fuses(mixed, floats(6, 10) / 20, torch.tensor([0, 0, 5, 5, 5, 1]), **CLOSE)
