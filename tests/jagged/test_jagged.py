"""Jagged tensors against the same work on each sequence alone. The CPU's own have no gradient for much of it."""

from functools import partial
from itertools import accumulate

import pytest
import torch
from torch import nn
from torch.nn import functional

from agreement import agree, assert_same, noise
from compiling import compiled
from torch_custom import readback
from torch_custom.ops.jagged import attention, reductions

CLOSE = {"rtol": 1e-4, "atol": 2e-5}
LENGTHS = [3, 1, 7, 2]


def offsets_of(lengths):
    return torch.tensor([0, *accumulate(lengths)])


def jagged(values, offsets, **options):
    return torch.nested.nested_tensor_from_jagged(values, offsets, **options)


def with_gradients(function):
    def run(offsets, *operands):
        operands = [each.detach().requires_grad_(each.is_floating_point()) for each in operands]
        result = function(offsets, *operands)
        if not result.requires_grad:
            return result
        weights = noise(result.shape, result.dtype).to(result.device) / 3
        return result, torch.autograd.grad(result, operands, weights)

    return run


def as_each_alone(function, alone, lengths, values, join=torch.stack, **tolerance):
    def on_jagged(offsets, values):
        result = function(jagged(values, offsets))
        return result.values() if result.is_nested else result

    oracle = with_gradients(lambda _, x: join([alone(part) for part in x.split(lengths)]))
    agree(with_gradients(on_jagged), offsets_of(lengths), values, oracle=oracle, **tolerance)


REDUCTIONS = {
    **{
        name: getattr(torch, name)
        for name in ["sum", "mean", "prod", "amax", "amin", "argmax", "argmin", "any", "all"]
    },
    "max": lambda x, dim, **options: x.max(dim, **options).values,
    "min": lambda x, dim, **options: x.min(dim=dim, **options).indices,
}


@pytest.mark.kernels
@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize("inner", [(), (2, 3)])
def test_reductions_with_ties_and_zeros(name, inner):
    reduce, values = REDUCTIONS[name], (noise((13, *inner), torch.float32) / 2).round()
    as_each_alone(lambda x: reduce(x, 1), lambda x: reduce(x, 0), LENGTHS, values, **CLOSE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int32, torch.bool])
@pytest.mark.parametrize("name", ["sum", "amax", "min"])
def test_other_dtypes_and_rows_wider_than_a_task(name, dtype):
    reduce, values = partial(REDUCTIONS[name], keepdim=True), noise((13, 150), dtype)
    close = {"rtol": 1e-2, "atol": 0} if dtype == torch.bfloat16 else CLOSE
    as_each_alone(lambda x: reduce(x, 1), lambda x: reduce(x, 0), LENGTHS, values, **close)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_empty_sequences_nan_and_a_ragged_dimension_further_in(name):
    def reduced(values, offsets):
        return REDUCTIONS[name](jagged(values, offsets).transpose(1, 2), 2, keepdim=True)

    values = noise((7, 2, 3), torch.float32)
    values[3:5, 0] = torch.nan
    padded = partial(jagged, max_seqlen=7)

    def oracle(values, offsets):
        return REDUCTIONS[name](padded(values, offsets), 1, keepdim=True).transpose(1, 2)

    agree(reduced, values, offsets_of([0, 2, 0, 5, 0]), oracle=oracle, **CLOSE)


def test_a_long_sum_keeps_its_digits():
    values = torch.full((1_000_000,), 0.1).custom()
    total = jagged(values, torch.tensor([0, len(values)]).custom()).sum(1)
    assert total.item() == pytest.approx(100_000, rel=1e-4)


@pytest.mark.kernels
@pytest.mark.parametrize("dim", [1, 2, -1])
@pytest.mark.parametrize("inner", [(1,), (3, 3)])
def test_softmax_along_each_dimension(dim, inner):
    values, alone = noise((13, *inner), torch.float32) * 9, dim - (dim > 0)
    softmax, lengths = partial(functional.softmax, dim=dim), [3, 0, 8, 2]
    as_each_alone(softmax, lambda x: x.softmax(alone), lengths, values, torch.cat, **CLOSE)


