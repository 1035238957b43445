"""No rewrite of a graph changes a value: addresses, casts, numbers, ranges and draws are eager mode's."""

import math
import warnings

import pytest
import torch
from torch import tensor
from torch._inductor.utils import run_and_get_code
from torch.nn import functional

from agreement import WHOLE_FLOATS, noise
from compiling import as_in_eager_mode, compiled, on_device, with_gradients

pytestmark = pytest.mark.xdist_group("compiler")
kernels = pytest.mark.kernels
TABLE = noise((4, 16), torch.float32)
needs_float64 = pytest.mark.skipif(torch.float64 not in WHOLE_FLOATS, reason="needs float64")


def count(x, length):
    return torch.arange(length, device=x.device)


@kernels
def test_arithmetic_on_arange_reads_the_same_elements():
    def shifted(x):
        columns = count(x, 16)
        picks = (
            columns - 1,
            -columns // 2,
            (columns - 5).fmod(16),
            -1 - columns,
            (columns * 48).char() // 8,
        )
        return [x[:, pick] for pick in picks]

    as_in_eager_mode(shifted, (TABLE,))


@kernels
def test_a_repeated_reduction_is_read_again_from_its_start():
    as_in_eager_mode(lambda x: x.argmax(0).repeat(2), (noise((9, 20), torch.float32),))


@kernels
@pytest.mark.parametrize("step", [3, -3])
def test_positions_beyond_the_table_raise_and_are_not_read(step):
    def embed(table, x):
        return table[count(x, len(x)) * step] + x[:, None]

    as_in_eager_mode(embed, *((TABLE, torch.ones(length)) for length in (2, 60, 70, 2)))


def test_an_index_that_is_proved_in_range_has_no_guard():
    def guards(function):
        _, (code,) = run_and_get_code(compiled(function, dynamic=True), TABLE.to("custom"))
        return code.count("in_range(")

    assert guards(lambda x: x[:, x.shape[1] - 1 - count(x, x.shape[1])]) == 0
    assert guards(lambda x: x.gather(1, x.argsort(1))) == 1


def test_casts_and_dtypes_are_kept():
    def made(x):
        ones, whole = x.new_ones(1, 3, dtype=torch.bool), count(x, 3)
        return (
            count(x, 4).bool().sum(),
            (whole + 127).to(torch.int8).long(),
            x.new_full((2,), len(x), dtype=torch.bool).sum(),
            torch.full_like(x, 0.1).half().float() * 3,
            (x / 3).bfloat16().half().float(),
            x.log() * 0,
            ones.cumsum(1, dtype=torch.float32),
            torch.cat([x[:0], whole, whole]),
            torch.arange(0.1, 300, 0.7, device=x.device),
        )

    as_in_eager_mode(made, (TABLE[0, :5],), (TABLE[0, :7],))


FLOATS = {
    "product and limit": (lambda x, s: (x * s).clamp(max=s), TABLE),
    "with alpha": (lambda x, s: torch.add(x, s, alpha=3), TABLE),
    "beside integers": (lambda x, s: x > s * 0.1 / 0.1, torch.arange(6)),
}


@pytest.mark.parametrize("name", FLOATS)
def test_a_float_may_change_between_calls(name):
    function, x = FLOATS[name]
    as_in_eager_mode(function, *((x, number) for number in (2.0, 3.0, 4.0, 3.0)))


def compiles_once(function, x, **options):
    fused = compiled(function, dynamic=True, **options)
    fused(x, 0.5)
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            return torch.equal(fused(x, 3.0), function(x, 3.0))
    except RuntimeError as error:
        assert "fail_on_recompile" in str(error)
        return False


def test_a_float_in_plain_arithmetic_compiles_once_for_all_values():
    def halved(x, rate):
        return x - x * (rate / 2)

    x = TABLE.to("custom")
    assert compiles_once(lambda x, rate: x - x * rate, x)
    # On torch 2.11, arithmetic between floats makes them constants on every device.
    assert compiles_once(halved, x) == compiles_once(halved, TABLE, backend="aot_eager")


