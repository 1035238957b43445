import copy

import pytest
import torch
from torch import nn

from agreement import agree, assert_same, noise
from torch_custom import readback

X = noise((9, 21), torch.float32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_lowers_products_and_keeps_sums_wide(dtype):
    torch.manual_seed(0)
    reference = nn.Linear(21, 5)
    layer, x = copy.deepcopy(reference).to("custom"), X.to("custom")
    with readback.strict(), torch.autocast("custom", dtype=dtype):
        y = layer(x)
        with readback.track() as seen:
            layer(y.new_empty(9, 21))
        results = [y, y.softmax(1), y.sum(), y.sum(dtype=dtype), y.exp(), y.addcmul(x[:, :5], y)]
        assert (x.double() @ x.double().T).dtype == torch.float64
        assert (X @ X.T).dtype == torch.float32
    assert seen.launches == 1, "the weights were cast again"
    assert [result.dtype for result in results] == [
        dtype,
        *[torch.float32] * 2,
        dtype,
        *[torch.float32] * 2,
    ]
    results[2].backward()
    reference(X).sum().backward()
    assert_same(layer.weight.grad, reference.weight.grad, rtol=2e-2, atol=0.1)


@pytest.mark.filterwarnings("ignore::torch_custom.readback.FallbackWarning")
@pytest.mark.parametrize(
    "function",
    [
        torch.fft.fftn,
        torch.linalg.svdvals,
        lambda x: x.quantile(0.3),
        lambda x: torch.polar(x, x),
        lambda x: torch.stft(x, 8, window=x[0, :8], return_complex=True),
    ],
)
def test_autocast_widens_what_has_no_narrow_kernel(function):
    results = []
    for device in ("custom", "cpu"):
        with torch.autocast(device, dtype=torch.bfloat16):
            results.append(function(X.bfloat16().to(device)).cpu())
    torch.testing.assert_close(*results)


def test_a_backward_pass_multiplies_what_autocast_left_in_two_dtypes():
    class Similarity(torch.autograd.Function):  # as in transformers' YOSO
        @staticmethod
        def forward(context, x):
            context.save_for_backward(weights := (x @ x.T / 999).acos())
            return weights @ x

        @staticmethod
        def backward(context, grad):
            return context.saved_tensors[0].T @ grad

    def gradient(x):
        with torch.autocast(x.device.type, torch.bfloat16):
            y = Similarity.apply(x.requires_grad_())
        return torch.autograd.grad(y.sum(), x)

    agree(gradient, X, rtol=2e-2, atol=0)
    agree(lambda x: x @ x.T.bfloat16(), X, raises=True)
