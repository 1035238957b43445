import json

import pytest
import torch

import cuda_programs
import processes
from torch_custom import cli

pytestmark = pytest.mark.xdist_group("as_cuda")  # one process runs all the programs

RUN = [processes.SCRIPTS / "torch-custom", "run"]
USUAL = """\
import sys, torch
device = "cuda" if torch.cuda.is_available() else "cpu"
print(torch.ones(1).to(device).device, __name__, sys.argv[1:])
"""


@pytest.fixture(scope="module")
def outcomes():
    command = [*RUN, "--as-cuda", "-m", "cuda_programs"]
    process = processes.start(
        command, processes.ROOT / "tests", TORCH_CUSTOM_FALLBACK="error", TORCH_CUSTOM_REPLAY=1
    )
    result = processes.finish(process, timeout=300)
    assert result.returncode == 0 and "Readback report: 0 host fallbacks" in result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("name", [program.__name__ for program in cuda_programs.PROGRAMS])
def test_a_program_for_cuda(outcomes, name):
    assert outcomes[name] == "passed", outcomes[name]


def test_without_the_flag_the_report_says_that_nothing_ran(tmp_path):
    (tmp_path / "usual.py").write_text(USUAL)
    result = processes.run([*RUN, "-m", "usual", "--as-cuda"], tmp_path, CUDA_VISIBLE_DEVICES="")
    assert result.stdout == "cpu __main__ ['--as-cuda']\n"
    assert "never used the device" in result.stderr and "run --as-cuda" in result.stderr
    assert "0 host fallbacks" not in result.stderr


def test_the_call_reaches_the_workers_of_torchrun(tmp_path):
    (tmp_path / "usual.py").write_text(USUAL)
    code = """
        from torch.distributed import run
        torch_custom.as_cuda()
        torch_custom.as_cuda()
        run.main("--nproc-per-node gpu --master-addr 127.0.0.1 --master-port 0 usual.py".split())
    """
    result = processes.run(processes.python(code), tmp_path)
    assert result.returncode == 0 and "custom:0 __main__ []" in result.stdout, result.stderr


def test_run_needs_a_module_that_exists(capsys, monkeypatch):
    monkeypatch.setattr("sys.path", [""])
    with pytest.raises(SystemExit, match="2"):
        cli.main(["run", "-m", "absent.train"])
    assert "cannot find the module 'absent.train'" in capsys.readouterr().err


def test_the_import_alone_translates_nothing():
    assert torch.zeros is torch._C._VariableFunctions.zeros and "to" not in vars(torch.Tensor)
    assert not torch.ones(1, device="custom").is_cuda


@pytest.mark.parametrize("device", ["cpu", "custom"])
def test_data_parallel_runs_a_module_where_it_is(device):
    model = torch.nn.DataParallel(torch.nn.Linear(2, 1).to(device))
    out = model(torch.ones(3, 2))
    out.sum().backward()
    assert out.device.type == device and model.module.weight.grad.tolist() == [[3, 3]]


def test_the_device_has_cudas_common_names():
    custom, x = torch.custom, torch.ones(2, 2, device="custom")
    with custom.amp.autocast(dtype=torch.bfloat16), custom.device_of(x), custom.device_of(x.cpu()):
        assert (x @ x).dtype == torch.bfloat16
    assert custom.amp.GradScaler(4.0).scale(x).sum() == 16
    assert f" {custom.memory_allocated():,} " in custom.memory_summary()
    assert custom.get_device_capability() >= (8, 0) and custom.is_bf16_supported()
    with pytest.raises(custom.OutOfMemoryError):
        torch.empty(2**50, device="custom")
    custom.manual_seed_all(5)
    seeds = [generator.initial_seed() for generator in custom.default_generators]
    assert seeds == [5] * custom.device_count()


def test_nvtx_ranges_reach_the_profiler():
    nvtx = torch.custom.nvtx
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        assert nvtx.range_push("outer") == 0
        with nvtx.range("step {}", 1):
            nvtx.mark("here")
        assert (nvtx.range_pop(), nvtx.range_pop()) == (0, -1)
    parents = {event.name: event.cpu_parent and event.cpu_parent.name for event in trace.events()}
    assert parents == {"outer": None, "step 1": "outer", "here": "step 1"}
