import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attention

from agreement import agree, noise
from torch_custom import readback

CLOSE = {"rtol": 1e-4, "atol": 2e-5}


def operands(queries, keys, width=8, value_width=8, heads=(2, 2), dtype=torch.float32):
    shapes = [(heads[0], queries, width), (heads[1], keys, width), (heads[1], keys, value_width)]
    return [noise((2, *shape), dtype, seed) / 3 for seed, shape in enumerate(shapes)]


def with_gradients(**options):
    def run(q, k, v, mask=None):
        inputs = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
        out = attention(*inputs, mask, **options)
        return out, *torch.autograd.grad(
            out, inputs, noise(out.shape, out.dtype).to(out.device) / 3
        )

    return run


@pytest.mark.kernels
@pytest.mark.parametrize("queries, keys", [(1, 19), (7, 5), (5, 19)])
def test_masks_and_grouped_queries(queries, keys):
    mask = noise((2, 1, queries, keys), torch.bool)
    mask[1, 0, 0] = False  # a query without any key gets zeros
    inputs = operands(queries, keys, 5, 3, heads=(4, 2))
    agree(with_gradients(enable_gqa=True, scale=0.7), *inputs, mask, **CLOSE)


@pytest.mark.kernels
@pytest.mark.large
@pytest.mark.parametrize("queries, keys", [(2, 300), (200, 150), (131, 290)])
def test_causal_over_several_blocks(queries, keys):
    mask = torch.ones(queries, keys, dtype=torch.bool)
    for is_causal in (True, False):
        inputs = operands(queries, keys, 40, 40)
        run = with_gradients(is_causal=is_causal)
        # The mask hides nothing, and newer CPUs refuse one beside is_causal.
        agree(run, *inputs, mask, oracle=lambda q, k, v, _, run=run: run(q, k, v), **CLOSE)


@pytest.mark.parametrize("layout", [lambda mask: mask, lambda mask: mask.t().contiguous().t()])
def test_a_mask_that_hides_whole_blocks(layout):
    distances = torch.arange(210)[:, None] - torch.arange(330) + 120
    window = layout((distances >= 0) & (distances < 20) & (torch.arange(210)[:, None] > 70))
    agree(with_gradients(), *operands(210, 330), window, **CLOSE)
    agree(with_gradients(), *operands(210, 330), window.float().log() - distances / 9, **CLOSE)


def test_additive_masks_other_ranks_and_float64():
    q, k, v = operands(9, 11, 70, 70, dtype=torch.float64)
    mask, close = noise((9, 11), torch.float64), {"rtol": 1e-10, "atol": 1e-12}
    agree(with_gradients(), q[0], k[0], v[0], mask, **close)
    agree(with_gradients(), torch.stack([q, -q]), k[None, :1], v[None, :1], mask, **close)


def test_dropout_is_unbiased_and_its_gradients_use_the_same_mask():
    q, k, _ = (tensor.to("custom").requires_grad_() for tensor in operands(40, 50))
    identity = torch.eye(50, device="custom").expand(2, 2, -1, -1).clone().requires_grad_()
    weights = attention(q, k, identity, dropout_p=0.25)  # with these values, the result shows them
    kept = weights.detach() != 0
    assert 0.72 < kept.float().mean() < 0.78
    expected = ((q @ k.mT / 8**0.5).softmax(-1) * kept / 0.75) @ identity
    grad = noise(weights.shape, torch.float32).to("custom")
    both = [(out, *torch.autograd.grad(out, (q, k, identity), grad)) for out in (weights, expected)]
    torch.testing.assert_close(*both, **CLOSE)
    assert not torch.equal(attention(q, k, identity, dropout_p=0.25), weights)


def test_memory_is_linear_in_the_sequence():
    length = 4096
    q = torch.ones(1, 1, length, 8, device="custom", requires_grad=True)
    torch.custom.reset_peak_memory_stats()
    before = torch.custom.memory_allocated()
    with readback.strict():
        attention(q, q, q, is_causal=True).sum().backward()
    assert torch.custom.max_memory_allocated() - before < 10 * q.nbytes < length * length


@pytest.mark.parametrize("rank", [3, 4])
def test_the_result_is_no_view(rank):
    x = torch.ones(2, 7, 3, 8, device="custom").transpose(1, 2)[(0,) * (4 - rank)]
    with torch.no_grad():
        out = attention(x, x, x)
    out += torch.ones((), device="custom", requires_grad=True)
    assert out.requires_grad


