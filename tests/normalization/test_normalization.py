import math

import pytest
import torch
from torch.nn import functional

from agreement import agree, noise

CLOSE = {"rtol": 2e-5, "atol": 2e-5}


def with_gradients(function):
    def run(*inputs):
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        result = function(*inputs)
        grad = noise(result.shape, torch.float32, 9).to(result)
        return result, torch.autograd.grad(result, inputs, grad)

    return run


def group_norm(x, weight, bias):
    return functional.group_norm(x, 3, weight, bias)


def layer_norm(x, weight, bias):
    return functional.layer_norm(x, weight.shape, weight, bias)


@pytest.mark.kernels
@pytest.mark.parametrize("shape", [(19, 5), (3, 48), (2, 5, 19)])
def test_log_softmax(shape):
    agree(with_gradients(lambda x: x.log_softmax(1)), noise(shape, torch.float32), **CLOSE)


@pytest.mark.parametrize("shape", [(3, 150), (2, 5, 19), (2, 5, 3)])
def test_softmax(shape):
    agree(with_gradients(lambda x: x.softmax(1)), noise(shape, torch.float32), **CLOSE)


@pytest.mark.parametrize("dim", [0, 1])
def test_softmax_of_special_values(dim):
    x = noise((20, 20), torch.float32)
    x[0], x[1, 1:], x[2, 3], x[3, 4], x[4] = -math.inf, -math.inf, math.inf, math.nan, -1e30
    x = x if dim else x.t().contiguous()
    agree(lambda x: (x.softmax(dim), x.log_softmax(dim), torch._safe_softmax(x, dim)), x, **CLOSE)


@pytest.mark.parametrize("shape", [(2, 300_000), (1, 30_000, 16)])
def test_long_softmax_stays_accurate(shape):
    x = noise(shape, torch.float32) / 3
    agree(
        lambda x: x.softmax(1), x, oracle=lambda x: x.double().softmax(1).float(), rtol=2e-6, atol=0
    )


@pytest.mark.kernels
def test_norms_of_long_and_grouped_rows():
    weight = noise((150,), torch.float32, 1)
    for shape, norm in (((9, 150), layer_norm), ((1, 150, 19), group_norm)):
        function = with_gradients(lambda x, norm=norm: norm(x, weight.to(x), weight.to(x)))
        agree(function, noise(shape, torch.float32), **CLOSE)


def test_layer_norm():
    inputs = [
        noise(shape, torch.float32, n) for n, shape in enumerate([(3, 3, 150), (150,), (150,)])
    ]
    agree(with_gradients(layer_norm), inputs[0].transpose(0, 1), *inputs[1:], **CLOSE)


def test_group_norm():
    inputs = [noise(shape, torch.float32, n) for n, shape in enumerate([(3, 6, 3, 7), (6,), (6,)])]
    function = with_gradients(group_norm)
    x = inputs[0].contiguous(memory_format=torch.channels_last)
    result, _ = agree(function, x, *inputs[1:], **CLOSE)
    assert result.is_contiguous(memory_format=torch.channels_last)


def test_rms_norm_is_one_kernel():
    x, weight = noise((5, 40), torch.float64), noise((40,), torch.float64, 1)
    function = with_gradients(lambda x, weight: functional.rms_norm(x, [40], weight))
    result, _ = agree(function, x, weight, rtol=1e-12, atol=1e-12)
    assert result.grad_fn.name() == "FusedRmsNormBackward0"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_input_with_float32_weights(dtype):
    inputs = noise((4, 37), dtype), noise((37,), torch.float32, 1), noise((37,), torch.float32, 2)
    agree(with_gradients(layer_norm), *inputs, rtol=0.02, atol=0.1)


def test_layer_norm_ignores_a_large_mean():
    def scale(x):
        return torch.native_layer_norm(x, [3000], None, None, 1e-5)[2].float()

    agree(
        scale,
        noise((2, 3000), torch.float32) + 1e5,
        oracle=lambda x: scale(x.double()),
        rtol=1e-6,
        atol=0,
    )
    assert not functional.layer_norm(torch.full((2, 777), 0.1, device="custom"), [777]).any()


def test_empty_batches():
    weight = noise((4,), torch.float32)
    agree(with_gradients(layer_norm), torch.zeros(0, 4), weight, weight)
    agree(lambda x: x.softmax(1), torch.zeros(0, 4))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: functional.layer_norm(x, [3]),
        lambda x: functional.layer_norm(x, [4], x[0, :2]),
        lambda x: functional.layer_norm(x, [4], x[0].half()),
        lambda x: functional.layer_norm(x.long(), [4]),
        lambda x: torch.native_group_norm(x, None, None, 3, 4, 2, 2, 1e-5),
        lambda x: x.softmax(2),
    ],
)
def test_bad_calls(function):
    agree(function, noise((3, 4), torch.float32), raises=True)


def test_backward_refuses_moments_of_another_input():
    x = torch.ones(8, 4, device="custom")
    with pytest.raises(RuntimeError, match="for 8 rows"):
        torch.ops.aten.native_layer_norm_backward(
            x, x, [4], x[0], x[0], None, None, [True, False, False]
        )


def test_rescaling_by_norms():
    x, g = noise((5, 7), torch.float32), noise((5, 1), torch.float32, 1)
    agree(with_gradients(lambda v, g: torch._weight_norm(v, g, 0)), x, g, **CLOSE)
    agree(lambda x: x.renorm(2, 0, 7), x, **CLOSE)
    agree(
        lambda x, ids: functional.embedding(ids, x, max_norm=7), x, torch.tensor([1, 3, 1]), **CLOSE
    )
