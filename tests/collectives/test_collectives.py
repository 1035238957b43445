"""What the gate's collectives suite leaves out: mistakes, failures, traffic and start-up."""

import os
import re
import sys
from types import SimpleNamespace

import pytest
import torch

import processes
import rank_programs
from agreement import assert_same
from custom_backend.kernels.collectives.all_reduce import join
from custom_backend.runtime import discovery, ranks
from custom_gate.suites import _collective_programs as programs
from custom_gate.suites._collective_programs import Operands
from custom_gate.suites._world import World
from torch_custom._device.memory import view_of

with_three_ranks = pytest.mark.xdist_group("three ranks")


@pytest.fixture(scope="module")
def world():
    three = World(3, "custom")
    yield three
    three.close()


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("dtype", "reduction"),
    [
        (torch.bfloat16, "SUM"),
        (torch.float32, "MIN"),
        (torch.int8, "AVG"),
        (torch.uint64, "PRODUCT"),
    ],
    ids=str,
)
def test_the_kernel_joins_pieces_in_rank_order(dtype, reduction):
    x = Operands(dtype, (601,), reduction=reduction)
    for size, me in [(1, 0), (2, 0), (2, 1), (3, 1), (5, 0), (5, 3), (5, 4)]:
        others = [x.of(rank) for rank in range(size) if rank != me]
        received = torch.cat([*others, x.of(9)]).custom()
        edge = x.of(9)[:3]
        memory = torch.cat([edge, x.of(me), edge]).custom()
        own = view_of(memory[3:-3])
        join(reduction, own, own, view_of(received), me, size)
        assert_same(memory, torch.cat([edge, x.joined(range(size)), edge]))


@with_three_ranks
@pytest.mark.parametrize("program", programs.ORACLES, ids=lambda program: program.__name__)
def test_tensors_of_many_rounds(world, program):
    world.run(rank_programs.in_small_rounds, program, Operands(shape=(3, 53)))


@with_three_ranks
@pytest.mark.parametrize(("name", "most"), [("all_reduce", 4 / 3), ("reduce", 1), ("broadcast", 1)])
def test_traffic_and_staging_are_bounded(world, name, most):
    limit = 2 << 20
    shares, messages, scratch = zip(*world.run(rank_programs.traffic, name, limit), strict=True)
    assert max(shares) == pytest.approx(most, abs=1e-3)
    assert max(messages) <= limit // 2 and max(scratch) <= 2 * limit


@with_three_ranks
def test_staging_is_reported_as_communication(world):
    for purposes, fallbacks, report in world.run(rank_programs.report):
        assert (purposes, fallbacks) == ({"communication"}, 0)
        assert re.search(r" 6 +0  c10d::allreduce_ \(communication\)", report)
        assert len(re.findall(r"rank_programs.py:\d+ \(communication\)", report)) == 2


# What ranks 0, 1 and 2 say. One pattern stands for all three.
ERRORS = {
    "size": [r"do not match.*float32\[5\].*float32\[6\]"] * 2 + [r"float32\[6\].*float32\[5\]"],
    "dtype": ["calls do not match.*int32"],
    "reduction": ["calls do not match.*MAX"],
    "root": [r"calls do not match.*\(root 0\)"],
    "call": ["calls do not match.*broadcast"],
    "splits": ["failed on rank 2.*own 3 elements"] * 2 + ["ValueError.*own 3 elements"],
    "pair": ["rank 2 sends 1 elements.*expects 2", "rank 2 sends 3 elements", "on another rank"],
    "short list": ["failed on rank 2.*a list of 3"] * 2 + ["ValueError.*a list of 3 tensors"],
    "short output": [r"ValueError.*3 times float32\[3\], not float32\[6\]"],
    "bitwise": ["TypeError: ReduceOp.BAND does not apply to float32"],
    "expanded": ["single memory location"],
    "bad index": ["failed on rank 2.*index 9"] * 2 + ["IndexError: index 9"],
    "async": ["calls do not match"],
    "send": [r"rank 0 sends float32\[6\], and rank 1 expects float32\[2\]"] * 2 + ["^None$"],
}


@with_three_ranks
@pytest.mark.parametrize("name", ERRORS)
def test_a_mistake_raises_on_every_rank_and_harms_nothing(world, name):
    for error, pattern in zip(
        world.run(rank_programs.mistake, name), ERRORS[name] * 3, strict=False
    ):
        assert re.search(pattern, str(error)), error


@with_three_ranks
def test_work_handles_and_futures(world):
    world.run(rank_programs.handles)


@with_three_ranks
def test_a_barrier_without_a_device_waits_for_pending_work(world):
    world.run(rank_programs.plain_barrier)


@with_three_ranks
@pytest.mark.parametrize("program", ["different_shapes", "asynchronous_barrier", "idle_transfers"])
def test_programs_that_gloo_runs_on_cpu_tensors(world, program):
    world.run(getattr(rank_programs, program))


@with_three_ranks
@pytest.mark.parametrize("tag", [0, 1])
def test_a_time_out_closes_every_interface(world, tag):
    world.run(rank_programs.time_out_with_two_interfaces, tag)


@with_three_ranks
def test_premul_sum(world):
    assert world.run(rank_programs.premultiplied_sums) == [(3, 12, 8), (3, 2, 8), (3, 3, 8)]


