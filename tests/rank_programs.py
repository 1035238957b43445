"""What the ranks of test_collectives.py run. They are apart so that the ranks can import them."""

import os
import time
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from custom_gate.comparing.operands import tensors_in
from custom_gate.suites._collective_programs import (
    ORACLES,
    all_gather_single,
    reduce_scatter_single,
)
from torch_custom import readback
from torch_custom.ops.collectives import exchanges
from torch_custom.ops.collectives.link import Link


def ones(me, *shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype).to(me.device)


def in_small_rounds(me, program, operands):
    with mock.patch.multiple(exchanges, ROUND_BYTES=200, _spare_staging=[]):
        results = program(me, operands)
    expected = ORACLES[program](me.number, me.size, operands)
    for got, wanted in zip(tensors_in(results), tensors_in(expected), strict=True):
        torch.testing.assert_close(got.cpu(), wanted, rtol=0, atol=0, equal_nan=True)


def traffic(me, name, round_bytes):
    """The bytes that this rank sends for a large tensor, as a share of it, and its largest message."""
    x, sizes, send = ones(me, round_bytes * 5 // 4), [], Link.send

    def counted(link, message, *rest):
        sizes.append(len(message))
        return send(link, message, *rest)

    before = torch.custom.memory_allocated()
    torch.custom.reset_peak_memory_stats()
    rounds = mock.patch.multiple(exchanges, ROUND_BYTES=round_bytes, _spare_staging=[])
    with rounds, mock.patch.object(Link, "send", counted):
        getattr(dist, name)(x, *([] if name == "all_reduce" else [0]))
    is_summed = name == "all_reduce" or (name == "reduce" and me.number == 0)
    assert (x.cpu() == (me.size if is_summed else 1)).all()
    return sum(sizes) / x.nbytes, max(sizes), torch.custom.max_memory_allocated() - before


def report(me):
    x = ones(me, 300)
    with readback.strict(), readback.track() as seen:
        dist.all_reduce(x)
        dist.all_reduce(x, async_op=True).wait()
    return set(seen.downloads_by_purpose), seen.fallbacks.total(), seen.report()


def _uneven(rows_of_the_last, me, x):
    dist.all_to_all_single(
        x, x.clone(), [2, 2, 2], rows_of_the_last if me.number == 2 else [2, 2, 2]
    )


def _with_a_bad_index(me, x):
    with torch.custom.bounds_check("deferred"):
        x[torch.tensor([9 if me.number == 2 else 0]).to(me.device)]
        dist.all_reduce(x)


MISTAKES = {
    "size": lambda me, x: dist.all_reduce(x[: 5 + (me.number == 2)]),
    "dtype": lambda me, x: dist.all_reduce(x.view(torch.int32) if me.number else x),
    "reduction": lambda me, x: dist.all_reduce(
        x, dist.ReduceOp.MAX if me.number else dist.ReduceOp.SUM
    ),
    "root": lambda me, x: dist.reduce(x, me.number),
    "call": lambda me, x: dist.all_reduce(x) if me.number else dist.broadcast(x, 0),
    "splits": partial(_uneven, [1, 2, 3]),
    "pair": partial(_uneven, [1, 3, 2]),
    "short list": lambda me, x: dist.all_gather([x.clone() for _ in range(3 - me.number // 2)], x),
    "short output": lambda me, x: all_gather_single(x, x[:3].clone()),
    "bitwise": lambda me, x: dist.all_reduce(x, dist.ReduceOp.BAND),
    "expanded": lambda me, x: dist.all_reduce(x[:1].expand(6) if me.number == 2 else x),
    "bad index": _with_a_bad_index,
    "async": lambda me, x: dist.all_reduce(x[me.number :], async_op=True).get_future().wait(),
    "send": lambda me, x: [partial(dist.send, x, 1), partial(dist.recv, x[:2], 0), int][
        me.number
    ](),
}


def mistake(me, name):
    """The error. The tensor must be as it was, and the group must still work."""
    x, error = ones(me, 6), None
    try:
        MISTAKES[name](me, x)
    except (RuntimeError, ValueError, TypeError, IndexError) as raised:
        error = f"{type(raised).__name__}: {raised}"
    dist.all_reduce(x)
    assert x.tolist() == [me.size] * 6
    return error


def handles(me):
    x, y = ones(me, 4), ones(me, 4)

    def second_sum(_):
        return dist.all_reduce(y, async_op=True).get_future().wait()

    if me.number == 0:  # the others hold back until this rank has seen its call wait
        work = dist.all_reduce(x, async_op=True)
        chained = work.get_future().then(second_sum)
        with pytest.raises(RuntimeError, match="timed out"):
            work.wait(timedelta(milliseconds=10))
        assert not work.is_completed()
    dist.broadcast(torch.zeros(1), 0)  # on the CPU, so it does not wait for that call
    if me.number:
        work = dist.all_reduce(x, async_op=True)
        chained = work.get_future().then(second_sum)
    assert work.wait(timedelta(seconds=60)) and work.is_completed()
    assert work.result()[0].data_ptr() == x.data_ptr()
    assert chained.wait()[0].tolist() == x.tolist() == [me.size] * 4
    pending = dist.all_reduce(x, async_op=True)
    dist.barrier(device_ids=[me.device.index] if me.number else None)
    assert pending.is_completed()
    pending.wait()


def plain_barrier(me):
    x = ones(me, 4)
    with mock.patch.object(exchanges, "reduce", lambda *_: time.sleep(0.3)):
        pending = dist.all_reduce(x, async_op=True)
        dist.barrier()
        assert pending.is_completed()


def different_shapes(me):
    shape = [(6,), (2, 3), (3, 1, 2)][me.number]
    x = torch.arange(6.0).mul(me.number + 1).to(me.device).view(shape)
    gathered = [ones(me, 6) for _ in range(me.size)]
    dist.all_gather(gathered, x)
    assert [part[1].item() for part in gathered] == [1, 2, 3]
    dist.broadcast(x, 1)
    dist.all_reduce(x)
    assert x.flatten().tolist() == list(range(0, 36, 6))
    if me.number < 2:
        dist.recv(x, 1) if me.number == 0 else dist.send(x * 0, 0)
    assert x.any().item() == (me.number != 0)


def asynchronous_barrier(me):
    x, note, on_host = ones(me, 4), ones(me, 1), torch.ones(1)
    if me.number:
        dist.recv(note, 0)
    pending, barrier = dist.all_reduce(x, async_op=True), dist.barrier(async_op=True)
    later = dist.all_reduce(on_host, async_op=True)
    if me.number == 0:
        assert not barrier.is_completed()
        for peer in range(1, me.size):
            dist.send(note, peer)
    assert barrier.wait() and pending.is_completed() and later.wait()
    assert x.tolist() == [me.size] * 4 and on_host.item() == me.size


def idle_transfers(me):
    """Rank 0 posts its side longer before the others than the group's time-out."""
    group, x = dist.new_group(), ones(me, 2) * me.number
    group.set_timeout(timedelta(milliseconds=100))
    posted = [dist.irecv(x[:1], 1, group), dist.isend(x[1:], 2, group)] if me.number == 0 else []
    time.sleep(0.3)
    group.set_timeout(timedelta(seconds=60))
    if me.number:
        dist.send(x[:1], 0, group) if me.number == 1 else dist.recv(x[:1], 0, group)
    dist.all_reduce(x[1:].clone(), group=group)
    assert all(work.wait(timedelta(seconds=60)) for work in posted)
    assert x[0].item() == [1, 1, 0][me.number]


def time_out_with_two_interfaces(me, tag):
    """Rank 0 gives up on a receive. The others, who would wait a minute, hear of it at once."""
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo,lo"):
        group = dist.new_group(timeout=timedelta(seconds=60))
    dist.barrier()
    if me.number == 0:
        group.set_timeout(timedelta(milliseconds=200))
    with pytest.raises(RuntimeError, match="closed|closure|reset|Broken" if me.number else "Timed"):
        dist.recv(ones(me, 1), 0 if me.number else 1, group, tag + me.number)
    dist.barrier()


def premultiplied_sums(me):
    x, out = ones(me, 2 * me.size) * (me.number + 1), ones(me, 2)
    reduce_scatter_single(out, x, dist._make_nccl_premul_sum(0.5))
    kept = x.clone()
    dist.reduce(kept, 0, dist._make_nccl_premul_sum(2.0))
    dist.all_reduce(x, dist._make_nccl_premul_sum(ones(me, 1) * me.number))
    return out[0].item(), kept[0].item(), x[0].item()


def overlapping_and_odd_tensors(me):
    ranks = torch.arange(me.size)
    x = (10 * me.number + ranks).to(me.device)
    dist.all_to_all_single(x, x)
    assert x.tolist() == (10 * ranks + me.number).tolist()
    all_gather_single(x, x[me.number : me.number + 1])
    assert x.tolist() == (11 * ranks).tolist()
    reduce_scatter_single(x[:1], x)
    assert x[0].item() == 11 * me.number * me.size
    truths, number = (ranks == me.number).to(me.device), torch.tensor(1 + 2j).to(me.device)
    with torch.inference_mode():
        dist.all_reduce(truths)
        dist.all_reduce(number)
    assert all(truths.tolist()) and number.item() == me.size * (1 + 2j)
    uneven, objects = [ones(me, rank) for rank in range(me.size)], [None] * me.size
    dist.all_gather(uneven, ones(me, me.number) * me.number)
    assert [tensor.tolist() for tensor in uneven] == [[rank] * rank for rank in range(me.size)]
    dist.all_gather_object(objects, me.device)
    assert objects == [torch.device("custom", rank) for rank in range(me.size)]


def with_an_absent_rank(me, how):
    """The others' errors. A rank that hangs returns how many gave up while it was away."""
    group = dist.new_group(timeout=timedelta(seconds=60))
    group.set_timeout(timedelta(seconds=1))
    x, done = ones(me, 1000), me.folder / f"{how} {me.number}"
    if me.number == 2 and how == "dies halfway":
        with mock.patch.object(exchanges, "join", lambda *_: os._exit(1)):
            dist.all_reduce(x, group=group)
    if me.number == 2:
        deadline = time.monotonic() + 30
        while len(list(me.folder.glob(f"{how} *"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.02)
        return len(list(me.folder.glob(f"{how} *")))
    with pytest.raises(RuntimeError) as raised:
        if work := dist.all_reduce(x, group=group, async_op=me.number == 0):
            work.wait()
    done.touch()
    return str(raised.value)


def sharded_random_numbers(me):
    from torch.distributed import tensor
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh("custom", (me.size,))
    torch.manual_seed(0)
    with readback.strict():
        sharded, replicated = (
            tensor.empty(6, 5, device_mesh=mesh, placements=[placement]).uniform_()
            for placement in (tensor.Shard(0), tensor.Replicate())
        )
    return sharded.full_tensor().cpu(), replicated.to_local().cpu()
