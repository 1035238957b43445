"""In compiled code too, a bad index is an ordinary exception, and a call that raises one changes nothing."""

import pytest
import torch
from torch.nn import functional

from agreement import agree, noise
from compiling import CLOSE, compiled, on_device, tracked

pytestmark = pytest.mark.xdist_group("compiler")
TABLE = noise((6, 20), torch.float32)
USES = {
    "index": (lambda x, i: x[i][0] + 1, -7),
    "embedding": (lambda x, i: functional.embedding(i, x).sum(), -1),
    "index_select": (lambda x, i: x.index_select(1, i) * 2, 20),
    "gather": (lambda x, i: x.gather(0, i.expand(4, 3)) * 2, 2**40),
    "nll_loss": (lambda x, i: functional.cross_entropy(x[:3], i), 20),
    "index_copy": (lambda x, i: x.index_copy_(0, i[2:], x[:1] * 2) + 1, -1),
    "index_put": (lambda x, i: x.index_put_((i,), x[0] * 2, accumulate=True) + 1, 6),
    "index_add": (lambda x, i: x.index_add_(0, i, x[:3] * 2) + 1, 6),
}
ON_EACH_RUNTIME = ("gather", "index_copy")


def ids(last=5):
    return torch.tensor([0, 2, last])


@pytest.mark.parametrize(
    "name",
    [pytest.param(use, marks=[pytest.mark.kernels] * (use in ON_EACH_RUNTIME)) for use in USES],
)
def test_each_op_raises_what_it_does_in_eager_mode(name):
    function, bad = USES[name]
    fused = compiled(function)
    error = agree(fused, TABLE, ids(bad), oracle=function, raises=True)
    assert f" {bad}, at position [" in error.__notes__[0]
    assert (
        name in error.__notes__[1] and f"in a compiled graph, at {__file__}:" in error.__notes__[1]
    )
    agree(fused, TABLE, ids(), oracle=function, **CLOSE)


def test_one_hot_checks_its_classes():
    def encoded(i):
        return functional.one_hot(i, 6) * 2

    agree(compiled(encoded), ids(6), oracle=encoded, raises=True)
    agree(compiled(encoded), ids(), oracle=encoded)


def many_writes(cache, total, counts, first, second):
    cache[first] = total
    total.add_(1)
    counts[1:3] += 1
    cache.index_copy_(0, first[:1], total[None] * 2)
    return cache.sum(1), torch.arange(6, device=cache.device)[second]


def checked_after_a_write(cache, total, counts, first, second):
    cache[first] = total
    counts.add_(1)
    return total[second + (cache.sum() > 1e9)]


def with_complex_input(cache, total, counts, first, second):
    total.mul_(1j)
    return cache[first], cache[second]


@pytest.mark.parametrize(
    "function, mode",
    [
        (many_writes, "default"),
        (many_writes, "reduce-overhead"),
        (checked_after_a_write, "default"),
        (with_complex_input, "reduce-overhead"),
    ],
)
def test_writes_to_inputs_wait_for_every_check(function, mode):
    total = TABLE[0] + (1j if function is with_complex_input else 1)
    fused, state = compiled(function, mode=mode), (TABLE, total, torch.arange(4))
    for first, second in [(5, 5), (6, 5), (5, 99), (4, 3)]:
        is_bad = max(first, second) > 5
        agree(fused, *state, ids(first), ids(second), oracle=function, raises=is_bad, **CLOSE)


def three_ops(x, total, i):
    total.add_(x[i].sum(0))
    return x.gather(0, i[None]), x.index_add(0, i, x[:3])


def test_a_call_reads_the_status_once_and_only_if_it_checks():
    arguments = on_device(TABLE, TABLE[0], ids())
    fused = compiled(three_ops)
    fused(*arguments)
    assert tracked(fused, *arguments).downloads_by_purpose == {"status": 1}
    assert not tracked(torch.compile(lambda x: x.sum(0) * 2), arguments[0]).downloads


def test_in_deferred_mode_the_error_waits_but_the_inputs_are_still_spared():
    x, total, good, bad = on_device(TABLE, TABLE[0], ids(), ids(6))
    fused = compiled(three_ops)
    fused(x, total.clone(), good)
    with pytest.raises(IndexError, match="aten::index"), torch.custom.bounds_check("deferred"):
        downloads = tracked(fused, x, total, bad).downloads
    assert downloads == 0 and torch.equal(total.cpu(), TABLE[0])


def test_a_compiled_call_can_be_captured():
    x, total, i = on_device(TABLE, TABLE[0], ids())
    fused, graph = compiled(three_ops), torch.custom.Graph()
    fused(x, total.clone(), i)
    with torch.custom.graph(graph):
        fused(x, total, i)
    graph.replay()
    i[2] = 6
    with pytest.raises(IndexError):
        graph.replay()
    torch.testing.assert_close(total.cpu(), TABLE[0] + TABLE[ids()].sum(0))


def test_a_bad_index_does_not_outlive_a_call_that_fails_otherwise():
    fused = compiled(lambda table, i, one: (table[i].sum() + one.expand(10**8).cumsum(0))[-1])
    table, good, bad, one = on_device(TABLE, ids(), ids(9), torch.ones(1))
    room = torch.custom.memory_reserved() + 200e6
    torch.custom.set_per_process_memory_fraction(
        room / torch.custom.get_device_properties().total_memory
    )
    try:
        with pytest.raises((IndexError, torch.OutOfMemoryError)):
            fused(table, bad, one)
    finally:
        torch.custom.set_per_process_memory_fraction(1.0)
    assert torch.equal(table[good].cpu(), TABLE[ids()])