@with_three_ranks
def test_overlapping_and_odd_tensors(world):
    world.run(rank_programs.overlapping_and_odd_tensors)


@with_three_ranks
def test_shards_get_their_own_random_numbers_and_replicas_the_same(world):
    sharded, replicated = zip(*world.run(rank_programs.sharded_random_numbers), strict=True)
    assert torch.cat([sharded[0], replicated[0]]).unique().numel() == 60
    assert all(replica.equal(replicated[0]) for replica in replicated)


@with_three_ranks
def test_a_rank_that_hangs_or_dies_gives_the_others_an_error():
    doomed = World(3, "custom")
    try:
        *errors, gave_up = doomed.run(rank_programs.with_an_absent_rank, "hangs")
        assert gave_up == 2 and any("Timed out" in error for error in errors)
        *errors, death = doomed.outcomes(rank_programs.with_an_absent_rank, "dies halfway")
    finally:
        doomed.close()
    assert isinstance(death, ChildProcessError)
    assert all(re.search("closed|closure|reset|Broken pipe", str(error)) for error in errors), (
        errors
    )


def test_cpu_programs_work_as_before_and_open_no_device(tmp_path):
    code = """
        import sys, torch.distributed as dist
        for backend in (None, "gloo"):
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            dist.all_reduce(x := torch.ones(1))
            dist.barrier()
            dist.all_gather_object([None], "text")
            dist.destroy_process_group()
        print(dist.get_default_backend_for_device("custom"), torch.custom.is_initialized())
    """
    result = processes.run(processes.python(code), GLOO_SOCKET_IFNAME="lo", PYTHONWARNINGS="error")
    assert (result.stdout.split()[-2:], result.stderr) == (["gloo", "False"], "")


def test_a_process_exits_although_a_receive_is_never_answered(tmp_path):
    code = f"""
        import os, torch.distributed as dist
        from torch_custom.ops.collectives import queues
        queues._GRACE_SECONDS = 0.2
        rank = int(os.fork() == 0)
        dist.init_process_group(store=dist.FileStore({str(tmp_path / "store")!r}), rank=rank, world_size=2)
        dist.irecv(torch.empty(1, device="custom"), 1 - rank)
        dist.barrier()
        if rank == 0:
            print("the other exited with", os.wait()[1])
    """
    assert processes.output_of(code, GLOO_SOCKET_IFNAME="lo").endswith("the other exited with 0")


@pytest.mark.parametrize("ending", ["pass", "dist.destroy_process_group(); os._exit(0)"])
def test_a_pending_collective_is_finished_before_a_rank_leaves(tmp_path, ending):
    code = f"""
        import os, time, torch.distributed as dist
        from torch_custom.ops.collectives import queues
        queues._GRACE_SECONDS = 0
        rank = int(os.fork() == 0)
        x = torch.ones(1, device="custom")
        dist.init_process_group(store=dist.FileStore({str(tmp_path / "store")!r}), rank=rank, world_size=2)
        if rank == 0:
            time.sleep(0.5)
            dist.all_reduce(x)
            print(x.item(), os.wait()[1])
        else:
            dist.all_reduce(x, async_op=True)
            {ending}
    """
    assert processes.output_of(code, GLOO_SOCKET_IFNAME="lo").endswith("2.0 0")


@pytest.mark.slow
def test_the_example_trains_under_torchrun(tmp_path):
    launch = (
        "--nproc-per-node 2 --local-addr 127.0.0.1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    )
    example = [processes.ROOT / "examples/distributed.py", "--fsdp", "--checkpoint", tmp_path]
    command = [sys.executable, "-m", "torch.distributed.run", *launch.split(), *example]
    result = processes.run(command, GLOO_SOCKET_IFNAME="lo", TORCH_CUSTOM_FALLBACK="error")
    assert result.returncode == 0, result.stderr
    first, *_, last = map(float, re.findall(r"loss (\S+)", result.stdout))
    assert last < first / 4 and len(list(tmp_path.glob("*.distcp"))) == 2


def test_every_local_rank_has_a_device():
    def names(kinds, local_ranks):
        found = [SimpleNamespace(kind=kind[:3], name=kind) for kind in kinds.split()]
        return " ".join(info.name for info in discovery.one_for_each(found, local_ranks))

    assert names("cpu", 1) == "cpu" and names("cpu", 3) == "cpu cpu cpu"
    assert names("gpu0 gpu1 cpu", 2) == "gpu0 gpu1 cpu"
    assert names("gpu0 gpu1 cpu", 3) == "gpu0 gpu1 gpu0 cpu"


@pytest.mark.parametrize(
    ("own", "size", "shares"),
    [
        (range(8), 3, [[0, 1], [2, 3, 4], [5, 6, 7]]),
        (range(8), 1, [list(range(8))]),
        (range(8), 9, [[0], *([core] for core in range(8))]),
        (range(4, 8), 2, [[4, 5, 6, 7]] * 2),  # the launcher has bound this rank
    ],
)
def test_local_ranks_share_the_cores(monkeypatch, own, size, shares):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8) if pid else own))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(size))
    for rank, share in enumerate(shares):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        assert ranks.own_cores.__wrapped__() == share
