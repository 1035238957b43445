"""The reduce kernel against a copy, then all_reduce and DDP on two ranks against Gloo on CPU tensors."""

import os
import subprocess
import sys
import time
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn

import harness
import torch_custom  # noqa: F401
from custom_backend.kernels.collectives.all_reduce import join
from tables import SHARE, SPEED, TENTHS, TEXT, Table
from torch_custom._device.memory import view_of

NBYTES = 64 * 2**20
ROUNDS = 9


def kernel_row(dtype):
    own, received, out = (
        torch.ones(NBYTES // dtype.itemsize, dtype=dtype).custom() for _ in range(3)
    )
    views = [view_of(tensor) for tensor in (out, own, received)]
    copy, reduce = harness.alternate(
        [lambda: out.copy_(own), lambda: join("SUM", *views, 0, 2)], 15
    )
    copy, reduce = 2 * NBYTES / copy / 1e9, 3 * NBYTES / reduce / 1e9
    return harness.dtype_name(dtype), copy, reduce, reduce / copy


def all_reduce(count, device):
    x = torch.zeros(count).to(device)
    return lambda: dist.all_reduce(x)


def ddp_step(device):
    torch.manual_seed(0)
    layers = [layer for _ in range(4) for layer in (nn.Linear(1024, 1024), nn.ReLU())]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(device))
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(256, 1024).to(device)

    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step


def seconds(function):
    """From when all ranks are ready until the last has finished."""
    time.sleep(harness.PAUSE_SECONDS)
    dist.barrier()
    start = time.perf_counter()
    function()
    torch.custom.synchronize()
    taken = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(taken, dist.ReduceOp.MAX)
    return taken.item()


def as_a_rank():
    torch.custom.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group()
    cases = {
        "all_reduce, 64 MB of float32": lambda device: all_reduce(NBYTES // 4, device),
        "all_reduce, 8 elements": lambda device: all_reduce(8, device),
        "DDP step, 4 layers of 1024, 256 rows a rank": ddp_step,
    }
    columns = {"Two ranks on loopback": TEXT, "CPU ms": TENTHS, "Device ms": TENTHS, "Speed": SPEED}
    with Table("distributed", columns) if dist.get_rank() == 0 else nullcontext() as table:
        for name, make in cases.items():
            cpu, device = harness.alternate([make("cpu"), make("custom")], ROUNDS, timer=seconds)
            if table:
                table.add(name, 1e3 * cpu, 1e3 * device, cpu / device)
    dist.destroy_process_group()


def main():
    harness.restart_with_warm_malloc()
    columns = {"Sum of two 64 MB pieces": TEXT, "Copy, GB/s": TENTHS, "Reduce, GB/s": TENTHS}
    with Table("reduce_kernel", columns | {"Share": SHARE}) as table:
        for dtype in (torch.float32, torch.bfloat16):
            table.add(*kernel_row(dtype))
    threads = str(max(len(os.sched_getaffinity(0)) // 2, 1))
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
    subprocess.run(
        [
            sys.executable,
            *launch,
            "--rdzv-backend",
            "c10d",
            "--rdzv-endpoint",
            "127.0.0.1:0",
            __file__,
        ],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": threads},
        check=True,
    )


if __name__ == "__main__":
    as_a_rank() if "LOCAL_RANK" in os.environ else main()
