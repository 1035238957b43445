import pytest
import torch
from torch.nn.attention import flex_attention as flex

from agreement import agree, noise
from compiling import compiled, on_device, with_gradients

pytestmark = [
    pytest.mark.xdist_group("compiler"),
    pytest.mark.filterwarnings("ignore:flex_attention called without"),
    pytest.mark.filterwarnings("error:This flex_attention holds"),
]
CLOSE = {"rtol": 2e-4, "atol": 2e-4}


def operands(queries, keys, heads=2):
    shapes = (2, heads, queries, 8), (2, 1, keys, 8), (2, 1, keys, 12)
    return [noise(shape, torch.float32, seed) / 2 for seed, shape in enumerate(shapes)]


def in_window(b, h, q, k):
    return (k <= q - 2) & (q - k < 40)


def attend(query, key, value, slopes, block_mask):
    def score_mod(score, b, h, q, k):
        return (score / 5).tanh() * 5 - slopes[h] * (q - k).float().abs()

    return flex.flex_attention(query, key, value, score_mod, block_mask, enable_gqa=True)


def by_hand(query, key, value, slopes):
    q, k = torch.arange(query.shape[2])[:, None], torch.arange(key.shape[2])
    scores = (query @ key.mT / 8**0.5 / 5).tanh() * 5 - slopes[:, None, None] * (q - k).abs()
    is_seen = in_window(0, 0, q, k)
    return (scores.masked_fill(~is_seen, -1e30).softmax(3) * is_seen) @ value


def window_for(length):
    return flex.create_block_mask(in_window, None, None, length, length, "custom", 16)


@pytest.mark.kernels
def test_forward_with_a_score_mod_and_a_block_mask():
    fused, mask = compiled(attend), window_for(70)
    arguments = *operands(70, 70), torch.tensor([0.1, 0.3])
    agree(lambda *given: fused(*given, mask), *arguments, oracle=by_hand, **CLOSE)


@pytest.mark.parametrize("is_compiled", [True, False])
def test_gradients_reach_the_operands_and_what_is_captured(is_compiled):
    function, mask = compiled(attend) if is_compiled else attend, window_for(230)
    arguments = *operands(230, 230), torch.tensor([0.1, 0.3])
    both = with_gradients(lambda *given: function(*given, mask))
    agree(both, *arguments, oracle=with_gradients(by_hand), rtol=1e-3, atol=1e-3)


def test_the_forward_pass_holds_no_matrix_of_scores():
    def with_sums(*given):
        out, extra = flex.flex_attention(*given, return_aux=flex.AuxRequest(lse=True))
        return out, extra.lse

    query, key, value = operands(1024, 1024, heads=1)
    fused, placed = compiled(with_sums), on_device(query.clone().requires_grad_(), key, value)
    torch.custom.reset_peak_memory_stats()
    before, (_, sums) = torch.custom.memory_allocated(), fused(*placed)
    assert torch.custom.max_memory_allocated() - before < 1024 * 1024 // 2
    torch.testing.assert_close(sums.cpu(), (query @ key.mT / 8**0.5).logsumexp(3), **CLOSE)


def test_a_bad_index_in_a_score_mod_raises():
    with pytest.raises(IndexError, match="flex_attention"):
        compiled(attend)(*on_device(*operands(70, 70), torch.tensor([0.1])), window_for(70))


def test_a_score_mod_that_cannot_be_generated_still_works_and_says_so():
    def summed(query, key, value, table):
        return flex.flex_attention(
            query, key, value, lambda score, b, h, q, k: score + table[k].sum()
        )

    query, key, value = operands(5, 7, heads=1)
    table = noise((7, 3), torch.float32)
    with pytest.warns(UserWarning, match="holds all of its scores"):
        found = compiled(summed)(*on_device(query, key, value, table))
    torch.testing.assert_close(
        found.cpu(), (query @ key.mT / 8**0.5 + table.sum(1)).softmax(3) @ value
    )


@pytest.mark.parametrize("change", [lambda x, s: x * (s / 2), lambda x, s: x.clamp(max=s)])
def test_a_float_in_a_score_mod_may_change_between_calls(change):
    def tempered(query, key, value, s):
        return flex.flex_attention(query, key, value, lambda score, b, h, q, k: change(score, s))

    query, key, value = operands(5, 7, heads=1)
    fused = compiled(tempered, dynamic=None)
    for s in (2.5, 0.3, 1.7):
        wanted = change(query @ key.mT / 8**0.5, s).softmax(3) @ value
        torch.testing.assert_close(fused(*on_device(query, key, value), s).cpu(), wanted, **CLOSE)
