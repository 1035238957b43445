"""A read sees the writes before it and none after it, and results alias what they do in eager mode."""

import warnings

import pytest
import torch
from torch import tensor
from torch.nn import functional

from compiling import as_in_eager_mode, compiled, on_device, tracked

pytestmark = pytest.mark.xdist_group("compiler")


def grid(rows):
    return torch.arange(rows * 16.0).view(rows, 16)


def swap(a, b, at):
    held = a.clone()
    a.copy_(b)
    b.copy_(held)


def copy_then_change(a, b, at):
    a[:] = b[:]
    b.add_(1)


def drain(a, b, at):
    a[at] = 5.0
    taken = a.clone()
    a.zero_()
    return taken


def shift(a, b, at):
    a[1:] = a[:-1].clone()
    b[:, :4].copy_((b[:, :4] * 2)[:4].T[[0, 1, 2, 3, 0]])


def put_then_mirror(a, b, at):
    a[at] = a[at] + 100
    a.sub_(a.flip(0))


def bits_then_write(a, b, at):
    bits = a.view(torch.int16) + 1
    a[:, 1:] = 9
    b.view(torch.uint8)[at] = 0
    return bits.view(torch.int64), a.view(torch.uint8).sum()


def snapshot_then_put(a, b, at):
    b.copy_(a)
    a[at] = 1.0


def swap_rows_beside_a_lookup(a, b, at):
    old = a[0].clone()
    a[0] = b[0]
    b[0] = old
    return torch.arange(4, device=a.device)[at]


def put_one_row_from_another(a, b, at):
    a[at[:1]] = a[2:3].flip(1)
    before = a.sum(0)
    a[1:4][:, ::2] = a[:3, 1::2].clone()
    return before


def result_is_also_written(a, b, at):
    changed = a.index_put((at,), b[:2])
    a.copy_(changed)
    return changed


def through_a_flat_view(a, b, at):
    a.view(-1)[at] = b[0, :2]
    return a * 2


def write_beside_a_sum_that_overflows(a, b, at):
    a.add_(2.0**126)
    return a.mean(1)


PROGRAMS = [
    swap, copy_then_change, drain, shift, put_then_mirror, bits_then_write, snapshot_then_put,
    swap_rows_beside_a_lookup, put_one_row_from_another, result_is_also_written, through_a_flat_view,
    write_beside_a_sum_that_overflows,
]  # fmt: skip
ON_EACH_RUNTIME = (shift, put_then_mirror, put_one_row_from_another)


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(case, marks=[pytest.mark.kernels] * (case in ON_EACH_RUNTIME))
        for case in PROGRAMS
    ],
)
def test_reads_and_writes_keep_their_order(program):
    as_in_eager_mode(program, (grid(5), -grid(5), tensor([1, 3])))


def test_complex_inputs_keep_that_order_too():
    def program(a, b, at):
        before = a.real + 1
        a[at] = b[at]
        swap(a, b, at)
        return before

    as_in_eager_mode(program, (grid(5) * (1 + 2j), grid(5) * 1j, tensor([1, 3])))


def test_what_eager_mode_makes_anew_is_no_alias():
    def copies(x):
        product = x @ x.T
        unchanged = x + torch.zeros_like(x), x * torch.ones_like(x), x.clone(), torch.cat([x]), x**1
        return *unchanged, torch.native_dropout(x, 0.0, True)[0], product.clone(), product.clone()

    as_in_eager_mode(copies, (grid(2),))


def test_a_part_that_is_returned_too_is_no_view_of_the_whole():
    def stacked(x):
        peaks = x.amax(1, keepdim=True)
        return torch.stack([peaks, peaks], 2), peaks.unsqueeze(0)

    as_in_eager_mode(stacked, (grid(40).view(4, 10, 16),))


