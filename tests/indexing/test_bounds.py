"""A bad index is an ordinary exception: the CPU's, with nothing written."""

import sys
import threading
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from hypothesis import given
from hypothesis import strategies as st

from agreement import agree, assert_same, laid_out, noise, same_error
from custom_backend.kernels.core import bounds
from custom_backend.runtime import devices
from torch_custom import readback

pytestmark = pytest.mark.kernels
X = noise((5, 5), torch.float32)


def columns(i):
    return i[:, None].expand(len(i), 5)


def values(x, i):
    return x.new_ones(len(i), 5)


def bag(mode):
    return lambda x, i: F.embedding_bag(i, x, i.new_zeros(1), mode=mode)


# Each takes a 5 x 5 tensor and a 1-D index.
WRAPPING = {
    "index": lambda x, i: x[i],
    "index, second tensor": lambda x, i: x[i * 0, i],
    "index, later dimension": lambda x, i: x[:, i],
    "index out": lambda x, i: torch.ops.aten.index.Tensor_out(x + 1, [i], out=x[: len(i)]),
    "index_put_": lambda x, i: x.index_put_((i,), values(x, i)),
    "index_put_ accumulate": lambda x, i: x.index_put_((i, i * 0), x.new_ones(()), True),
    "index_fill_": lambda x, i: x.index_fill_(1, i, 0),
    "take": lambda x, i: x[0].take(i),
    "take, strided": lambda x, i: x[:, 0].take(i),
    "put_": lambda x, i: x[0].put_(i, x.new_ones(len(i))),
}
NOT_WRAPPING = {
    "index_select 0": lambda x, i: x.index_select(0, i),
    "index_select 1": lambda x, i: x.index_select(1, i),
    "index_select out": lambda x, i: torch.index_select(x + 1, 0, i, out=x[: len(i)]),
    "gather": lambda x, i: x.gather(1, i[None]),
    "gather out": lambda x, i: torch.gather(x + 1, 0, columns(i), out=x[: len(i)]),
    "scatter_": lambda x, i: x.scatter_(0, columns(i), values(x, i)),
    "scatter_ value": lambda x, i: x.scatter_(1, i[None], 2.0),
    "scatter out": lambda x, i: torch.scatter(x + 1, 0, columns(i), values(x, i), out=x),
    "scatter_add_": lambda x, i: x.scatter_add_(0, columns(i), values(x, i)),
    "scatter_reduce_ mean": lambda x, i: x.scatter_reduce_(
        0, columns(i), values(x, i), "mean", include_self=False
    ),
    "index_add_": lambda x, i: x.index_add_(0, i, values(x, i)),
    "index_add_ alpha": lambda x, i: x.index_add_(0, i, values(x, i), alpha=2),
    "index_add_ 1-D": lambda x, i: x[0].index_add_(0, i, x.new_ones(len(i))),
    "index_copy_": lambda x, i: x.index_copy_(0, i, values(x, i)),
    "index_reduce_": lambda x, i: x.index_reduce_(0, i, values(x, i), "amax"),
    "index_reduce_ without self": lambda x, i: x.index_reduce_(
        0, i, values(x, i), "amax", include_self=False
    ),
    "embedding": lambda x, i: F.embedding(i, x),
    "embedding_bag sum": bag("sum"),
    "embedding_bag max": bag("max"),
}
OPS = WRAPPING | NOT_WRAPPING
every_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


def on_device(*indices):
    return X.to("custom"), torch.tensor(indices, dtype=torch.int64, device="custom")


