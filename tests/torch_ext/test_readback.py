import threading
import warnings

import pytest
import torch
from torch import nn

from agreement import assert_same, noise
from custom_backend import transfers
from torch_custom import _accounting, _memory, readback

X = noise((4, 4), torch.float32)


@pytest.fixture(autouse=True)
def allow_fallbacks(monkeypatch):
    monkeypatch.setenv("TORCH_CUSTOM_FALLBACK", "allow")


@torch.library.custom_op("test_readback::peeks", mutates_args=())
def peeks(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return (x.cpu() + torch.tensor(y.tolist())).to(x.device)


@torch.library.custom_op("test_readback::goes_underneath", mutates_args=())
def goes_underneath(x: torch.Tensor) -> torch.Tensor:
    transfers.download(memoryview(bytearray(4)), _memory.view_of(x), "explicit")
    return x.clone()


@torch.library.custom_op("test_readback::cpu_only", mutates_args=["x"], device_types="cpu")
def cpu_only(x: torch.Tensor) -> None:
    x[0] += 1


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
        lambda x: torch.complex(x, x + 1).conj() @ x.cfloat(),
        lambda x: torch.tril_indices(3, 3, device=x.device),
        lambda x: x.repeat(5000, 8)[::700, 3].lgamma_(),
        lambda x: nn.functional.conv1d(x[None], x[:2, :, None]),
        lambda x: cpu_only(x),
        batch_norm,
    ],
)
def test_a_fallback_gives_the_cpus_results_and_side_effects(op):
    host, device = X.clone(), X.to("custom")
    expected = op(host)
    with readback.track() as seen:
        actual = op(device)
    assert seen.fallbacks
    leaves = torch.utils._pytree.tree_leaves
    for got, wanted in zip(leaves([actual, device]), leaves([expected, host]), strict=True):
        if wanted is not None:
            assert got.is_custom
            assert_same(got, wanted)


def test_a_fallback_that_fails_writes_nothing():
    x = X.to("custom")
    with pytest.raises(RuntimeError, match="single memory location"):
        torch.lgamma(x[1:], out=x[:-1])
    with pytest.raises(RuntimeError, match="same device"):
        torch.dot(x[0], X[0])
    assert_same(x, X)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_layers(layer):
    torch.manual_seed(0)
    model = layer(4, 3)
    expected = torch.autograd.grad(model(X)[0].sum(), model.weight_hh_l0)[0]
    model.to("custom")
    actual = torch.autograd.grad(model(X.to("custom"))[0].sum(), model.weight_hh_l0)[0]
    assert_same(actual, expected, rtol=1e-5, atol=1e-6)


def test_a_transformer_encoder_infers_with_padding():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    padding = torch.tensor([[False, False, False, True]])
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        expected = model(X[None], src_key_padding_mask=padding)
        actual = model.to("custom")(X[None].to("custom"), src_key_padding_mask=padding.to("custom"))
    assert_same(actual[:, :3], expected[:, :3], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("use", [lambda x: x.to_sparse(), lambda x: X.to_sparse().to(x.device)])
def test_other_layouts_are_refused_by_name(use):
    with pytest.raises(NotImplementedError, match="needs a sparse tensor"):
        use(X.to("custom"))


def test_one_warning_for_each_op_at_the_users_line(monkeypatch):
    monkeypatch.delenv("TORCH_CUSTOM_FALLBACK")
    monkeypatch.setattr(_accounting, "_warned", set())
    x = X.to("custom")
    with warnings.catch_warnings(record=True, action="always") as caught:
        x.lgamma(), x.lgamma(), x.digamma()
    assert [str(one.message).split()[0] for one in caught] == [
        "aten::lgamma.out",
        "aten::digamma.out",
    ]
    assert {(one.category, one.filename) for one in caught} == {
        (readback.FallbackWarning, __file__)
    }


def test_policies(monkeypatch):
    x = X.to("custom")
    with warnings.catch_warnings(action="error"):
        x.erfinv()
    monkeypatch.setenv("TORCH_CUSTOM_FALLBACK", "error")
    with pytest.raises(readback.FallbackError, match=r"aten::erfinv.*TORCH_CUSTOM_FALLBACK=error"):
        x.erfinv()
    monkeypatch.setenv("TORCH_CUSTOM_FALLBACK", "quiet")
    with pytest.raises(ValueError, match="warn, allow or error, not 'quiet'"):
        x.erfinv()


def test_strict_refuses_before_anything_is_read_or_written():
    x = X.to("custom")
    with readback.strict(), readback.track() as seen:
        with readback.strict():
            pass
        with pytest.raises(NotImplementedError, match="aten::lgamma"):
            x.lgamma_()
        assert seen.downloads == 0
        assert x.cpu().equal(X) and x[0, 0].item() == X[0, 0] and x.tolist() == X.tolist()
        assert torch.empty(4, 4).copy_(x).equal(x.type_as(X))
    x.lgamma()


def test_strict_holds_on_autograds_threads():
    x, threads = X.to("custom").requires_grad_(), []
    y = x.lgamma()
    y.register_hook(lambda _: threads.append(threading.get_ident()))
    with readback.strict(), pytest.raises(readback.FallbackError, match="aten::digamma"):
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


def grouped_mm(x):
    return torch._grouped_mm(x, x[None], offs=torch.tensor([4], dtype=torch.int32, device="custom"))


@pytest.mark.parametrize(
    "name, op",
    [
        ("test_readback::peeks", lambda x: peeks(x, x)),
        ("test_readback::goes_underneath", goes_underneath),
        ("aten::_grouped_mm", grouped_mm),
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
            y.lgamma()
        y[0, 0].item()
    x.cpu(), x.lgamma()
    assert seen.fallbacks == inner.fallbacks == {"aten::lgamma.out": 1}
    assert (seen.downloads, seen.download_bytes, seen.uploads) == (2, 68, 2)
    assert seen.downloads_by_purpose == {"operand": 1, "scalar": 1}


def test_host_ops_follows_the_dispatcher():
    listed = readback.host_ops()
    assert {"aten::lgamma.out", "aten::convolution"} <= set(listed)
    assert not {"aten::index.Tensor_out", "aten::add.out", "aten::view", "aten::clone"} & set(
        listed
    )
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("lgamma.out", lambda x, out: out, "PrivateUse1")
        assert "aten::lgamma.out" not in readback.host_ops()
