import pytest
import torch

import planted_steps
from custom_backend.errors import DeviceError
from custom_backend.runtime import devices, schedule, tuning
from torch_custom import cli
from torch_custom._diagnostics import steps, tune, workloads
from torch_custom._diagnostics.check import check
from torch_custom._diagnostics.self_tests import SELF_TESTS, SelfTest
from torch_custom._diagnostics.supervisor import Step
from torch_custom._diagnostics.workloads import Workload

CUSTOM = torch.device("custom", 0)


@pytest.mark.runtime
def test_every_self_test_passes_and_a_wrong_last_place_does_not():
    info = devices.describe(0)
    for name, test in SELF_TESTS.items():
        is_offered = not test.needs or getattr(info, test.needs)
        assert steps._self_test(name, CUSTOM).verdict == ("ok" if is_offered else "skipped")
    with pytest.raises(AssertionError, match="not equal"):
        SelfTest(lambda x: x if x.is_cpu else x * (1 + 2.0**-23)).run(CUSTOM)


@pytest.mark.slow
def test_check_names_what_fails_and_goes_on(tmp_path):
    real = {step.name: step for step in steps.every_step(0)}
    chosen = [
        real["machine"],
        real["driver"],
        Step("Planted", "hang", planted_steps.hangs, 0.1),
        Step("Planted", "build", planted_steps.does_not_build),
        Step("Planted", "crash", planted_steps.crashes),
        real["division"],
        real["dot instructions and matrix units"],
        real["add a row"],
    ]
    assert not check(chosen, tmp_path / "report.txt")
    text = (tmp_path / "report.txt").read_text()
    assert text.startswith("torch-custom check: 5 ok, 3 FAILED")
    assert devices.describe(0).driver_version in text and "did not end" in text
    assert "The kernel unbuildable failed to build" in text and "no_such_function" in text
    assert "crashed with SIGSEGV, while running the kernel wild" in text
    assert "x cpu" in text.splitlines()[-1]


def test_check_without_the_device_says_why_and_stops(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_CUSTOM_DEVICES", "nvidia")
    assert cli.main(["check", "--output", str(tmp_path / "report.txt")]) == 1
    text = (tmp_path / "report.txt").read_text()
    assert "matches no OpenCL device" in text and "GPU" in text and "Arithmetic" not in text


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["check", "--output", "no/such/folder/report.txt"], "cannot write"),
        (["check", "--output", "."], "is not a file"),
        (["tune", "--device", "cuda:0"], "is not a device such as custom:0"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, cause, capsys):
    with pytest.raises(SystemExit):
        cli.main(arguments)
    assert cause in capsys.readouterr().err


@pytest.fixture
def tuner(monkeypatch, tmp_path):
    """With one small workload, whose time is made up from the sizes: the fewer chunks, the faster."""
    device = devices.get(0)

    def function(x):
        return x + (2 if not x.is_cpu and device.schedule.sizes.chunks_per_unit == 1 else 1)

    monkeypatch.setenv("TORCH_CUSTOM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(device, "schedule", device.schedule)
    monkeypatch.setattr(tune, "WORKLOADS", {"add": Workload(function, lambda _: [torch.ones(9)])})
    monkeypatch.setattr(tune, "_affected_by", lambda _: ["add"])
    monkeypatch.setattr(tuning, "tunable", lambda *_: ["chunks_per_unit"])
    monkeypatch.setattr(workloads, "seconds_for", lambda *_: device.schedule.sizes.chunks_per_unit)
    return device


def test_tune_keeps_the_fastest_sizes_that_are_right(tuner, capsys):
    assert cli.main(["tune"]) == 0
    printed = capsys.readouterr().out
    assert "rejected. add: differs from the CPU" in printed and "4.00x" in printed
    assert schedule.choose(tuner.info).sizes.chunks_per_unit == 2
    assert cli.main(["tune", "--reset", "--device", "custom:0"]) == 0
    assert schedule.choose(tuner.info).sizes == tuning.usual(tuner.info, tuner.schedule.name)


def test_damaged_sizes_are_ignored_and_an_unwritable_cache_is_named(tuner, tmp_path, monkeypatch):
    tune.tune(0)
    for file in (tmp_path / "kernels").iterdir():
        file.write_bytes(file.read_bytes()[:-3] + b"99]")
    assert schedule.choose(tuner.info).sizes == tuning.usual(tuner.info, tuner.schedule.name)
    monkeypatch.setenv("TORCH_CUSTOM_CACHE_DIR", str(file))
    with pytest.raises(DeviceError, match="cache cannot be written"):
        tune.tune(0)
