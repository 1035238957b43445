import dataclasses
import os
import signal
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import pyopencl as cl
import pytest
import torch

import processes
from custom_backend import ahead
from custom_backend.errors import DeviceError
from custom_backend.kernels.core import library
from custom_backend.runtime import counters, devices, discovery, native, programs, ranks
from processes import ROOT, output_of
from torch_custom._device.memory import view_of

SOURCE = "kernel void k(global int *x) { x[0] = 1; }"
PLATFORMS = {
    "intel": "Intel(R) OpenCL",
    "pocl": "Portable Computing Language",
    "oclgrind": "Oclgrind",
}


@pytest.mark.kernels
def test_which_device_really_runs_the_kernels():
    device, group = devices.get(0), torch.zeros(1, dtype=torch.int32, device="custom")
    source = "kernel void k(global int *x) { if (!get_global_id(0)) x[0] = get_local_size(0); }"
    device.launch(device.build(source, "k"), 1, view_of(group).buffer)
    schedule = os.environ.get("TORCH_CUSTOM_SCHEDULE", devices.describe(0).kind)
    assert group.item() > 0 and (group.item() == 1) == (schedule == "cpu")
    ran_on = device.mark().command_queue.device
    wanted = os.environ.get("TORCH_CUSTOM_DEVICES", "").split(",")[0]
    assert ran_on.name.strip() == torch.custom.get_device_name()
    assert ran_on.platform.name == PLATFORMS.get(wanted, devices.describe(0).platform)


def test_the_backend_works_without_torch():
    code = """
        import sys
        from custom_backend.kernels.core import transfers
        from custom_backend import dtypes, view
        from custom_backend.kernels.copy.copy import fill
        from custom_backend.runtime import devices
        x = view.scratch(devices.get(0), [3], dtypes.UINT8)
        fill(x, b"*")
        print(transfers.read_element(x, "scalar"), "torch" in sys.modules)
    """
    assert processes.output_of(code, prelude="") == "b'*' False"


def fake(runtime, kind, name):
    return dataclasses.replace(
        devices.describe(0), runtime=runtime, kind=kind, name=name, platform=runtime
    )


@pytest.mark.parametrize(
    "request_, expected",
    [
        ("", ["RTX 4090", "Radeon"]),
        ("gpu,intel", ["RTX 4090", "Radeon", "Xeon"]),
        ("intel,pocl", ["Xeon", "pthread-Intel Xeon"]),
        (" POCL , nvidia,", ["pthread-Intel Xeon", "RTX 4090"]),
        ("radeon,gpu", ["Radeon", "RTX 4090"]),
    ],
)
def test_device_order(request_, expected):
    found = [
        fake("pocl", "cpu", "pthread-Intel Xeon"),
        fake("nvidia", "gpu", "RTX 4090"),
        fake("intel", "cpu", "Xeon"),
        fake("amd", "gpu", "Radeon"),
    ]
    assert [info.name for info in discovery.select(found, request_)] == expected


def test_without_a_gpu_there_is_one_cpu():
    found = [fake("pocl", "cpu", "pthread"), fake("intel", "cpu", "Xeon")]
    assert discovery.select(found, "") == found[1:]


def test_an_unknown_device_name_lists_the_choices():
    with pytest.raises(DeviceError, match=r"'cuda'.*choose from: pocl \(mine\)"):
        discovery.select([fake("pocl", "cpu", "mine")], "cuda")


def test_a_runtime_that_is_listed_twice_counts_once(monkeypatch):
    platform = devices.describe(0).handle.platform
    monkeypatch.setattr(cl, "get_platforms", lambda: [platform, platform])
    assert len(list(discovery._enumerate())) == len(platform.get_devices())


@pytest.mark.runtime
def test_a_small_launch_waits_for_an_upload_that_is_behind_a_slow_kernel():
    large = torch.ones(500, 500, device="custom")
    for number in range(20):
        large @ large
        assert (torch.tensor([number], device="custom") + 1).item() == number + 1


@pytest.mark.runtime
def test_the_queue_stays_short(queued):
    device, x = devices.get(0), torch.zeros(1, device="custom")
    depths = [device.state.queued_launches for _ in range(1024 + 9) if x.add_(1) is x]
    assert max(depths) == 1023 and 0 in depths


@pytest.mark.runtime
def test_a_build_failure_carries_the_log():
    with pytest.raises(DeviceError, match="no_such_name"):
        devices.get(0).build("kernel void k(global int *x) { x[0] = no_such_name; }", "k")


@pytest.mark.runtime
def test_a_compilers_warnings_are_not_printed(capfd):
    unused = f"{time.time_ns()} == 0;"  # new to every cache
    devices.get(0).build(SOURCE.replace("x[0]", f"{unused} x[0]"), "k")
    assert "warning" not in capfd.readouterr().err


