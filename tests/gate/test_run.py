"""The gate end to end, in real worker processes."""

import json
import os
import re
import shlex
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

import processes
from custom_gate import results
from custom_gate.baselines import baseline
from custom_gate.results import Key

HERE = Path(__file__).parent
TORCH = ".".join(torch.__version__.split(".")[:2])
pytestmark = pytest.mark.xdist_group("gate")


def gate(folder, command, **environment):
    words = [processes.SCRIPTS / "custom-gate", *shlex.split(command)]
    path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    return processes.run(words, cwd=folder, PYTHONPATH=path, **environment)


def found_in(folder):
    return results.load(folder / "gate-results" / "results.json")


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    held = baseline.Baseline(baseline.Scope("custom", "intel", TORCH))
    held.entries[Key("planted", "sqrt", "float32")] = baseline.Entry("on device")
    baseline.save(held, folder / "baseline.json")
    ops = "--suite planted,indexing --ops '*' --dtypes float32"
    finished = gate(
        folder, f"run --import planted_faults {ops} --timeout 15 --jobs 2 --baseline baseline.json"
    )
    return folder, finished, {result.op: result for result in found_in(folder).results}


@pytest.mark.parametrize(
    "op, verdict, evidence",
    [
        ("square", "disagrees", "result 0 differs"),
        ("flip", "disagrees", "differs in 1 of 100 values"),
        ("gather", "disagrees", "raised nothing; the CPU raised RuntimeError"),
        ("index_put", "disagrees", "raised IndexError: index -1 is out of bounds"),
        ("lgamma", "crashed", "SIGKILL"),
        ("digamma", "crashed", "timed out after 15 s"),
        ("dtype", "disagrees", "the dtype of result 0"),
        ("shape", "disagrees", "the shape of result 0"),
        ("aliasing", "disagrees", "aliasing"),
        ("changed_input", "disagrees", "the memory of input 0 differs in 100"),
        ("stray_write", "disagrees", "the memory of input 0 differs in 1 "),
        ("left_on_cpu", "disagrees", "presence on the device"),
        ("error_type", "disagrees", "raised ValueError"),
        ("written_then_refused", "disagrees", "already changed an input"),
        ("biased_random", "disagrees", "distributed differently"),
        ("cached_result", "disagrees", "when called again, result 0 differs in 100"),
        ("cached_address", "disagrees", "when called again, result 0 differs in 100"),
        ("cached_output", "disagrees", "calling it again changed result 0 of the first call"),
        ("refused_only_once", "disagrees", "when called again, raised nothing"),
        ("strides", "disagrees", "are (4, 1), expected (1, 25)"),
        ("refusal", "refused", "NotImplementedError"),
        ("no_oracle", "unverified", "the CPU raises IndexError"),
    ],
)
def test_planted_faults_turn_it_red(planted, op, verdict, evidence):
    _, finished, found = planted
    assert (found[op].verdict, found[op].problem, finished.returncode) == (verdict, verdict, 1)
    assert evidence in found[op].detail
    assert f"$ {found[op].command}\n" in finished.stdout and "--case" in found[op].command


def test_a_secret_download_has_left_the_device(planted):
    found = planted[2]
    assert (found["sqrt"].verdict, found["sqrt"].problem) == ("host fallback", "left the device")
    assert found["sqrt"].host_ops == ["aten::sqrt.out"]
    assert found["python_download"].verdict == "host fallback"


def test_sound_ops_pass_beside_the_faults(planted):
    verdicts = {
        op: planted[2][op].verdict
        for op in ("sound", "reordered_sum", "nan", "scatter_add", "cached_well")
    }
    assert set(verdicts.values()) == {"on device"}, verdicts
    assert planted[2]["scatter_add"].repeated == planted[2]["scatter_add"].cases > 1
    assert found_in(planted[0]).notes == []  # so strides and aliasing were compared
    assert planted[2]["rightly_refused"].verdict == "agrees"
    assert planted[2]["random"].verdict in results.PASSES


def test_junit(planted):
    root = ElementTree.parse(planted[0] / "gate-results" / "junit.xml").getroot()
    problems = sum(bool(result.problem) for result in planted[2].values())
    assert (root.get("tests"), root.get("errors")) == (str(len(planted[2])), "2")
    assert int(root.get("failures")) == problems - 2
    assert "<b>" in root.find(".//testcase[@name='error_type[float32]']/failure").text


def test_a_printed_command_reproduces_just_its_case(planted, tmp_path):
    failure = planted[2]["gather"]
    assert gate(tmp_path, failure.command.partition("custom-gate ")[2]).returncode == 1
    (again,) = found_in(tmp_path).results
    assert (again.key, again.cases) == (failure.key, 1)
    assert again.detail.partition("): ")[2] == failure.detail.partition("): ")[2]