def test_results_that_are_views_keep_their_place():
    def views(x, n):
        x.sub_(x.flip(0))
        fresh = x + 1
        (listed,) = torch._foreach_add([x], 1)
        of_input = x[n:].T, x.view(torch.uint8).select(1, n), x[None].expand((2, *x.shape))
        of_fresh = fresh.view(torch.float32), fresh[-1], fresh.reshape(fresh.shape[::-1])
        return of_input, of_fresh, listed, listed.chunk(2)[1]

    def place(rows, n):
        return grid(rows).to("custom")[:, 1:-1], n

    as_in_eager_mode(views, (4, 2), (5, 3), place=place, options={"dynamic": True})


def test_a_cache_is_written_in_place():
    def append(cache, keys, at):
        cache[:1, 3:4] = keys
        cache.index_copy_(1, at, keys.expand(2, 1, 16))
        return cache[0, :5].sum(0)

    arguments = on_device(torch.zeros(2, 4096, 16), torch.ones(1, 1, 16), tensor([2]))
    fused = compiled(append)
    fused(*arguments)
    torch.custom.reset_peak_memory_stats()
    before = torch.custom.memory_allocated()
    assert fused(*arguments).tolist() == [2] * 16
    assert torch.custom.max_memory_allocated() - before < arguments[0].nbytes // 8


def test_inputs_that_come_to_overlap_are_noticed():
    def update(a, b, step):
        a.add_(step)
        return b * 2

    def two_rows(start):
        base = grid(4).to("custom")
        return base[:2], base[start : start + 2], start + 0.5

    with warnings.catch_warnings(action="error", category=UserWarning):
        as_in_eager_mode(update, (2,), place=two_rows)
        assert tracked(compiled(update), *two_rows(2)).launches <= 2
    with pytest.warns(
        UserWarning, match="without fusion, because it writes to an input that shares"
    ):
        as_in_eager_mode(update, (2,), (1,), (0,), (2,), place=two_rows)


@pytest.mark.kernels
def test_as_strided_sees_the_layout_of_eager_mode():
    def windows(x):
        gapped = (x.repeat(2, 2) + 1)[:, ::2]
        return gapped.as_strided((2, 4), (4, 1)) * 1.5, x[:, 1:].as_strided((1, 1), (1, 1)) + 1

    with warnings.catch_warnings(action="error", category=UserWarning):
        as_in_eager_mode(windows, (tensor([[0.0, 1]]),))


def test_a_write_through_windows_leaves_the_other_elements():
    def clear_windows(x):
        result = x + 1
        result.unfold(1, 2, 3).zero_()
        return result

    with pytest.warns(UserWarning, match="without fusion, because it writes through unfold"):
        as_in_eager_mode(clear_windows, (grid(2),))


def test_as_strided_follows_an_input_along_its_storage():
    def place(start):
        return (torch.arange(9.0, device="custom")[start : start + 4],)

    with pytest.warns(UserWarning, match="without fusion, because its as_strided"):
        as_in_eager_mode(lambda x: x.as_strided((2,), (3,), 1) * 2, (0,), (3,), place=place)
        as_in_eager_mode(lambda x: x.as_strided((6,), (1,)) * 2, (0,), (3,), (5,), place=place)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_the_backward_pass_notices_a_changed_input(mode):
    fused = compiled(lambda x, weight: x @ weight, mode=mode)
    for _ in range(2):
        x, weight = on_device(torch.ones(2, 2), torch.ones(2, 2))
        result = fused(x, weight.requires_grad_())
        x.zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            result.sum().backward()


def test_the_backward_pass_has_the_values_from_before_a_write():
    def forward(x, other, weight):
        result = (x + 1) * weight + other.clone() * weight
        x.zero_()
        return result, (weight @ weight).softmax(1).T

    gradients = []
    for version in (forward, compiled(forward)):
        x, other, weight = on_device(grid(16), -3 * grid(16), grid(16) / 500)
        result, view = version(x, other, weight.requires_grad_())
        other.zero_()
        total = result.sum() + functional.mse_loss(view * 1, weight.detach())
        if version is not forward:  # eager mode would refuse
            view.detach().zero_()
        gradients.append(torch.autograd.grad(total, weight))
    torch.testing.assert_close(*gradients)
