import threading
import warnings

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from agreement import assert_same, noise
from custom_backend.kernels.core import transfers
from torch_custom import readback
from torch_custom._device import memory
from torch_custom._fallback import accounting
from torch_custom._fallback import host as _fallback

X = noise((4, 4), torch.float32)


@pytest.fixture(autouse=True)
def allow_fallbacks(monkeypatch):
    monkeypatch.setenv("TORCH_CUSTOM_FALLBACK", "allow")


@torch.library.custom_op("test_readback::peeks", mutates_args=())
def peeks(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return (x.cpu() + torch.tensor(y.tolist())).to(x.device)


@torch.library.custom_op("test_readback::goes_underneath", mutates_args=())
def goes_underneath(x: torch.Tensor) -> torch.Tensor:
    transfers.download(memoryview(bytearray(4)), memory.view_of(x), "explicit")
    return x.clone()


@torch.library.custom_op("test_readback::cpu_only", mutates_args=["x"], device_types="cpu")
def cpu_only(x: torch.Tensor) -> None:
    x[0] += 1


class AllOnHost(TorchDispatchMode):
    """Takes away every op's kernel, so that the fallback meets every kind of schema."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.is_view or op.namespace != "aten" or "empty" in op.name():
            return op(*args, **kwargs or {})
        return _fallback.run_on_host(op, *args, **kwargs or {})


def hosted(x, **out):
    """An aten op that has no route on the device."""
    return torch._compute_linear_combination(x, x, **out)


def batch_norm(x):
    mean, variance = x.new_zeros(4), x.new_ones(4)
    return nn.functional.batch_norm(x, mean, variance, training=True), mean, variance


@pytest.mark.parametrize(
    "op",
    [
        lambda x: torch.lgamma(x[1:, ::2]),
        lambda x: x[1:].t().lgamma_(),
        lambda x: torch.lgamma(x[0], out=x[2]),
        lambda x: torch.lgamma(x, out=x.new_empty(0)),
        lambda x: torch.lgamma(x, out=x.new_empty(4, 8)[:, ::2]),
        lambda x: torch.linalg.qr(x, out=(x.new_empty(0), x.new_empty(0))),
        lambda x: torch.kthvalue(x[:1].expand(3, 4), 2),
        lambda x: torch.copysign(x.half(), -1.5),
        lambda x: torch.fmod(x.to(torch.int8), 3),
        lambda x: torch.linalg.eigvals(torch.complex(x, x + 1).conj()),
        lambda x: torch.tril_indices(3, 3, device=x.device),
        lambda x: x.repeat(5000, 8)[::700, 3].lgamma_(),
        lambda x: cpu_only(x),
        batch_norm,
    ],
)
def test_a_fallback_gives_the_cpus_results_and_side_effects(op):
    host, device = X.clone(), X.to("custom")
    expected = op(host)
    with readback.track() as seen, AllOnHost():
        actual = op(device)
    assert seen.fallbacks
    leaves = torch.utils._pytree.tree_leaves
    for got, wanted in zip(leaves([actual, device]), leaves([expected, host]), strict=True):
        if wanted is not None:
            assert got.is_custom
            assert_same(got, wanted)


def test_a_fallback_that_fails_writes_nothing():
    x = X.to("custom")
    with AllOnHost(), pytest.raises(RuntimeError, match="single memory location"):
        torch.lgamma(x[1:], out=x[:-1])
    with AllOnHost(), pytest.raises(RuntimeError, match="same device"):
        torch.dot(x[0], X[0])
    assert_same(x, X)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_other_layouts_are_refused_by_name():
    with pytest.raises(NotImplementedError, match="needs a nested tensor"):
        torch.nested.nested_tensor([X, X[:2]]).to("custom")


def test_one_warning_for_each_op_at_the_users_line(monkeypatch):
    monkeypatch.delenv("TORCH_CUSTOM_FALLBACK")
    monkeypatch.setattr(accounting, "_warned", set())
    x = X.to("custom")
    with warnings.catch_warnings(record=True, action="always") as caught:
        hosted(x), hosted(x), torch._masked_softmax(x, x > 0, 1, 2)
    assert [str(warning.message).split()[0] for warning in caught] == [
        "aten::_compute_linear_combination",
        "aten::_masked_softmax",
    ]
    assert {(warning.category, warning.filename) for warning in caught} == {
        (readback.FallbackWarning, __file__)
    }


def test_policies(monkeypatch):
    x = X.to("custom")
    with warnings.catch_warnings(action="error"):
        hosted(x)
    monkeypatch.setenv("TORCH_CUSTOM_FALLBACK", "error")
    with pytest.raises(
        readback.FallbackError,
        match=r"aten::_compute_linear_combination.*TORCH_CUSTOM_FALLBACK=error",
    ):
        hosted(x)
    monkeypatch.setenv("TORCH_CUSTOM_FALLBACK", "quiet")
    with pytest.raises(ValueError, match="warn, allow or error, not 'quiet'"):
        hosted(x)


def test_strict_refuses_before_anything_is_read_or_written():
    x = X.to("custom")
    with readback.strict(), readback.track() as seen:
        with readback.strict():
            pass
        with pytest.raises(NotImplementedError, match="aten::_compute_linear_combination"):
            hosted(x, out=x)
        assert seen.downloads == 0
        assert x.cpu().equal(X) and x[0, 0].item() == X[0, 0] and x.tolist() == X.tolist()
        assert torch.empty(4, 4).copy_(x).equal(x.type_as(X))
    hosted(x)


def test_strict_holds_on_autograds_threads(queued):
    x, threads = X.to("custom").requires_grad_(), []
    y = x * 2
    y.register_hook(lambda grad: threads.append(threading.get_ident()) or hosted(grad))
    with (
        readback.strict(),
        pytest.raises(readback.FallbackError, match="aten::_compute_linear_combination"),
    ):
        y.backward(torch.ones_like(y))
    assert threads != [threading.get_ident()]


def test_a_gradient_may_flow_back_to_a_cpu_leaf():
    x = X.clone().requires_grad_()
    with readback.strict():
        (x.to("custom") * 2).sum().backward()
    assert x.grad.equal(torch.full((4, 4), 2.0))


def test_saving_activations_on_the_cpu_is_the_users_own_transfer():
    x = X.to("custom").requires_grad_()
    with readback.strict(), torch.autograd.graph.save_on_cpu():
        (x * x).sum().backward()
    assert_same(x.grad, 2 * X)


@pytest.mark.parametrize(
    "name, op",
    [
        ("test_readback::peeks", lambda x: peeks(x, x)),
        ("test_readback::goes_underneath", goes_underneath),
    ],
)
def test_an_op_that_downloads_its_operands_is_a_fallback(name, op):
    x = X.to("custom")
    with readback.track() as seen:
        op(x), op(x)
    assert seen.fallbacks[name] == 2
    with readback.strict(), pytest.raises(readback.FallbackError, match=name):
        op(x)


def test_counts_are_live_then_final():
    with readback.track() as seen:
        x = X.to("custom")
        assert (seen.uploads, seen.launches, seen.downloads) == (1, 0, 0)
        y = x + 1
        assert seen.launches == 1
        with readback.track() as inner:
            hosted(y)
        y[0, 0].item()
    x.cpu(), hosted(x)
    assert seen.fallbacks == inner.fallbacks == {"aten::_compute_linear_combination": 1}
    assert (seen.downloads, seen.download_bytes, seen.uploads) == (2, 68, 2)
    assert seen.downloads_by_purpose == {"operand": 1, "scalar": 1}


def test_host_ops_follows_the_dispatcher():
    listed = readback.host_ops()
    assert {"aten::_compute_linear_combination", "aten::_spdiags"} <= set(listed)
    assert not {"aten::index.Tensor_out", "aten::add.out", "aten::view", "aten::clone"} & set(
        listed
    )
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_compute_linear_combination", lambda x, weights: x, "PrivateUse1")
        assert "aten::_compute_linear_combination" not in readback.host_ops()