@pytest.mark.parametrize(
    "call",
    [
        lambda x, mask: attention(x, x[0], x[0]),
        lambda x, mask: attention(*[x[None]] * 3, mask),
        torch.autocast("custom")(lambda x, mask: attention(x, x, x, mask)),
        lambda x, mask: sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION)(attention)(x, x, x),
    ],
)
def test_other_ways_to_call_it_stay_linear(call):
    x = torch.ones(2, 2, 512, 8, device="custom")
    mask = torch.zeros(512, device="custom").expand(2, 512, 512)
    torch.custom.reset_peak_memory_stats()
    before = torch.custom.memory_allocated()
    call(x, mask)
    assert torch.custom.max_memory_allocated() - before < 4 * x.nbytes


def test_second_derivatives_and_a_masks_gradient():
    def penalty(q, k, v):
        q = q.detach().requires_grad_()
        (slope,) = torch.autograd.grad(attention(q, k, v).square().sum(), q, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), q)

    def by_mask(q, k, v, mask):
        mask = mask.detach().requires_grad_()
        return torch.autograd.grad(attention(q, k, v, mask).square().sum(), mask)

    agree(penalty, *operands(4, 5, value_width=3), **CLOSE)
    agree(by_mask, *operands(4, 5), noise((4, 5), torch.float32), **CLOSE)


def test_inference_mode_is_fused_too():
    q, k, v = (tensor.to("custom") for tensor in operands(5, 6))
    with torch.inference_mode(), readback.track() as seen:
        attention(q, k, v)
    assert seen.launches == 1


@pytest.mark.parametrize("misuse", [lambda q: (q, q[..., :3], q), lambda q: (q, q, q.half())])
def test_bad_operands_are_refused(misuse):
    agree(lambda q: attention(*misuse(q)), operands(4, 4)[0], raises=True)


@pytest.mark.kernels
def test_decoding_shares_keys_among_heads():
    mask = noise((2, 1, 1, 67), torch.bool)
    mask[1] = False
    inputs = operands(1, 67, 16, 16, heads=(3, 1))
    agree(lambda *all: attention(*all, enable_gqa=True), *inputs, mask, **CLOSE)


@pytest.mark.parametrize("queries, keys", [(1, 700), (3, 130), (8, 5)])
def test_few_queries_in_vectors(queries, keys):
    inputs = operands(queries, keys, 48, 80, heads=(6, 2))
    mask = noise((6, keys, queries), torch.float32).mT
    agree(with_gradients(enable_gqa=True), *inputs, mask, **CLOSE)
    agree(with_gradients(enable_gqa=True, is_causal=True), *inputs, **CLOSE)
    inputs[1][0, 0, 2, 5] = torch.nan
    agree(lambda *all: attention(*all, enable_gqa=True), *inputs, **CLOSE)


@pytest.mark.parametrize("queries", [1, 4, 20])
def test_a_weight_of_one_stays_one_in_the_gradient(queries):
    """Scores of thousands leave each query one key, and their last place is about 1e-3."""
    query, key, value = operands(queries, 3, 64, 64)
    strongest = (query @ key.mT).argmax(-1)
    value = value.custom().requires_grad_()
    attention(query.custom(), key.custom(), value, scale=1000.1).sum().backward()
    counts = torch.nn.functional.one_hot(strongest, 3).sum(-2).float()
    torch.testing.assert_close(value.grad[..., 0].cpu(), counts, rtol=0, atol=1e-6)


def test_few_queries_drop_the_weights_that_their_gradients_do():
    q, k, _ = (tensor.to("custom") for tensor in operands(3, 80, 16))
    identity = torch.eye(80, device="custom").expand(2, 2, -1, -1).clone().requires_grad_()
    weights = attention(q, k, identity, dropout_p=0.5)
    assert 0.4 < (weights == 0).float().mean() < 0.6
    (grad,) = torch.autograd.grad(weights.sum(), identity)
    torch.testing.assert_close(grad[..., 0], weights.sum(2), **CLOSE)


@pytest.mark.xdist_group("transformers")
def test_transformers_does_not_copy_a_cache_for_each_head():
    from transformers.integrations import sdpa_attention

    mask, key = torch.ones(1, 1, 1, 4, dtype=torch.bool), torch.ones(1, 2, 4, 8)
    shares = sdpa_attention.use_gqa_in_sdpa
    assert shares(mask, key.custom(), key.custom()) and not shares(mask, key, key)


@pytest.mark.parametrize("is_causal", [False, True])
def test_the_op_that_is_named_for_the_cpu(is_causal):
    def run(q, k, v, mask):
        inputs = [tensor.requires_grad_() for tensor in (q, k, v)]
        op = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        out, logsumexp = op(*inputs, is_causal=is_causal, attn_mask=mask)
        return out, logsumexp, *torch.autograd.grad(out.square().sum(), inputs)

    mask = noise((7, 5), torch.float32) / 3
    mask[2] = -torch.inf
    agree(run, *operands(7, 5, heads=(4, 2)), mask, **CLOSE)
