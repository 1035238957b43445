from functools import partial

import pytest
import torch
from torch.nn import functional

from agreement import agree, noise, same_error
from custom_backend.kernels.losses.ctc_loss import align
from torch_custom._device.memory import view_of

aten = torch.ops.aten
CLOSE = {"rtol": 2e-5, "atol": 2e-5}


def with_gradient(loss):
    def run(x, *rest):
        x = x.detach().requires_grad_()
        result = loss(x, *rest)
        return result, torch.autograd.grad(
            result, x, noise(result.shape, torch.float32, 9).to(result)
        )

    return run


@pytest.mark.parametrize(
    "shape, reduction",
    [
        pytest.param((9, 5), "none", marks=pytest.mark.kernels),
        pytest.param((9, 5), "mean", marks=pytest.mark.kernels),
        ((5,), "none"),
        ((5,), "sum"),
        ((40_000, 5), "mean"),
        ((2, 5, 3, 4), "mean"),
    ],
)
def test_nll_loss(shape, reduction):
    target = noise((shape[0], *shape[2:]) if len(shape) > 1 else (), torch.int64) % 5
    loss = partial(functional.nll_loss, reduction=reduction, ignore_index=2)
    weight = noise((5,), torch.float32).abs()
    agree(with_gradient(loss), noise(shape, torch.float32), target, weight, **CLOSE)


def test_nll_loss_with_nothing_to_count():
    x = noise((3, 5), torch.float32)
    agree(with_gradient(functional.nll_loss), x, torch.full((3,), -100), **CLOSE)
    agree(with_gradient(functional.nll_loss), x[:0], torch.zeros(0, dtype=torch.int64), **CLOSE)


@pytest.mark.parametrize("bad", [5, -1, 2**40])
def test_bad_class_raises_and_writes_nothing(bad):
    def forward(x, target, scalars):
        return torch.ops.aten.nll_loss_forward.output(
            x, target, None, 1, -100, output=scalars[0], total_weight=scalars[1]
        )

    def backward(x, target, scalars):
        return torch.ops.aten.nll_loss_backward(scalars[0], x, target, None, 1, -100, scalars[1])

    arguments = noise((3, 5), torch.float32), torch.tensor([-100, bad, 7]), torch.ones(2)
    for function in (forward, backward):
        assert same_error(function, *arguments) == f"IndexError: Target {bad} is out of bounds."


def test_bad_class_is_deferred():
    x, target = torch.ones(2, 5, device="custom"), torch.tensor([1, 9], device="custom")
    with torch.custom.bounds_check("deferred"):
        loss = functional.cross_entropy(x, target)
        with pytest.raises(IndexError, match=r"(?s)Target 9 is out of bounds.*nll_loss"):
            loss.item()


@pytest.mark.parametrize(
    "write",
    [
        lambda x, y, out: aten.binary_cross_entropy.out(x * 9, x, reduction=0, out=out),
        lambda x, y, out: aten.multi_margin_loss.out(x, y, reduction=0, out=out[:, 0]),
        lambda x, y, out: aten.multi_margin_loss_backward(x[0, 0], x, y, 1, 1, grad_input=out),
        lambda x, y, out: aten.multilabel_margin_loss_backward(
            x[0, 0], x, y[:, None].expand(2, 5), 1, x, grad_input=out
        ),
        lambda x, y, out: aten.nll_loss_backward(
            x[0, 0], x, y, None, 1, -100, x[0, 0], grad_input=out
        ),
    ],
)
def test_a_deferred_bad_target_leaves_out_alone(write):
    x, target = torch.ones(2, 5, device="custom"), torch.tensor([1, 9], device="custom")
    out = torch.full_like(x, 7)
    with (
        pytest.raises((IndexError, RuntimeError), match=r"9|between 0 and 1"),
        torch.custom.bounds_check("deferred"),
    ):
        write(x, target, out)
    assert out.tolist() == [[7] * 5] * 2


@pytest.mark.parametrize("target", [-100, 0])
def test_a_gradient_with_no_classes(target):
    def gradient(x, target, scalar):
        return aten.nll_loss_backward(scalar, x, target, None, 2, -100, scalar)

    arguments = torch.ones(2, 0), torch.tensor([target] * 2), torch.ones(())
    agree(gradient, *arguments, raises=target == 0)


@pytest.mark.parametrize(
    "loss, reduction",
    [
        (functional.mse_loss, "mean"),
        (partial(functional.smooth_l1_loss, beta=0.3), "none"),
        (partial(functional.huber_loss, delta=0.3), "sum"),
        (functional.binary_cross_entropy, "mean"),
    ],
)
def test_elementwise_losses(loss, reduction):
    x, target = (noise((3, 20), torch.float32, seed).sigmoid() for seed in (0, 1))
    agree(with_gradient(partial(loss, reduction=reduction)), x, target, **CLOSE)


