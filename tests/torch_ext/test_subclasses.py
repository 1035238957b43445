import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from agreement import agree, noise
from torch_custom._dispatch.registration import define, kernel


class Misleading(torch.Tensor):
    """Like the tensors of GGUF loaders, which give the shape of their unpacked weights."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    shape = torch.Size([7, 7])
    dtype = torch.int8

    def stride(self):
        return (1, 7)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + x,
        lambda x: x @ x,
        lambda x: torch.cat([x, x]),
        lambda x: x.sum(0),
        lambda x: torch.ops.aten.add_.Tensor(x, x) is x,
        lambda x: functional.scaled_dot_product_attention(x, x, x),
        lambda x: torch.ones(3, 3).copy_(x).tolist(),
    ],
)
def test_kernels_see_the_real_tensor(function):
    x = noise((3, 3), torch.float32)
    agree(lambda x: function(x.as_subclass(Misleading)), x, rtol=1e-5, atol=1e-5)


def test_an_out_is_resized():
    def run(x):
        out = x.new_empty(0).as_subclass(Misleading)
        assert torch.mul(x.T, 2, out=out) is out
        return out.as_subclass(torch.Tensor)

    agree(run, noise((2, 3), torch.float32))


@pytest.mark.filterwarnings("ignore::torch_custom.readback.FallbackWarning")
def test_the_fallback_sees_the_real_tensor():
    x = noise((3, 3), torch.float32)
    got = torch._compute_linear_combination(x.to("custom").as_subclass(Misleading), x.to("custom"))
    assert torch.equal(got.cpu(), torch._compute_linear_combination(x, x))


def test_lazy_modules_move_before_their_first_call():
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()).to("custom").half().float()
    assert model(torch.randn(2, 5, device="custom")).shape == (2, 3)
    assert (model[0].weight.shape, model[0].weight.device.type) == ((3, 5), "custom")


def test_a_kernel_may_conjugate_under_a_dispatch_mode():
    class Passing(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **(kwargs or {}))

    op = define("_torch_custom::twice_conjugate(Tensor x) -> Tensor")
    kernel(op.name())(lambda x: x.conj() * 2)
    with Passing():
        found = op(torch.tensor([1j], device="custom"))
    assert found.tolist() == [-2j]