def test_a_float_divisor_that_becomes_zero_raises():
    fused, x = compiled(lambda x, s: x * (1 / s), dynamic=True), TABLE.to("custom")
    assert torch.equal(fused(x, 0.5), x * 2)
    with pytest.raises((ZeroDivisionError, RuntimeError), match="division by zero"):
        fused(x, 0.0)


INTEGERS = {
    "divisor": (lambda x, n: x // n, 0),
    "divisor that wraps": (lambda x, n: x.char() % n, 256),
    "exponent": (lambda x, n: x**n, -1),
    "fill": (lambda x, n: torch.full_like(x, n, dtype=torch.int8), 300),
}


@pytest.mark.parametrize("name", INTEGERS)
def test_an_integer_that_becomes_invalid_raises(name):
    function, invalid = INTEGERS[name]
    as_in_eager_mode(
        function, *((tensor([7]), n) for n in (2, invalid, 3)), options={"dynamic": True}
    )


def extremes(rows, columns):
    """Rows that are huge, tiny, constant and ordinary."""
    values = noise((rows, columns), torch.float32).clamp(-3, 3)
    values[0] *= 1e38
    values[1] *= 1e-30
    values[2], values[3] = 3e38, 1234567.9
    values[4] *= 1e19
    return values


@kernels
@needs_float64
@pytest.mark.parametrize("dim", [0, 1])
def test_reductions_have_the_range_of_the_eager_kernels(dim):
    def statistics(x):
        return x.mean(dim), x.std(dim), x.norm(dim=dim), (x / 64).sum(dim)

    x = extremes(6, 70)
    as_in_eager_mode(statistics, (x if dim else x.T.contiguous(),), rtol=1e-4, atol=0)


@kernels
@needs_float64
def test_a_split_sum_has_that_range_too(monkeypatch):
    monkeypatch.setattr("custom_backend.kernels.fusion.generated._LONGEST_SUM", 2)
    x = torch.full((40, 70), 3e38)
    x[20:] = -2e38
    as_in_eager_mode(lambda x: (x.mean(), x.std(), x.mean(0)), (x,), rtol=1e-5, atol=0)


@needs_float64
def test_short_sums_products_and_losses_have_that_range_too():
    def short(x):
        return x[:2].std(), x[::2].mean(), x.prod(), functional.mse_loss(x * 1e-19, x * 0)

    as_in_eager_mode(short, (tensor([3e38, -3e38, 3e38, 1e-38, 1e-38, 1e-37]),), rtol=1e-5, atol=0)


@kernels
@needs_float64
def test_a_sum_is_retried_from_what_its_kernel_has_stored():
    def residual(x):
        total = x.cumsum(0) * 2  # takes over the memory of the running totals
        return total, total.mean(1)

    as_in_eager_mode(residual, (torch.full((2, 70), 5e37),), rtol=1e-5, atol=0)


@needs_float64
def test_a_deviation_in_float64_survives_a_sum_that_overflows():
    x = tensor([[1.7e308, 1.7e308, 1e308], [1.7e308] * 3, [1, 2, 3]], dtype=torch.float64)
    as_in_eager_mode(lambda x: x.std(1), (x,))


NORMS = {
    "layer": lambda x, w: functional.layer_norm(x, (24,), w.repeat(4), w.repeat(4)),
    "rms": lambda x, w: functional.rms_norm(x, (24,), w.repeat(4)),
    "group": lambda x, w: functional.group_norm(x.view(6, 6, 4), 2, w, w),
    "batch": lambda x, w: functional.batch_norm(x.T, None, None, w, w, training=True),
}


@needs_float64
@pytest.mark.parametrize("name", NORMS)
def test_norms_and_their_gradients_have_that_range_too(name):
    arguments = on_device(extremes(6, 24), noise((6,), torch.float32))
    found, wanted = (
        with_gradients(version)(*arguments) for version in (compiled(NORMS[name]), NORMS[name])
    )
    torch.testing.assert_close(found[0], wanted[0], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(found[1][1], wanted[1][1], rtol=1e-4, atol=1e-4)
    scale = wanted[1][0].abs().amax(1, keepdim=True)
    assert ((found[1][0] - wanted[1][0]).abs() <= 1e-4 * scale).all()


def test_narrow_draws_keep_their_range_and_probabilities():
    def draws(x):
        gaps = torch.empty_like(x, dtype=torch.half).exponential_(1e4)
        return torch.rand_like(x), gaps, functional.dropout(x, 0.999), torch.bernoulli(x, 0.5)

    x = torch.ones(200_000, dtype=torch.bfloat16, device="custom")
    torch.manual_seed(0)
    uniform, gaps, kept, coins = compiled(draws)(x)
    assert uniform.min() >= 0 and uniform.max() < 1 and gaps.min() > 0
    assert abs(kept.count_nonzero().item() - 200) < 4 * math.sqrt(200)
    assert coins.dtype == x.dtype


@needs_float64
def test_wide_draws_have_all_their_digits():
    def draws(x):
        return torch.rand_like(x), torch.randn_like(x), torch.rand_like(x, dtype=torch.complex64)

    torch.manual_seed(0)
    uniform, normal, pairs = compiled(draws)(
        torch.zeros(4000, dtype=torch.float64, device="custom")
    )
    assert all((drawn != drawn.float()).float().mean() > 0.99 for drawn in (uniform, normal))
    assert abs(uniform.mean() - 0.5) < 0.02 and uniform.min() >= 0 and uniform.max() < 1
    assert abs(normal.mean()) < 0.07 and abs(normal.std() - 1) < 0.05
    assert abs(pairs.imag.mean() - 0.5) < 0.02


def test_results_of_eager_kernels_are_not_copied_for_their_strides():
    def layers(x, weight):
        hidden = functional.conv2d(functional.conv2d(x, weight).relu(), weight)
        return functional.pad(hidden, (1, 1, 1, 1), mode="replicate")

    x, weight = on_device(noise((2, 3, 7, 7), torch.float32), noise((3, 3, 2, 2), torch.float32))
    x = x.contiguous(memory_format=torch.channels_last)
    with warnings.catch_warnings(action="error", category=UserWarning):
        found = with_gradients(compiled(layers))(x, weight)
    torch.testing.assert_close(found, with_gradients(layers)(x, weight), rtol=1e-4, atol=1e-2)


def test_strides_that_were_not_foretold_cost_a_copy_and_a_warning(monkeypatch):
    x = noise((2, 4, 3, 3), torch.float32).contiguous(memory_format=torch.channels_last)
    monkeypatch.setattr("torch_custom._inductor.layouts.CONVOLUTIONS", {})
    with pytest.warns(UserWarning, match="copies the result of aten.convolution"):
        as_in_eager_mode(
            lambda x: functional.conv2d(x, x[:, :, :2, :2]) * 2,
            (x,),
            options={"options": {"fx_graph_cache": False}},
        )


def test_a_graph_on_the_cpu_keeps_inductors_own_settings():
    seen = []

    def note(graph):
        seen.append((torch._inductor.config.pattern_matcher, len(graph.nodes)))

    options = {"joint_custom_post_pass": note}
    for device in ("cpu", "custom"):
        compiled(lambda x: x.clone().view(4, 16).T.mm(x), options=options)(TABLE.to(device))
    assert [matches for matches, _ in seen] == [True, False] and seen[0][1] < seen[1][1]


@pytest.mark.parametrize("has_last", [False, True])
def test_embedding_bags_give_what_their_meta_kernel_says(has_last):
    def bags(table, ids, offsets):
        options = {"offsets": offsets, "include_last_offset": has_last}
        modes = ("sum", "mean", "max")
        return sum(functional.embedding_bag(ids, table, mode=mode, **options) for mode in modes)

    operands = TABLE, tensor([3, 0, 1, 3, 2]), tensor([0, 2, 2, 5])
    found = with_gradients(compiled(bags))(*on_device(*operands))
    torch.testing.assert_close(found, with_gradients(bags)(*operands), check_device=False)
    for mode in range(3):
        options = {"mode": mode, "include_last_offset": has_last}
        found, said = (
            torch.ops.aten._embedding_bag(*(each.to(device) for each in operands), **options)
            for device in ("custom", "meta")
        )
        assert [each.shape for each in found] == [each.shape for each in said]


def test_a_single_value_is_flipped():
    as_in_eager_mode(lambda x: x[0].any(-1).flip(0), (TABLE,))
