"""`custom-gate speed`. No test here depends on how long anything takes."""

from dataclasses import replace
from pathlib import Path

import pytest

from custom_gate import cli
from custom_gate.speed import results, summary
from gate.test_run import gate

pytestmark = pytest.mark.xdist_group("gate")

STORED = Path(__file__).with_name("data") / "speed-v1.json"


def scaled(timing, cpu=1, device=1, **fields):
    return replace(
        timing,
        cpu=timing.cpu * cpu,
        cpu_alternating=timing.cpu_alternating * cpu,
        device=timing.device * device,
        device_alternating=timing.device_alternating * device,
        **fields,
    )


@pytest.mark.parametrize(
    "change, is_slower",
    [
        ({"device": 2}, True),
        ({"device": 1.2}, False),
        ({"device": 2, "noise": 1.5}, False),
        ({"device": 2, "cpu": 2}, False),  # a busy machine
        ({"cpu": 0.3}, False),
        ({"device": 2, "label": "another shape"}, False),
    ],
)
def test_only_a_change_beyond_the_noise_is_named(change, is_slower):
    stored = results.load(STORED)
    earlier = replace(stored, timings=[replace(timing, noise=0.05) for timing in stored.timings])
    first, *rest = earlier.timings
    text = summary.render(replace(earlier, timings=[scaled(first, **change), *rest]), earlier)
    assert (f"SLOWER by 2.00 times: {first.op}" in text) == (first.command in text) == is_slower
    assert f"{int(is_slower)} are slower beyond the noise" in text


@pytest.mark.slow
def test_another_backend_is_timed_and_a_slower_run_still_succeeds(tmp_path):
    flags = "--device plain --import python_backend --dtypes float32 --case 0"
    finished = gate(tmp_path, f"speed {flags} --ops =sin,=cos,=erf,item --json before.json")
    assert finished.returncode == 0 and "4/4" in finished.stderr, finished.stderr
    run = results.load(tmp_path / "before.json")
    assert {timing.op for timing in run.timings} == {"sin", "cos"}
    assert run.timings[0].speed <= run.timings[1].speed
    assert finished.stdout.index(f" {run.timings[0].op} [") < finished.stdout.index(
        f" {run.timings[1].op} ["
    )
    assert [text.split()[0] for text in sorted(run.untimed)] == ["erf", "item"]

    run.timings = [scaled(timing, device=1e-4) for timing in run.timings]
    results.save(run, tmp_path / "before.json")
    command = run.timings[0].command.partition("custom-gate ")[2]
    finished = gate(tmp_path, f"{command} --baseline before.json")
    assert finished.returncode == 0 and finished.stdout.count("SLOWER by") == 1
    assert len(results.load(tmp_path / "gate-results" / "speed.json").timings) == 1


@pytest.mark.parametrize(
    "flags, cause",
    [
        (
            ["--baseline", str(STORED.with_name("results-v3.json"))],
            "is not a custom-gate-speed file",
        ),
        (["--baseline", "absent.json"], "cannot read"),
        (["--json", "."], "not a regular file"),
    ],
)
def test_wrong_files_are_refused_before_anything_is_timed(
    flags, cause, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["speed", *flags]) == 2 and cause in capsys.readouterr().err
