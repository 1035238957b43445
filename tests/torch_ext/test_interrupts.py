"""Ctrl-C wherever it lands, and threads with small stacks. Each runs apart, since it may hang."""

import os
import sys

import pytest

import processes
from processes import ROOT

PROGRAM = [sys.executable, ROOT / "tests" / "interrupted_program.py"]


@pytest.mark.runtime
@pytest.mark.slow
def test_a_timer_interrupts_at_random():
    count = os.environ.get("TEST_INTERRUPTS", "600")
    result = processes.finish(processes.start([*PROGRAM, "timer", count]), timeout=1200)
    assert (result.returncode, result.stdout) == (0, f"{count} interrupts\n"), result.stderr


@pytest.mark.slow
def test_an_interrupt_at_every_call_and_return_in_turn():
    result = processes.finish(processes.start([*PROGRAM, "sweep"]), timeout=600)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout.split()[0]) > 500


@pytest.mark.runtime
def test_a_thread_with_a_small_stack_starts_the_device_builds_and_multiplies():
    code = """
        import threading
        def work():
            x = torch.ones(300, 300, device="custom", requires_grad=True)
            (x @ x).sum().backward()
            one = x[:40, :40].detach()
            print(x.grad.mean().item(), [(one @ one).max().item() for _ in range(3)])
        threading.stack_size(256 << 10)
        threading.Thread(target=work).start()
    """
    cold = "import custom_backend.runtime.programs as p; p._load = lambda path: None\n"
    assert processes.output_of(code, processes.PRELUDE + cold) == "600.0 [40.0, 40.0, 40.0]"
