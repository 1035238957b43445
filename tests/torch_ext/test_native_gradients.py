"""Ops whose autograd node is the shim's. See Note [Native gradients]."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from agreement import agree, noise
from torch_custom import grouped, quant, readback


def attention(rank):
    def make():
        return lambda x: F.scaled_dot_product_attention(*[x.view((1, 1, 2, 4, 32)[-rank:])] * 3)

    return make


def recurrent(kind, **options):
    def make():
        layer = kind(32, 8, **options).custom()
        return lambda x: layer(x.view(4, 2, 32) if options else x)[0]

    return make


def experts(pack):
    def make():
        weights = pack(torch.randn(2, 16, 32).custom())
        ends = torch.tensor([3, 8], dtype=torch.int32).custom()
        return lambda x: grouped.matmul_nt(x, weights, ends)

    return make


def packed_linear():
    weight = quant.quantize(torch.randn(16, 32).custom(), "mxint8")
    return lambda x: F.linear(x, weight)


LAYERS = {
    "attention": attention(4),
    "3-D attention": attention(3),
    "lstm": recurrent(nn.LSTM, num_layers=2, dropout=0.5),
    "gru": recurrent(nn.GRU, bidirectional=True, batch_first=True),
    "lstm cell": recurrent(nn.LSTMCell),
    "grouped": experts(torch.Tensor.requires_grad_),
    "packed groups": experts(lambda weights: quant.quantize(weights, "mxint8")),
    "packed linear": packed_linear,
}


@pytest.mark.parametrize("name", LAYERS)
def test_both_passes_are_repeated_without_python(name, replaying):
    layer, x, outcomes = LAYERS[name](), torch.randn(8, 32).custom().requires_grad_(), []
    for _ in range(3):
        torch.manual_seed(0)
        with readback.track() as seen:
            result = layer(x)
            outcomes.append((result, *torch.autograd.grad(result, x, result.detach())))
    assert not seen.miss_reasons
    assert not isinstance(result.grad_fn, torch.autograd.function.BackwardCFunction)
    torch.testing.assert_close(outcomes[-1], outcomes[0], rtol=0, atol=0)


def test_a_change_to_a_saved_tensor_is_noticed_in_a_repeated_call():
    for changes_result in (False, True) * 2:
        x = torch.randn(1, 2, 4, 8).custom().requires_grad_() * 2
        result = F.scaled_dot_product_attention(x, x, x)
        (result if changes_result else x).mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


@pytest.mark.parametrize("key_shape", [(2, 5, 8), (1, 5, 8), (5, 8)])
def test_a_result_that_is_not_saved_may_be_changed(key_shape):
    def run(query, key):
        leaves = query.requires_grad_(), key.requires_grad_()
        result = F.scaled_dot_product_attention(query, key, key).mul_(3)
        return torch.autograd.grad(result.sin().sum(), leaves)

    operands = (noise(shape, torch.float64) / 3 for shape in ((2, 4, 8), key_shape))
    agree(run, *operands, rtol=1e-9, atol=1e-12)


def test_a_grouped_product_has_a_second_derivative():
    def run(x, weights, ends):
        leaves = x.requires_grad_(), weights.requires_grad_()
        result = grouped.matmul_nt(x, weights, ends)
        slopes = torch.autograd.grad(result.sin().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), leaves)

    def by_group(x, weights, _):
        leaves = x.requires_grad_(), weights.requires_grad_()
        result = torch.cat([x[:2] @ weights[0].T, x[2:] @ weights[1].T])
        slopes = torch.autograd.grad(result.sin().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), leaves)

    x, weights = (noise(shape, torch.float32) / 9 for shape in ((5, 4), (2, 3, 4)))
    ends = torch.tensor([2, 5], dtype=torch.int32)
    agree(run, x, weights, ends, oracle=by_group, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["attention", "lstm", "gru", "packed linear"])
def test_batched_gradients(name):
    x = torch.randn(8, 32).custom().requires_grad_()
    result = LAYERS[name]()(x)
    grads = torch.randn(3, *result.shape).custom()

    def gradient(grad, **options):
        return torch.autograd.grad(result, x, grad, retain_graph=True, **options)[0]

    expected = torch.stack(list(map(gradient, grads)))
    for batched in (gradient(grads, is_grads_batched=True), torch.vmap(gradient)(grads)):
        torch.testing.assert_close(batched, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("activations", [None, "int8"])
def test_transforms_pass_through_a_packed_layer(activations):
    model = nn.Sequential(nn.Linear(32, 16)).custom()
    quant.quantize_(model, "mxint8", activations=activations)
    x, weight = torch.randn(3, 32).custom(), model[0].weight.dequantize()
    result, tangent = torch.func.jvp(model, (x,), (x.sin(),))
    torch.testing.assert_close(result, model(x))
    torch.testing.assert_close(tangent, x.sin() @ weight.T)
    torch.testing.assert_close(torch.vmap(torch.func.jacrev(model))(x), weight.expand(3, -1, -1))


def test_a_tangent_is_never_dropped():
    x = torch.randn(2, 32).custom()
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(lambda x: torch.ops.torch_custom.round_activations(x, "int8"), (x,), (x,))
