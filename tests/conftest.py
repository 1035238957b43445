import dataclasses
import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import torch_custom  # noqa: F401
from custom_backend.kernels.core import library
from custom_backend.runtime import devices, native, tuning
from custom_backend.runtime.schedule import Schedule
from op_programs import replay_mode
from torch_custom._shim import library as shim

# With more threads the CPU itself resolves repeated indices differently from run to run.
torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    max_examples=int(os.environ.get("TEST_EXAMPLES", "60")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def pytest_collectstart():
    """Before each file is imported, since an earlier one may have brought in PyTorch's own profile."""
    settings.load_profile("seeded")


if "TEST_WITHOUT_FLOAT64" in os.environ:
    devices.available()[0] = dataclasses.replace(devices.available()[0], has_float64=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call():
        """A test that asks for float64 itself is refused by name, which the summary then lists."""
        try:
            return (yield)
        except NotImplementedError as error:
            if "has no float64" not in str(error):
                raise
            pytest.skip("needs float64")


@pytest.fixture(scope="session", autouse=True)
def simulator_log(tmp_path_factory):
    if os.environ.get("TORCH_CUSTOM_DEVICES") == "oclgrind":  # read when the device opens
        os.environ["OCLGRIND_LOG"] = str(tmp_path_factory.mktemp("oclgrind") / "log")


@pytest.fixture
def large_gpu(monkeypatch):
    """The gpu schedule with many units, where a few long rows are split among groups."""
    device = devices.get(0)
    sizes = tuning.usual(device.info, "gpu")
    monkeypatch.setattr(device, "schedule", Schedule("gpu", 128, sizes))
    return device


@pytest.fixture
def replaying():
    """For a test of what a hit skips, since TORCH_CUSTOM_REPLAY=verify plans each one again."""
    with replay_mode("1"):
        yield


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # so that collections between tests pass over what was imported


def process_settings():
    return {
        "default dtype": torch.get_default_dtype(),
        "grad mode": torch.is_grad_enabled(),
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "threads": torch.get_num_threads(),
        "deferred bounds checks": native.shared.is_deferred,
    }


@pytest.fixture(autouse=True)
def fresh_state():
    """A test meets no plan, cached block, garbage or generator state of an earlier one, and changes no setting."""
    shim.reset_plans()
    torch.manual_seed(0)
    if torch.custom.is_initialized():
        if torch.custom.memory_allocated():
            gc.collect()
        torch.custom.empty_cache()
        torch.custom.reset_peak_memory_stats()
    before = process_settings()
    yield
    assert process_settings() == before


@pytest.fixture(autouse=True)
def simulator_reports_nothing(simulator_log):
    """Under Oclgrind, a bad access or a race fails the test that caused it."""
    log = Path(os.environ.get("OCLGRIND_LOG", os.devnull))
    before = log.stat().st_size if log.exists() else 0
    yield
    if torch.custom.is_initialized():
        torch.custom.synchronize()
    reported = log.read_bytes()[before:].decode() if log.exists() else ""
    assert not reported, reported[:4000]


def pytest_sessionfinish():
    if record := os.environ.get("TEST_KERNEL_RECORD"):
        with open(record, "a") as file:
            file.write("".join(f"{name}\n" for name in library.built_kernels()))


@pytest.fixture(autouse=True)
def on_host_threads():
    """Otherwise timing would choose the threads, as it does in the gate and in other processes."""
    device = devices.get(0)
    device.finish()
    device.state.host_threads_kept_until, device.state.is_shared = 2**62, False


@pytest.fixture
def queued(monkeypatch):
    """As on a GPU: launches wait in the queue, and backward passes run on autograd's thread."""
    state = devices.get(0).state
    monkeypatch.setattr(state, "has_one_core", False)
    monkeypatch.setattr(state, "max_host_threads", 0)
    monkeypatch.setattr(state, "has_svm_buffers", False)