@pytest.mark.slow
def test_the_cpu_passes_with_unknown_placement(tmp_path):
    finished = gate(
        tmp_path, "run --device cpu --ops gather,nn.functional.dropout --profile ci --jobs 1"
    )
    assert finished.returncode == 0 and "No baseline fits" in finished.stdout
    found = found_in(tmp_path).results
    assert {(result.verdict, result.placement) for result in found} == {("agrees", "unknown")}
    assert {result.suite for result in found} == {
        "opinfo",
        "gradients",
        "variants",
        "layouts",
        "errors",
        "indexing",
    }


@pytest.mark.slow
def test_a_baseline_needs_reasons_and_a_suite_that_verifies_something(tmp_path):
    run = "run --import planted_faults --suite planted --jobs 1 --baseline b.json"
    assert gate(tmp_path, f"{run} --ops dtype,refusal --update-baseline").returncode == 1
    written = json.loads((tmp_path / "b.json").read_text())
    for failure in written["known_failures"]:
        failure["reason"] = "planted"
    (tmp_path / "b.json").write_text(json.dumps(written))
    assert gate(tmp_path, f"{run} --ops dtype,refusal").returncode == 0
    assert gate(tmp_path, f"{run} --ops refusal").returncode == 1
    assert found_in(tmp_path).problems == ["the suite planted verified nothing"]


@pytest.mark.slow
def test_a_known_failure_may_not_grow(tmp_path):
    run = "run --import planted_faults --suite planted --ops growing --jobs 1 --baseline b.json"
    assert gate(tmp_path, f"{run} --update-baseline --reason planted").returncode == 0
    finished = gate(tmp_path, f"{run} --update-baseline", PLANTED_FACTOR=1.0001)
    assert finished.returncode == 1 and "a known failure is worse: its size is" in finished.stdout


@pytest.mark.slow
def test_the_sizes_suite_finds_a_fault_of_one_schedule_and_names_idle_kernels(tmp_path):
    finished = gate(tmp_path, "run --import planted_faults --suite sizes --ops histogram --jobs 1")
    run = found_in(tmp_path)
    assert {result.op: result.verdict for result in run.results} == {
        "histogram.cpu_schedule": "on device",
        "histogram.gpu_schedule": "disagrees",
    }
    assert run.results[1].extent[0].cases == "4 6"
    assert "fft/fft.cl fourier_lines" in run.unlaunched and "fourier_lines" in finished.stdout
    assert "reductions/histogram.cl count_bins" not in run.unlaunched


@pytest.mark.slow
def test_shards_merge_into_the_whole_and_a_rerun_takes_what_failed(planted, tmp_path):
    run = "run --import planted_faults --jobs 1"
    ops = ["dtype", "error_type", "refusal", "sound"]
    for number in (1, 2):
        selection = f"--suite planted --ops {','.join(ops)} --seed 5"
        gate(tmp_path, f"{run} {selection} --shard {number}/2 --json {number}.json")
        assert [result.op for result in results.load(tmp_path / f"{number}.json").results] == ops[
            number - 1 :: 2
        ]
    assert gate(tmp_path, "merge 2.json 1.json --markdown pr.md").returncode == 1
    assert [(result.op, result.problem) for result in found_in(tmp_path).results] == [
        (op, planted[2][op].problem) for op in ops
    ]
    assert "## The gate FAILED: 3 problems" in (tmp_path / "pr.md").read_text()

    assert gate(tmp_path, f"{run} --since gate-results/results.json").returncode == 1
    again = found_in(tmp_path)
    assert ([result.op for result in again.results], again.seed) == (ops[:3], 5)


@pytest.mark.slow
def test_a_backend_written_in_python_agrees_and_gets_its_own_status_page(tmp_path):
    run = "run --device plain --import python_backend --jobs 1 --baseline b.json --update-baseline"
    finished = gate(
        tmp_path, f"{run} --suite opinfo,layouts,gradients --ops =add,=sin --dtypes float32"
    )
    assert finished.returncode == 0, finished.stdout
    assert [result.verdict for result in found_in(tmp_path).results] == ["agrees"] * 6
    assert "Not compared: strides" in finished.stdout
    assert gate(tmp_path, "status --baseline b.json").returncode == 0
    page = (tmp_path / "STATUS.md").read_text()
    assert "Device `plain`" in page and not re.search(r"\bmake\b|docs/|]\(|Host-readback", page)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("--device custom:40", "no device custom:40"),
        ("--device plain --import python_backend", "the gate must take views with as_strided"),
        ("--import no_such_backend", "no_such_backend"),
        ("--suite indexing --ops gather,gahter", "--ops gahter matches nothing"),
        ("--suite indexin", "there is no suite 'indexin'"),
        ("--suite indexing --baseline absent.json", "cannot read absent.json"),
    ],
)
def test_bad_usage_exits_2_and_leaves_no_old_results(tmp_path, arguments, message):
    stale = tmp_path / "gate-results" / "results.json"
    stale.parent.mkdir()
    stale.write_bytes((HERE / "data" / "results-v1.json").read_bytes())
    finished = gate(tmp_path, f"run {arguments}", PLAIN_LACKS="as_strided")
    assert finished.returncode == 2 and message in finished.stderr
    assert not stale.exists()
