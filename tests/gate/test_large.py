"""The suite of OpInfo entries at working size."""

import pytest

import processes
from gate.test_run import found_in, gate

pytestmark = pytest.mark.xdist_group("gate")


@pytest.mark.slow
def test_faults_that_need_size_are_found_and_their_commands_reproduce_them(tmp_path):
    ops = "=neg,nn.functional.hardswish,bincount,item"
    finished = gate(tmp_path, f"run --import planted_at_size --suite large --ops {ops} --jobs 1")
    found = {(result.op, result.dtype): result for result in found_in(tmp_path).results}
    assert finished.returncode == 1
    assert {key for key, result in found.items() if result.problem} == {
        *(("neg", dtype) for dtype in ("float32", "bfloat16", "int64")),
        ("nn.functional.hardswish", "bfloat16"),
        ("bincount", "int64"),
    }
    assert "on [2203 x 1021]: result 0 differs" in found["neg", "int64"].detail
    assert found["item", "float32"].verdict == "skipped"
    assert "could not grow 1 entries: item." in finished.stdout

    failure = found["nn.functional.hardswish", "bfloat16"]
    assert "(1 of 6 fail): on [8 x 48 x 45 x 47] channels-last; with backward" in failure.detail
    assert gate(tmp_path, failure.command.partition("custom-gate ")[2]).returncode == 1
    (again,) = found_in(tmp_path).results
    assert again.detail.partition("):")[2] == failure.detail.partition("):")[2]


def test_few_entries_lack_a_rule_and_the_dashboard_knows_their_aliases():
    """In another process, since loading OpInfo changes PyTorch's global flags."""
    code = """
        import json, pathlib, torch
        from custom_gate.reporting import dashboard
        from custom_gate.suites import _database, large
        from custom_gate.suites.large.rules import _by_name
        ops = _database.ops()
        skipped = {unit.op for unit in large.units() if unit.skip_reason}
        assert 0 < len(skipped) < len(ops) / 10, skipped
        if torch.__version__.startswith("2.13"):
            assert not set(_by_name) - {name for op in ops for name in (op.name, op.full_name)}
            shipped = json.loads(pathlib.Path(dashboard.__file__).with_name("aliases.json").read_text())
            assert shipped == {alias.name: op.name for op in ops for alias in op.aliases}
        print("checked")
    """
    assert processes.output_of(code) == "checked"