def test_messages():
    errors = (f"{name}: {same_error(op, X, torch.tensor([0, 7, 2]))}" for name, op in OPS.items())
    assert_expected_inline(
        "\n".join(errors),
        """\
index: IndexError: index 7 is out of bounds for dimension 0 with size 5
index, second tensor: IndexError: index 7 is out of bounds for dimension 1 with size 5
index, later dimension: IndexError: index 7 is out of bounds for dimension 0 with size 5
index out: IndexError: index 7 is out of bounds for dimension 0 with size 5
index_put_: IndexError: index 7 is out of bounds for dimension 0 with size 5
index_put_ accumulate: IndexError: index 7 is out of bounds for dimension 0 with size 5
index_fill_: IndexError: index 7 is out of bounds for dimension 1 with size 5
take: IndexError: out of range: tried to access index 7 on a tensor of 5 elements.
take, strided: IndexError: out of range: tried to access index 7 on a tensor of 5 elements.
put_: IndexError: out of range: tried to access index 7 on a tensor of 5 elements.
index_select 0: IndexError: index out of range in self
index_select 1: RuntimeError: INDICES element is out of DATA bounds, id=7 axis_dim=5
index_select out: IndexError: index out of range in self
gather: RuntimeError: index 7 is out of bounds for dimension 1 with size 5
gather out: RuntimeError: index 7 is out of bounds for dimension 0 with size 5
scatter_: RuntimeError: index 7 is out of bounds for dimension 0 with size 5
scatter_ value: RuntimeError: index 7 is out of bounds for dimension 1 with size 5
scatter out: RuntimeError: index 7 is out of bounds for dimension 0 with size 5
scatter_add_: RuntimeError: index 7 is out of bounds for dimension 0 with size 5
scatter_reduce_ mean: RuntimeError: index 7 is out of bounds for dimension 0 with size 5
index_add_: RuntimeError: index 7 is out of bounds for dimension 0 with size 5
index_add_ alpha: IndexError: index out of range in self
index_add_ 1-D: IndexError: index out of range in self
index_copy_: IndexError: index_copy_(): index 7 is out of bounds for dimension 0 with size 5
index_reduce_: IndexError: index out of range in self
index_reduce_ without self: IndexError: index 7 is out of bounds for dimension 0 with size 5
embedding: IndexError: index out of range in self
embedding_bag sum: RuntimeError: Index 1 of input takes value 7 which is not in the valid range [0, 5)
embedding_bag max: RuntimeError: embedding_bag: Expected idx >= 0 && idx < num_embeddings but found idx to be 7""",
    )


@every_op
@pytest.mark.parametrize("bad", [5, -6, 2**32, 2**63 - 1, -(2**63)])
def test_out_of_range_raises_and_changes_nothing(op, bad):
    same_error(op, X, torch.tensor([0, bad, 2]))
    agree(op, X, torch.tensor([0, 4, 2]))


@pytest.mark.parametrize("name", OPS)
def test_negative_indices_wrap_only_where_the_cpus_do(name):
    (agree if name in WRAPPING else same_error)(OPS[name], X, torch.tensor([0, -1, -5]))


@given(st.data(), st.integers(2, 700), st.sampled_from([torch.int64, torch.int32]))
def test_the_first_offender_is_named(data, count, dtype):
    rows, cols = (torch.zeros(count, dtype=dtype) for _ in range(2))
    for index in (rows, cols, cols):
        index[data.draw(st.integers(0, count - 1))] = data.draw(st.integers(5, 10**6))
    same_error(lambda x, r, c: x[r, c], X, data.draw(laid_out(rows)), data.draw(laid_out(cols)))
    same_error(lambda x, c: x.index_put_((c,), x.new_ones(())), X, data.draw(laid_out(cols)))


def test_empty_dimensions():
    seven = torch.tensor([7])
    same_error(lambda x, i: x[i], torch.zeros(0, 5), seven)
    same_error(lambda x, i: x.gather(0, i), torch.zeros(0), seven)
    same_error(lambda x, i: x.index_select(0, i), torch.zeros(0), seven)
    same_error(lambda x, i: x.index_select(0, i), torch.zeros(5, 0), seven)
    same_error(lambda x, i: x.scatter_(0, i, 1.0), torch.zeros(0), seven)
    agree(lambda x, i: x[i], torch.zeros(5, 0), seven)


def test_a_short_source_for_masked_scatter():
    same_error(lambda x, source: x.masked_scatter_(x == x, source), X, torch.ones(24))


def test_a_failed_op_does_not_resize_its_out():
    x, i = on_device(9)
    out = x.new_empty(0)
    with pytest.raises(IndexError):
        torch.index_select(x, 0, i, out=out)
    assert out.shape == (0,)


@every_op
def test_download_counts(op):
    def downloads(mode, *indices, raises=False):
        x, i = on_device(*indices)
        outcome = pytest.raises((IndexError, RuntimeError)) if raises else nullcontext()
        with torch.custom.bounds_check(mode), readback.track() as seen, outcome:
            op(x, i)
        assert set(seen.downloads_by_purpose) <= {"status"} and not seen.fallbacks
        return seen.downloads

    assert downloads("immediate", 0, 1) == 1
    assert downloads("immediate", 0, 7, raises=True) == 2
    assert downloads("deferred", 0, 1) == 0
    if "bag" not in op.__qualname__:  # a bag without ids is not an empty op
        assert downloads("immediate") == 0