@pytest.fixture
def build(monkeypatch, tmp_path):
    """Builds with a fresh cache, and says whether that took the compiler."""
    monkeypatch.setenv("TORCH_CUSTOM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(programs, "_UNCACHED_RUNTIMES", ())

    def compiled(**changes):
        before = counters.totals()["builds"]
        built = programs.build(
            devices.get(0).context, dataclasses.replace(devices.describe(0), **changes), SOURCE, "k"
        )
        assert built.kernel.num_args == 1
        return counters.totals()["builds"] > before

    return SimpleNamespace(compiled=compiled, root=tmp_path / "cache")


def test_pyopencls_build_options_do_not_reach_our_kernels(build, monkeypatch):
    monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", "-D k=renamed")
    assert [build.compiled(), build.compiled()] == [True, False]


def test_a_binary_is_not_shared_with_other_settings_of_the_drivers_compiler(build, monkeypatch):
    build.compiled()
    monkeypatch.setenv("AMD_OCL_BUILD_OPTIONS_APPEND", "-cl-fast-relaxed-math")
    assert build.compiled()


@pytest.mark.filterwarnings("error")
def test_programs_are_cached_for_each_driver(build):
    assert [build.compiled(), build.compiled(), build.compiled(driver_version="next")] == [
        True,
        False,
        True,
    ]


@pytest.mark.parametrize(
    "damage", [lambda data: data[:100], lambda data: b"", lambda data: data[:-9] + bytes(range(9))]
)
def test_a_damaged_binary_is_rebuilt(build, damage):
    build.compiled()
    (path,) = (build.root / "kernels").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [build.compiled(), build.compiled()] == [True, False]


def test_an_unusable_cache_folder_only_costs_time(build):
    build.root.write_text("a file, not a folder")
    assert [build.compiled(), build.compiled()] == [True, True]


@pytest.mark.runtime
@pytest.mark.parametrize("home", ["shared", "a file"])
def test_start_up_with_a_shared_or_unusable_home(tmp_path, home):
    (tmp_path / "a file").touch()
    code = f"from custom_backend.runtime import devices; devices.get(0).build({SOURCE!r}, 'k')"
    environment = {"HOME": tmp_path / home, "XDG_CACHE_HOME": None, "TORCH_CUSTOM_CACHE_DIR": None}
    racing = [processes.start(processes.python(code, ""), **environment) for _ in range(2)]
    for result in map(processes.finish, racing):
        notice = "torch-custom: building kernels for"  # given only where building is slow
        complaints = [line for line in result.stderr.splitlines() if not line.startswith(notice)]
        assert (result.returncode, complaints) == (0, [])


def test_kernels_are_not_built_for_sizes_or_values():
    def work(size):
        x, i = (
            torch.ones(size, size + 1, device="custom"),
            torch.tensor([1, size - 1], device="custom"),
        )
        (x[i] * size + 1 / size).sum(1)
        x.index_add_(0, i, x[:2] + 1, alpha=size)

    work(10), work(20)  # a row is shorter than a vector, or it is not
    known = len(library._kernels)
    for size in range(11, 60):
        work(size)
    assert len(library._kernels) == known


@pytest.mark.kernels
@pytest.mark.skipif(
    os.environ.get("TORCH_CUSTOM_DEVICES") != "oclgrind", reason="checks the simulator's set-up"
)
@pytest.mark.parametrize(
    "body, report", [("x[999] = 1;", "Invalid write"), ("x[0] = get_global_id(0);", "data race")]
)
def test_the_simulator_would_report_a_fault(tmp_path, body, report):
    code = f"""
        from custom_backend.runtime import devices
        device = devices.get(0)
        kernel = device.build("kernel void k(global int *x) {{ {body} }}", "k")
        device.launch(kernel, 2, device.placeholder)
        device.finish()
    """
    processes.output_of(code, prelude="", OCLGRIND_LOG=tmp_path / "log")
    assert report in (tmp_path / "log").read_text()


@pytest.mark.runtime
def test_the_drivers_own_refusal_is_out_of_memory():
    device = devices.get(0)
    with pytest.raises(torch.OutOfMemoryError, match="INVALID_BUFFER_SIZE"):
        device.allocate(device.info.largest_buffer + 1)


@pytest.mark.slow
def test_the_first_import_builds_most_of_the_demos_kernels_ahead():
    program = f"""
        import runpy
        from custom_backend import ahead
        from custom_backend.kernels.core import library
        from custom_backend.runtime import devices
        runpy.run_path({str(ROOT / "examples" / "demo.py")!r}, run_name="__main__")
        listed = {{(file, name, *macros.items()) for file, name, macros in ahead.listed(devices.get(0))}}
        print(sum(key[2:] in listed for key in library._kernels) / len(library._kernels))
    """
    share = float(output_of(program).splitlines()[-1])
    assert share > 0.75, "run .ci/record-kernels"


def test_kernels_are_built_ahead_only_within_the_block(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_CUSTOM_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TORCH_CUSTOM_DEVICES", devices.describe(0).runtime)
    monkeypatch.setattr(ranks, "own_cores", lambda: [0, 1])
    (tmp_path / "queue").symlink_to(Path(native._PATH).parent)
    children, start = [], subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **k: children.append(start(*a, **k)) or children[-1]
    )
    with ahead.building():
        while not any(tmp_path.glob("kernels/*")) and not any(tmp_path.glob("pocl/*/*")):
            assert children[0].poll() is None
            time.sleep(0.05)
    assert [child.returncode for child in children] == [-signal.SIGKILL]