def test_layers_and_norms():
    torch.manual_seed(0)
    layers = nn.Sequential(
        nn.Linear(6, 8), nn.LayerNorm(8), nn.GELU(), nn.RMSNorm(8), nn.LogSoftmax(2)
    )
    values = noise((13, 6), torch.float32)

    def through(x):
        return layers.to(x.device)(x)

    as_each_alone(through, lambda x: through(x[None])[0], LENGTHS, values, torch.cat, **CLOSE)

    def whole(x, skipped=0):
        return functional.layer_norm(x, x.shape[skipped:])

    as_each_alone(partial(whole, skipped=1), whole, LENGTHS, values, torch.cat, **CLOSE)


def test_broadcasting_a_row_to_each_sequence():
    def centred(x, dim):
        return x - x.mean(dim, keepdim=True)

    values = noise((13, 5), torch.float32)
    as_each_alone(
        partial(centred, dim=1), partial(centred, dim=0), LENGTHS, values, torch.cat, **CLOSE
    )


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.int16])
@pytest.mark.parametrize("inner", [(), (2, 3)])
def test_padding_and_back(dtype, inner):
    def padded(offsets, values, length):
        x = jagged(values, offsets, max_seqlen=7)
        return x.to_padded_tensor(-2, (4, length, *inner))

    values = noise((13, *inner), dtype)
    for length in (7, 9):
        agree(with_gradients(partial(padded, length=length)), offsets_of(LENGTHS), values)
    agree(partial(padded, length=2), offsets_of([0, 5, 1, 0]) + 1, values)
    unpad = torch.ops.aten._padded_dense_to_jagged_forward
    agree(
        lambda x, offsets: unpad(x.mT, [offsets]),
        noise((4, 3, 8), dtype),
        offsets_of(LENGTHS).int(),
    )


def test_construction_and_taking_apart():
    def built(values, lengths):
        x = torch.nested.nested_tensor(list(values.split(LENGTHS)), layout=torch.jagged)
        same = torch.nested.as_nested_tensor(list(x.unbind()), layout=torch.jagged)
        with_holes = torch.nested.narrow(x.to_padded_tensor(0), 1, 0, lengths, torch.jagged)
        counted = jagged(values, None, lengths=lengths)
        return same.offsets(), x[2], with_holes.contiguous().values(), counted.unbind()

    agree(built, noise((13, 4), torch.float32), torch.tensor(LENGTHS))


def attention_cases(
    query_lengths, key_lengths, width, heads=(4, 2), dtype=torch.float32, **options
):
    attend = partial(functional.scaled_dot_product_attention, enable_gqa=True, **options)

    def on_jagged(offsets, *operands):
        bounds = offsets[0], *[offsets[1]] * 2
        pairs = zip(operands, bounds, strict=True)
        return attend(*(jagged(*pair).transpose(1, 2) for pair in pairs)).transpose(1, 2).values()

    def alone(_, q, k, v):
        parts = zip(q.split(query_lengths), k.split(key_lengths), v.split(key_lengths), strict=True)
        return torch.cat(
            [attend(*(x.transpose(0, 1) for x in part)).transpose(0, 1) for part in parts]
        )

    offsets = torch.stack([offsets_of(query_lengths), offsets_of(key_lengths)])
    shapes = [(sum(query_lengths), heads[0], width), *[(sum(key_lengths), heads[1], width)] * 2]
    operands = [noise(shape, dtype, seed) / 3 for seed, shape in enumerate(shapes)]
    return on_jagged, alone, offsets, operands


def check_attention(*arguments, tolerance=CLOSE, **options):
    on_jagged, alone, offsets, operands = attention_cases(*arguments, **options)
    agree(with_gradients(on_jagged), offsets, *operands, oracle=with_gradients(alone), **tolerance)


@pytest.mark.kernels
@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_with_empty_and_unequal_sequences(is_causal):
    check_attention(
        [3, 0, 18, 1, 2], [5, 2, 9, 1, 0], 5, heads=(2, 1), is_causal=is_causal, scale=0.7
    )


@pytest.mark.kernels
@pytest.mark.large
def test_attention_over_several_blocks():
    lengths = [64, 1, 131, 0, 32, 200, 15]
    check_attention(lengths, lengths, 40, is_causal=True)
    check_attention(lengths, lengths[::-1], 136)
    check_attention(
        lengths, lengths, 32, dtype=torch.bfloat16, tolerance={"rtol": 3e-2, "atol": 6e-2}
    )


