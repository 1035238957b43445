"""torch.func and forward-mode AD through ops whose kernels have only a backward pass."""

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import PackedSequence

from agreement import agree, noise
from torch_custom import grouped, quant

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def first(result):
    while isinstance(result, tuple):
        result = result[0]
    return result


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.LSTM, nn.GRU])
def test_tangents_through_cells_and_packed_sequences(kind):
    layer, sizes = kind(3, 4), torch.tensor([2, 2, 1])

    def tangent(x, direction):
        with forward_ad.dual_level():
            x = forward_ad.make_dual(x, direction)
            given = x if "Cell" in kind.__name__ else PackedSequence(x, sizes)
            return [
                part.detach() for part in forward_ad.unpack_dual(first(layer.to(x.device)(given)))
            ]

    agree(tangent, noise((5, 3), torch.float32), noise((5, 3), torch.float32, 1), **CLOSE)


def by_experts(x, w, ends):
    return torch.cat([x[:2] @ w[0].T, x[2:5] @ w[1].T, x[5:, :3] * 0])


def transformed(product):
    def run(x, w, ends):
        def loss(x, w):
            return product(x, w, ends).sin().sum()

        gradient = func.grad(loss, (0, 1))
        return (
            gradient(x, w),
            func.jvp(gradient, (x, w), (x.cos(), w.cos()))[1],
            func.vmap(gradient, (0, None))(torch.stack([x, -x]), w),
            func.grad(lambda x: gradient(x, w)[1].square().sum())(x),
        )

    return run


X, W = noise((6, 32), torch.float32) / 9, noise((2, 3, 32), torch.float32, 1) / 9
ENDS = torch.tensor([2, 5], dtype=torch.int32)


def test_grouped_products():
    agree(transformed(grouped.matmul_nt), X, W, ENDS, oracle=transformed(by_experts), **CLOSE)


def test_packed_grouped_products():
    def run(x, w, ends):
        packed = quant.quantize(w, "mxfp4")
        product, w = (by_experts, packed.dequantize()) if x.is_cpu else (grouped.matmul_nt, packed)
        gradient = func.grad(lambda x: product(x, w, ends).sin().sum())
        return func.vmap(gradient)(torch.stack([x, -x])), func.jvp(gradient, (x,), (x,))

    agree(run, X, W, ENDS, **CLOSE)


def test_function_transforms():
    def transforms(x, w):
        def loss(w, x):
            return functional.scaled_dot_product_attention(x @ w, x, x).tanh().sum()

        return (
            func.vmap(func.grad(loss), (None, 0))(w, x),
            func.jvp(lambda w: loss(w, x[0]), (w,), (w,))[1],
            func.hessian(lambda row: (row @ w).softmax(0)[0])(w[0]),
            func.functionalize(lambda w: w.clone().add_(1))(w),
        )

    x, w = noise((4, 3, 5, 8), torch.float32) / 3, noise((8, 8), torch.float32) / 9
    # The CPU's fused attention has no forward-mode derivative.
    agree(transforms, x, w, oracle=sdpa_kernel(SDPBackend.MATH)(transforms), rtol=1e-4, atol=1e-5)
