"""Kernels on PyTorch's own threads."""

import threading

import pytest
import torch

import processes
from agreement import noise
from custom_backend.runtime import devices

pytestmark = pytest.mark.skipif(
    not devices.get(0).can_use_host_threads, reason="this runtime has a pool of its own"
)


def test_results_do_not_depend_on_the_number_of_threads():
    x, rows = noise((700, 300), torch.float32).custom(), torch.arange(700).custom() % 9

    def run(threads):
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            results = x @ x.T, x.sum(), x.softmax(0), x.index_add(0, rows, x), x.sort(1)[0]
            return [result.cpu().view(torch.int32).tolist() for result in results]
        finally:
            torch.set_num_threads(before)

    assert run(1) == run(2) == run(5)


WORKING_THREADS = """
    import pathlib
    from custom_backend.runtime import devices
    devices.get(0).state.host_threads_kept_until = 2**62
    def ticks():
        tasks = pathlib.Path("/proc/self/task").iterdir()
        return {task: int((task / "stat").read_text().rpartition(")")[2].split()[11]) for task in tasks}
    x = torch.ones(1500, 1500, device="custom", requires_grad=True)
    def step():
        torch.ones(1 << 20).sin()
        (x @ x).sum().backward()
    step()
    before = ticks()
    for _ in range(6):
        step()
    used = [count - before.get(task, 0) for task, count in ticks().items()]
    print(sum(count > sum(used) / 20 for count in used))
"""


@pytest.mark.parametrize("threads", [1, 2])
def test_only_pytorchs_threads_work(threads):
    threads = min(threads, devices.get(0).schedule.units)
    assert processes.output_of(WORKING_THREADS, OMP_NUM_THREADS=threads) == str(threads)


def test_workers_with_small_stacks_leave_the_work_to_the_caller():
    code = """
        from custom_backend.runtime import devices
        devices.get(0).state.host_threads_kept_until = 2**62
        x = torch.ones(800, 800, device="custom")
        print((x @ x).sum().item())
    """
    assert processes.output_of(code, OMP_STACKSIZE="256K") == str(800.0**3)


def test_threads_that_sleep_are_left_alone():
    """Whether one that spins is seen running depends on the machine's load, so bench/loops.py shows that."""
    code = """
        import time
        from custom_backend.runtime import devices
        state, x, holds = devices.get(0).state, torch.ones(1 << 18, device="custom"), set()
        for _ in range(100):
            x.add_(1)
            holds.add(state.host_threads_kept_until)
            time.sleep(0.003)
        print(len(holds) > 2, x.unique().tolist())
    """
    assert processes.output_of(code, OMP_WAIT_POLICY="PASSIVE") == "False [101.0]"


def test_a_backward_pass_runs_on_the_calling_thread():
    x, threads = torch.ones(3, device="custom", requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.current_thread()))
    (x * 2).sum().backward()
    assert threads == [threading.current_thread()] and torch.autograd.is_multithreading_enabled()


def test_the_cpus_flushing_of_subnormals_does_not_reach_the_device():
    x = torch.full((1 << 20,), 1e-40).custom()
    try:
        torch.set_flush_denormal(True)
        doubled = x + x
    finally:
        torch.set_flush_denormal(False)
    assert doubled.cpu().min() > 0
