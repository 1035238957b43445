"""The gate's `grouped` suite holds the products to float64 in every dtype. These cover the rest."""

import pytest
import torch

from agreement import agree, assert_same, noise
from custom_backend.kernels.matmul import grouped_mm as launcher
from torch_custom import readback
from torch_custom.grouped import matmul_nt, matmul_nt_backward


def operands(rows, k=9, n=11, extra=0, device="cpu"):
    shapes = [(sum(rows) + extra, k), (len(rows), n, k), (sum(rows) + extra, n)]
    whole = [(noise(shape, torch.int8, seed) % 5).float() for seed, shape in enumerate(shapes)]
    return [tensor.to(device) for tensor in (*whole, torch.tensor(rows).cumsum(0).int())]


def both_passes(x, w, grad, ends, strategy="auto"):
    backward = matmul_nt_backward(x, w, grad, ends, strategy=strategy)
    return matmul_nt(x, w, ends, strategy=strategy), *backward


@pytest.mark.kernels
@pytest.mark.parametrize("strategy", ["simple", "tiled"])
def test_uneven_and_empty_groups_and_leftover_rows(strategy):
    for rows, extra in [([2, 0, 13, 1], 3), ([0, 0], 2), ([0], 0)]:
        agree(lambda *given: both_passes(*given, strategy), *operands(rows, extra=extra))


def test_autograd_gives_what_the_backward_function_does():
    x, w, grad, ends = operands([3, 0, 4], device="custom")
    expected = matmul_nt_backward(x, w, grad, ends)
    for wanted in ([0, 1], [0], [1]):
        inputs = [tensor.detach().requires_grad_(n in wanted) for n, tensor in enumerate((x, w))]
        matmul_nt(*inputs, ends).backward(grad)
        assert all(inputs[n].grad.equal(expected[n]) for n in wanted)


def test_auto_gives_the_bytes_of_tiled_on_every_run():
    x, w, grad, ends = operands([40, 7], 300, 50, device="custom")
    given = (x.sin(), w.sin(), grad.sin(), ends)
    for first, second in zip(both_passes(*given), both_passes(*given, "tiled"), strict=True):
        assert_same(first, second.cpu())


@pytest.mark.parametrize("groups", [2, 300])
def test_launches_and_downloads_do_not_grow_with_the_groups(groups):
    x, w, grad, ends = operands([2] * groups, device="custom")
    both_passes(x, w, grad, ends)
    with readback.strict(), readback.track() as seen:
        both_passes(x, w, grad, ends)
        torch._grouped_mm(x, w.mT, ends)
    assert (seen.launches, seen.downloads_by_purpose) == (4, {"status": 3})


@pytest.mark.kernels
@pytest.mark.parametrize("strategy", ["simple", "tiled"])
@pytest.mark.parametrize(
    "ends, text",
    [
        ([-1, 2, 6], r"Group 0 ends at -1, which is outside the range \[0, 6\]"),
        ([2, 4, 7], r"Group 2 ends at 7, which is outside"),
        ([4, 2, 6], "must not decrease, but group 1 has length -2"),
        ([2**31 - 1, -(2**31), 6], "Group 0 ends at 2147483647"),
    ],
)
def test_bad_ends_raise_and_the_device_lives_on(ends, text, strategy):
    x, w, grad, good = operands([2, 2, 2], device="custom")
    bad = torch.tensor(ends, dtype=torch.int32, device="custom")
    with pytest.raises(RuntimeError, match=text):
        matmul_nt(x, w, bad, strategy=strategy)
    with pytest.raises(RuntimeError, match=text), torch.custom.bounds_check("deferred"):
        matmul_nt_backward(x, w, grad, bad, strategy=strategy)
    assert matmul_nt(x, w, good, strategy=strategy).sum() > 0


def test_a_strategy_that_does_not_fit_is_refused_by_name(monkeypatch):
    tiling = launcher.dot_tiling
    monkeypatch.setattr(
        launcher, "dot_tiling", lambda *given: tiling(*given)._replace(local_bytes=2**40)
    )
    x, w, _, ends = operands([2, 3], device="custom")
    with pytest.raises(NotImplementedError, match='"tiled" strategy needs'):
        matmul_nt(x, w, ends, strategy="tiled")
    assert matmul_nt(x, w, ends).equal(matmul_nt(x, w, ends, strategy="simple"))


@pytest.mark.parametrize(
    "misuse, text",
    [
        (lambda x, w, ends: matmul_nt(x, w, ends, strategy="fast"), "strategy must be"),
        (lambda x, w, ends: matmul_nt(x, w.mT, ends), r"x must be \[M, K\]"),
        (lambda x, w, ends: matmul_nt(x, w, ends.long()), "1-D int32"),
        (lambda x, w, ends: matmul_nt(x, w, ends[:1]), "2 groups, but ends has 1"),
        (lambda x, w, ends: matmul_nt(x, w, ends.cpu()), "same device"),
        (lambda x, w, ends: matmul_nt(x.half(), w, ends), "two float32"),
        (lambda x, w, ends: matmul_nt_backward(x, w, x, ends), "grad must have shape"),
        (lambda x, w, ends: torch._grouped_mm(x, w.mT), "offs is needed"),
    ],
)
def test_bad_arguments_are_named(misuse, text):
    x, w, _, ends = operands([2, 3], device="custom")
    with pytest.raises((RuntimeError, ValueError), match=text):
        misuse(x, w, ends)


def test_the_batched_form_and_the_functional_name():
    a, b = operands([8], 8, 8)[1].expand(3, -1, -1).clone(), operands([8, 8, 8], 8, 8)[1]
    agree(lambda a, b: torch.nn.functional.grouped_mm(a, b), a, b)
