"""`custom-gate upstream`, on a made-up file whose verdicts are known."""

import shlex
import shutil
from pathlib import Path

import pytest

import processes
from custom_gate import cli, results
from custom_gate.baselines import baseline
from custom_gate.reporting import status
from custom_gate.results import Key, Result

HERE = Path(__file__).parent
SUITE = "upstream/nn/test_made_up"
pytestmark = pytest.mark.xdist_group("upstream")


def gate(folder, command):
    return processes.run([processes.SCRIPTS / "custom-gate", *shlex.split(command)], cwd=folder)


@pytest.fixture(scope="module")
def made_up(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made up")
    (folder / "test" / "nn").mkdir(parents=True)
    shutil.copy(HERE / "made_up_tests.py", folder / "test" / "nn" / "test_made_up.py")
    options = "--jobs 1 --baseline own.json --update-baseline"
    finished = gate(folder, f"upstream --tests test --files nn/test_made_up.py {options}")
    assert finished.returncode == 1, finished.stderr
    return folder, results.load(folder / "gate-results" / "upstream.json").results


def test_each_test_gets_its_verdict(made_up):
    assert {
        (result.op.removeprefix("TestMadeUp.test_"), result.dtype): result.verdict
        for result in made_up[1]
    } == {
        ("sound", "float32"): "on device",
        ("sound", "float8_e4m3fn"): "on device",
        ("pair_int8", "int64"): "on device",
        ("hosted", "any"): "host fallback",
        ("wrong", "any"): "disagrees",
        ("wrong_subtest", "any"): "disagrees",
        ("wrong_everywhere", "any"): "left out",
        ("unknown_on_the_cpu", "any"): "refused",
        ("for_the_cpu", "any"): "skipped",
        ("huge", "any"): "skipped",
        ("for_cuda", "any"): "on device",
        ("zz_killed", "any"): "crashed",
    }


@pytest.mark.slow
def test_a_failures_command_repeats_it(made_up):
    folder, found = made_up
    wrong = next(result for result in found if result.op.endswith("test_wrong"))
    again = gate(folder.parent, wrong.command.partition("custom-gate ")[2])
    assert again.returncode == 1 and wrong.detail in again.stdout and "1 disagrees" in again.stdout


def test_the_status_page_counts_them(made_up):
    page = status.render([baseline.load(made_up[0] / "own.json")])
    assert "| nn/test_made_up | 5 | 4 | 55.5% | 1 | 2 | 1 |" in page
    assert "Not recorded: test_indexing," in page and "Host-readback" not in page


@pytest.mark.parametrize("verdict", ["skipped", "left out"])
def test_a_test_that_passed_cannot_drop_out(verdict):
    held = baseline.load(HERE / "data" / "baseline-v3.json")
    problems = []
    for name in ("passes", "skips", "new"):
        held.judge(result := Result(*Key(SUITE, f"TestMadeUp.test_{name}", "any"), "", verdict))
        problems.append(result.problem)
    assert problems == [f"{verdict}, but it used to pass", "", ""]


def test_version_2_of_the_results_opens():
    run = results.load(HERE / "data" / "results-v2.json")
    assert [result.verdict for result in run.results] == ["on device", "skipped", "left out"]


@pytest.mark.parametrize(
    "files, arguments, cause",
    [
        (None, "", "is not a folder"),
        ({}, "", "holds none of the test files"),
        ({"test_indexing.py": ""}, "", "lacks test_scatter_gather_ops.py,"),
        ({}, "--files test_nn", "lacks test_nn.py"),
        ({"a.py": "<html>"}, "--files a", "cannot be read as Python"),
        ({"a.py": "def test(): pass"}, "--files a", "has no device-generic tests"),
        (
            {"a.py": "from nowhere import instantiate_device_type_tests"},
            "--files a",
            "No module named 'nowhere'",
        ),
    ],
)
def test_wrong_or_missing_files_are_named(files, arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if files is not None:
        Path("test").mkdir()
        for name, text in files.items():
            Path("test", name).write_text(text)
    assert cli.main(["upstream", "--tests", "test", "--device", "cpu", *arguments.split()]) == 2
    assert cause in capsys.readouterr().err
