"""The device as a guest in the user's process: exit, signals, fork and exceptions."""

import pytest
import torch

import processes

pytestmark = pytest.mark.runtime


@pytest.mark.slow
def test_exit_straight_after_a_backward_pass():
    """Without the exit hook about half of these abort. Forking makes many exits cheap."""
    code = """
        import os, sys
        statuses = []
        for _ in range(4):
            children = []
            for _ in range(3):
                if not (child := os.fork()):
                    x = torch.ones(2, device="custom", requires_grad=True)
                    (x * 2).sum().backward()
                    sys.exit(0)
                children.append(child)
            statuses += [os.waitpid(child, 0)[1] for child in children]
        print(set(statuses))
    """
    # On this schedule the passes run on autograd's thread.
    assert processes.output_of(code, TORCH_CUSTOM_SCHEDULE="gpu") == "{0}"


def test_signal_handlers_survive_start_up():
    code = """
        import os, signal
        for number in (signal.SIGUSR1, signal.SIGQUIT, signal.SIGHUP):
            signal.signal(number, lambda number, _: print(signal.Signals(number).name))
        (torch.ones(2, device="custom") + 1).cpu()
        for number in (signal.SIGUSR1, signal.SIGQUIT, signal.SIGHUP):
            signal.raise_signal(number)
    """
    assert processes.output_of(code).split() == ["SIGUSR1", "SIGQUIT", "SIGHUP"]


def test_a_forked_child_is_refused_the_device_and_exits_normally():
    code = """
        import os, sys
        x = torch.ones(1 << 22, device="custom")
        for _ in range(50):
            x = x + 1
        if not (child := os.fork()):
            torch.manual_seed(0)
            for use in (x.cpu, lambda: x + 1, torch.custom.synchronize, lambda: x.new_empty(77777)):
                try:
                    use()
                except RuntimeError as error:
                    print("'spawn'" in str(error), flush=True)
            del x
            sys.exit(0)
        print(os.waitpid(child, 0)[1], x[0].item())
        loader = torch.utils.data.DataLoader(range(6), batch_size=3, num_workers=1, pin_memory=True)
        print([batch.to("custom").sum().item() for batch in loader])
    """
    assert processes.output_of(code).splitlines() == ["True"] * 4 + ["0 51.0", "[3, 12]"]


def test_a_cpu_program_does_not_open_the_device():
    code = """
        from custom_backend.runtime import devices
        torch.manual_seed(0)
        print(devices._found == [])
        torch.ones(2, requires_grad=True).sum().backward()
        with torch.random.fork_rng():
            print(torch.custom.is_available(), torch.custom.is_initialized())
        x = torch.ones(2, device="custom", requires_grad=True)
        x.sum().backward()
        print(x.grad.tolist())
    """
    assert processes.output_of(code).splitlines() == ["True", "True False", "[1.0, 1.0]"]


def test_without_a_runtime_cpu_programs_go_on(tmp_path):
    (tmp_path / "none.icd").write_text("libabsent.so\n")
    code = """
        torch.ones(2, requires_grad=True).sum().backward()
        print(torch.custom.is_available())
        torch.ones(1).to("custom")
    """
    result = processes.run(processes.python(code), OCL_ICD_VENDORS=tmp_path / "none.icd")
    assert (
        result.stdout == "False\n"
        and "apt install pocl-opencl-icd" in result.stderr.splitlines()[-1]
    )


def test_running_out_of_address_space_is_an_ordinary_error():
    code = """
        import resource
        (torch.ones(4, device="custom") + 1).cpu()
        in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + (512 << 20), resource.RLIM_INFINITY))
        try:
            torch.ones(1 << 28, device="custom")
        except torch.OutOfMemoryError:
            print((torch.ones(4, device="custom") + 1).tolist())
    """
    assert processes.output_of(code) == "[2.0, 2.0, 2.0, 2.0]"


def test_an_index_error_crosses_autograds_thread(queued):
    x, i = torch.ones(3, device="custom", requires_grad=True), torch.tensor([1], device="custom")
    picked = x[i]
    i.data.fill_(9)
    with pytest.raises(IndexError, match="index 9 is out of bounds"):
        picked.sum().backward()