@pytest.mark.parametrize("mode", ["immediate", "deferred"])
def test_masks_and_zero_dim_indices_add_one_read(mode):
    x, i = on_device(1, 3)
    mask, per_op = x[:, 0] == x[:, 0], int(mode == "immediate")
    cases = [
        (lambda: x[mask], 1),
        (lambda: x[x > 0], 1),
        (lambda: x[i[0]], 1),
        (lambda: x[mask, i[:1]], 1 + per_op),
        (lambda: x.index_put_((mask,), x.new_ones(())), 0),
        (lambda: x.masked_scatter_(mask, x + 1), per_op),
    ]
    for case, expected in cases:
        with torch.custom.bounds_check(mode):
            x[i]  # in deferred mode, leaves a check to settle
            with readback.track() as seen:
                case()
        assert seen.downloads == expected


@every_op
def test_deferred_raises_on_leaving_and_changes_nothing(op):
    x, i = on_device(0, 7, 2)
    with pytest.raises((IndexError, RuntimeError)) as expected:
        op(X.clone(), i.cpu())
    reached_the_end = False
    with pytest.raises(expected.type) as raised, torch.custom.bounds_check("deferred"):
        op(x, i)
        i.zero_()  # the message must not depend on the index still being there
        reached_the_end = True
    assert reached_the_end
    assert str(raised.value) == str(expected.value)
    assert "index 7, at position [" in raised.value.__notes__[0]
    assert_same(x, X)


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.cpu(),
        lambda x: x[0, 0].item(),
        lambda x: x[x > 0],
        lambda x: torch.accelerator.synchronize(),
    ],
)
def test_deferred_raises_once_at_the_next_wait(wait):
    x, i = on_device(9)
    with torch.custom.bounds_check("deferred"):
        x.index_select(0, i)
        with pytest.raises(IndexError) as raised:
            wait(x)
        wait(x)
    assert (
        'aten::index_select, which ran under bounds_check("deferred")' in raised.value.__notes__[1]
    )


def test_while_an_error_is_pending():
    x, good = on_device(1, 2)
    with pytest.raises(IndexError, match="index 8 "), torch.custom.bounds_check("deferred"):
        x[good * 4]
        x.gather(0, columns(good * 9))
        x[good] = 5.0
        reads = x[good], x[good, good], F.embedding_bag(good[None], x)
        unchecked = x + 1
    assert_same(x, X)
    assert_same(unchecked, X + 1)
    assert not any(read.any() for read in reads)


def test_the_mode_holds_on_autograds_threads(queued):
    x, i = on_device(1, 1)
    picked = x.requires_grad_()[i]
    with torch.custom.bounds_check("deferred"), readback.track() as seen:
        picked.backward(torch.ones_like(picked))
    assert seen.downloads == 0 and seen.launches > 0


def test_modes_nest_and_bad_names_are_refused():
    x, i = on_device(9)
    with (
        torch.custom.bounds_check("deferred"),
        torch.custom.bounds_check("immediate"),
        pytest.raises(IndexError),
    ):
        x[i]
    with pytest.raises(ValueError, match="'off'"), torch.custom.bounds_check("off"):
        pass


def test_an_interrupt_between_check_and_read_leaves_no_error_behind(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    x, i = on_device(9)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(bounds._Status, "read", interrupt)
        x[i]
    assert_same(x[i * 0], X[:1])


@pytest.mark.large
def test_threads_get_their_own_errors_and_results():
    failures = []

    def work(number):
        x = torch.zeros(5, device="custom")
        good, bad = (torch.tensor([value], device="custom") for value in (number, 100 + number))
        try:
            for _ in range(60):
                x.index_put_((good,), x.new_ones(()), True)
                with pytest.raises(IndexError, match=f"index {100 + number} "):
                    x[bad]
                x = x + number - number
            assert x.tolist() == [60 * (slot == number) for slot in range(5)]
        except BaseException as error:
            failures.append(error)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    finally:
        sys.setswitchinterval(interval)
    assert not failures


def test_an_interrupt_in_a_compiled_call_leaves_no_error_for_the_next():
    x, bad = torch.ones(2, device="custom"), torch.tensor([5], device="custom")
    with pytest.raises(KeyboardInterrupt), devices.get(0).deferring_lock:
        x[bad]
        raise KeyboardInterrupt
    assert x[bad - 5].item() == 1