def test_heads_too_wide_for_the_kernels():
    check_attention([2, 3], [4, 1], 520, tolerance={"rtol": 1e-4, "atol": 1e-4})


def test_dropout_in_attention_is_the_same_in_both_passes_and_differs_between_sequences():
    attend, _, offsets, (q, k, _) = attention_cases([20, 20], [20, 20], 20, (1, 1), dropout_p=0.5)
    v = torch.eye(20).repeat(2, 1)[:, None].custom().requires_grad_()
    weights = attend(offsets.custom(), q.custom(), k.custom(), v)
    is_dropped = (weights == 0).view(2, 20, 20)
    assert 0.4 < is_dropped.float().mean() < 0.6 and not is_dropped[0].equal(is_dropped[1])
    (grad,) = torch.autograd.grad(weights.sum(), v)
    assert_same(grad[:, 0, 0], weights.detach().cpu().view(2, 20, 20).sum(1).flatten(), **CLOSE)


def test_second_derivatives_of_the_values():
    """PyTorch's jagged tensors have none, but a first one with `create_graph` takes these paths."""
    *_, offsets, operands = attention_cases([3, 2], [2, 4], 4, dtype=torch.float64)
    offsets, operands = offsets.custom(), [each.custom().requires_grad_() for each in operands]

    def attend(*given):
        heads = [each.transpose(0, 1) for each in given]
        return attention.attend(heads, *offsets, 0.0, False, None, True)

    assert torch.autograd.gradgradcheck(attend, operands, fast_mode=True)
    for function in (reductions.jagged_softmax, partial(reductions.jagged_sum, averages=True)):
        assert torch.autograd.gradgradcheck(
            function, (operands[0].flatten(1), offsets[0]), fast_mode=True
        )


USES = {
    "sum": lambda x: x.sum(1),
    "max": lambda x: x.max(1),
    "softmax": lambda x: x.softmax(1),
    "padding": lambda x: x.to_padded_tensor(0, (3, 8, 2, 4)),
    "attention": lambda x: functional.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3),
    "unbind": lambda x: x.unbind(),
}


@pytest.mark.kernels
@pytest.mark.parametrize("mode", ["immediate", "deferred"])
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("offsets", [[-1, 2, 5, 8], [0, 6, 5, 8], [0, 2, 5, 9], [0, 2**62, 5, 8]])
def test_bad_offsets_raise(offsets, use, mode):
    x = jagged(torch.ones(8, 2, 4).custom(), torch.tensor(offsets).custom())
    with pytest.raises(RuntimeError, match="offsets of a jagged"), torch.custom.bounds_check(mode):
        USES[use](x)


def test_memory_follows_the_rows_and_not_the_padding():
    lengths = [4000] + [1] * 4000
    values = torch.ones(sum(lengths), 2, 8).custom().requires_grad_()
    x = jagged(values, offsets_of(lengths).custom())
    with readback.strict():
        y = USES["attention"](x).transpose(1, 2).softmax(1)
        (y - y.mean(1, keepdim=True)).amax(1).sum().backward()
    assert (
        torch.custom.max_memory_allocated() < 20 * values.nbytes
    )  # padded, one tensor is 2,000 times


def test_new_lengths_need_no_new_plan(replaying):
    def step(count):
        lengths = torch.randint(20, 30, (count,)).tolist()
        values = torch.ones(sum(lengths), 2, 8).custom().requires_grad_()
        y = USES["attention"](jagged(values, offsets_of(lengths).custom())).transpose(1, 2)
        y.softmax(1).sum(1).sum().backward()

    for count in range(8, 20):
        step(count)
    with readback.track() as seen:
        step(21)
    assert not [reason for reason in seen.miss_reasons if "jagged" in reason[0]]


@pytest.mark.slow
def test_compiled():
    def pooled(x):
        return USES["attention"](x.sin()).transpose(1, 2).softmax(1).amax(1)

    def run(function):
        return with_gradients(lambda offsets, values: function(jagged(values, offsets)))

    operands = offsets_of(LENGTHS).custom(), noise((13, 2, 4), torch.float32).custom()
    torch.testing.assert_close(
        run(compiled(pooled, dynamic=None))(*operands), run(pooled)(*operands)
    )
