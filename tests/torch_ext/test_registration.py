import pytest
import torch

from torch_custom import readback
from torch_custom._dispatch.registration import COO, DENSE, composite, define, kernel

seen = []


class Misleading(torch.Tensor):
    shape = (99,)


def halves(x):
    seen.append(type(x))
    return NotImplemented if x.dtype == torch.int64 else (x * 0.5, x.new_ones(x.shape))


split = define(
    "_torch_custom::split(Tensor x, *, Tensor(a!) half, Tensor(b!) ones) -> (Tensor(a!), Tensor(b!))"
)
kernel(split.name())(halves)
torch.library.impl(split.name(), "CPU")(lambda x, *, half, ones: (half.fill_(7), ones.fill_(8)))
size = define("_torch_custom::size(Tensor x) -> int")
composite(size.name())(lambda x: x.shape[0])
rank = define("_torch_custom::rank(Tensor x) -> int")
kernel(rank.name(), on=(DENSE, COO))(lambda x: x.dim())


def test_fresh_results_are_fitted_into_the_users_outs():
    x, half, ones = (torch.full((n,), 4.0, device="custom") for n in (2, 0, 2))
    results = split(x.as_subclass(Misleading), half=half, ones=ones)
    assert [tensor.tolist() for tensor in (*results, half, ones)] == [[2, 2], [1, 1]] * 2
    assert seen[-1] is torch.Tensor
    with pytest.raises(RuntimeError, match="Expected out tensor to have dtype"):
        split(x, half=half.long(), ones=ones)


def test_a_declined_call_is_a_counted_fallback(monkeypatch):
    monkeypatch.setenv("TORCH_CUSTOM_FALLBACK", "allow")
    x, half, ones = torch.zeros(3, 1, dtype=torch.int64, device="custom").unbind()
    with readback.track() as tracker:
        split(x, half=half, ones=ones)
    assert (half.item(), ones.item(), tracker.fallbacks) == (7, 8, {"_torch_custom::split": 1})


def test_composites_and_sparse_kernels_take_the_same_route():
    x = torch.ones(3, 2, device="custom")
    assert size(x.as_subclass(Misleading)) == 3
    assert (rank(x), rank(x.to_sparse())) == (2, 2)