def test_entropy_of_extreme_logits():
    def loss(x, target, weight):
        return functional.binary_cross_entropy_with_logits(x, target, weight, pos_weight=weight)

    for logit in (-200.0, -20.0, -1e-3, 0.0, 0.7, 20.0, 200.0):
        arguments = torch.full((20,), logit), torch.ones(20), torch.full((20,), 2.0)
        agree(loss, *arguments, rtol=1e-6, atol=0)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_margin_losses(reduction):
    x, labels = (
        noise((3, 4), torch.float32) / 3,
        torch.tensor([[3, 0, -1, 1], [-1, 2, 2, 2], [1, 1, 0, -1]]),
    )
    margin = partial(functional.multi_margin_loss, p=2, reduction=reduction)
    agree(with_gradient(margin), x, torch.tensor([3, 0, 1]), **CLOSE)
    agree(
        with_gradient(partial(functional.multilabel_margin_loss, reduction=reduction)),
        x,
        labels,
        **CLOSE,
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x, ids: functional.multi_margin_loss(x, ids[:, 0] + 4),
        lambda x, ids: functional.multilabel_margin_loss(x, ids - 2),
        lambda x, ids: functional.binary_cross_entropy(x + 2, x),
        lambda x, ids: functional.binary_cross_entropy(x, x / x),
        lambda x, ids: functional.nll_loss(x, ids[:, 0].int()),
        lambda x, ids: functional.nll_loss(x, ids[:, 0], x[0, :2]),
    ],
)
def test_bad_calls(function):
    agree(function, torch.zeros(3, 4), torch.zeros(3, 4, dtype=torch.int64), raises=True)


@pytest.mark.parametrize("concatenated", [False, True])
def test_ctc_loss(concatenated):
    def loss(x, targets, durations, counts):
        return functional.ctc_loss(
            x, targets, durations, counts, reduction="none", zero_infinity=True
        )

    # Repeated labels, a short input, an empty target, and a target too long for its input.
    targets = torch.tensor([[1, 1, 2], [3, 2, 0], [0, 0, 0], [1, 1, 1]])
    lengths = torch.tensor([9, 5, 4, 3]), torch.tensor([3, 2, 0, 3])
    x = noise((9, 4, 4), torch.float32).log_softmax(2)
    agree(
        with_gradient(loss),
        x,
        targets[targets > 0] if concatenated else targets,
        *lengths,
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.kernels
@pytest.mark.parametrize("backward", [False, True])
def test_alignments_give_the_likelihood_from_either_end(backward):
    x, labels = noise((9, 1, 4), torch.float32).log_softmax(2), torch.tensor([0, 1, 0, 1, 0, 2, 0])
    skips = torch.tensor([[0, 0, 0, 0, 0, 1, 0]]).bool()
    arrays = torch.full((1, 9, 7), -torch.inf), x[:, 0, labels][None].contiguous(), skips
    arrays = [array.to("custom") for array in (*arrays, torch.tensor([[9, 3]]))]
    align(*map(view_of, arrays), backward)
    paths = arrays[0].cpu()[0]
    ends = paths[0, :2] if backward else paths[-1, -2:]
    expected = functional.ctc_loss(x, labels[None, 1::2], [9], [3], reduction="sum")
    torch.testing.assert_close(-ends.logsumexp(0), expected)


def test_ctc_loss_refuses_a_bad_label():
    x, targets = torch.zeros(4, 1, 3, device="custom"), torch.tensor([[7]], device="custom")
    with pytest.raises(RuntimeError, match="index 7 is out of bounds"):
        functional.ctc_loss(x, targets, [4], [1])


def test_a_deferred_bad_target_leaves_every_out_alone():
    x, target = torch.ones(2, 5, device="custom"), torch.tensor([1, 9], device="custom")
    outs = [torch.full(shape, 7.0, device="custom") for shape in ((2,), (), (1,), (1, 2, 5))]
    with pytest.raises(IndexError), torch.custom.bounds_check("deferred"):
        aten.nll_loss_forward.output(x, target, None, 0, -100, output=outs[0], total_weight=outs[1])
    with pytest.raises((IndexError, RuntimeError)), torch.custom.bounds_check("deferred"):
        aten._ctc_loss.out(x[:, None], target[None], [2], [2], out0=outs[2], out1=outs[3])
    assert all((out == 7).all() for out in outs)
