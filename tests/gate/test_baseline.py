import json
from pathlib import Path

import pytest

from custom_gate import cli, results
from custom_gate.baselines import baseline
from custom_gate.baselines.baseline import Baseline, Entry, Scope
from custom_gate.extent import Miss
from custom_gate.files import UsageError
from custom_gate.results import Key, Result
from custom_gate.running.options import Listing, Options
from processes import ROOT

DATA = Path(__file__).with_name("data")
KEY = Key("opinfo", "add", "float32")
SCOPE = Scope("custom", "intel", "2.13")
MARGINAL = Entry("disagrees", "Rounding.", marginal=True)
KNOWN = Miss("rounding", "3 7", 10, 5.0)
STRIDES = Miss("strides", "3", 0, 0)


@pytest.mark.parametrize(
    "recorded, verdict, problem",
    [
        (None, "on device", ""),
        (None, "host fallback", ""),
        (None, "unverified", "unverified"),
        (Entry("host fallback"), "on device", ""),
        (Entry("on device"), "host fallback", "left the device"),
        (Entry("on device"), "disagrees", "disagrees, was on device"),
        (Entry("disagrees", "why"), "disagrees", ""),
        (Entry("disagrees", "why"), "crashed", "crashed, was disagrees"),
        (Entry("disagrees", "why"), "host fallback", "passes, but the baseline says disagrees"),
        (MARGINAL, "on device", ""),
        (
            MARGINAL._replace(extent=(STRIDES,)),
            "on device",
            "passes, but the baseline says disagrees",
        ),
        (MARGINAL, "disagrees", ""),
        (MARGINAL, "crashed", "crashed, was disagrees"),
        (Entry("refused", " "), "refused", "refused, and its baseline entry gives no reason"),
    ],
)
def test_the_ratchet(recorded, verdict, problem):
    result = Result(*KEY, "pointwise", verdict)
    Baseline(SCOPE, {KEY: recorded} if recorded else {}).judge(result)
    assert result.problem == problem


@pytest.mark.parametrize(
    "torch, nearest", [("2.9", "2.11"), ("2.12", "2.11"), ("2.14", "2.13"), ("3.0", "2.16")]
)
def test_another_torch_borrows_the_nearest_known_failures(tmp_path, torch, nearest):
    other = Key("opinfo", "sub", "float32")
    for minor in ("2.11", "2.13", "2.16"):
        entries = {KEY: Entry("disagrees", f"Since {minor}."), other: Entry("on device")}
        baseline.save(
            Baseline(Scope("custom", "intel", minor), entries), tmp_path / f"{minor}.json"
        )
    assert baseline.borrowed_for(Scope("custom", "pocl", torch), tmp_path) is None
    borrowed = baseline.borrowed_for(Scope("custom", "intel", torch), tmp_path)
    outcomes = [
        (KEY, "disagrees"),
        (KEY, "on device"),
        (other, "host fallback"),
        (KEY, "crashed"),
        (other, "disagrees"),
    ]
    found = [Result(*key, "pointwise", verdict) for key, verdict in outcomes]
    for result in found:
        borrowed.judge(result)
    assert found[0].known_reason == f"Since {nearest}."
    assert [bool(result.problem) for result in found] == [False, False, False, True, True]


def failing(*misses):
    return Result(*KEY, "pointwise", "disagrees", extent=list(misses))


@pytest.mark.parametrize(
    "marginal, recorded, found, seed, problem",
    [
        (False, [KNOWN], KNOWN, 0, ""),
        (False, [KNOWN], Miss("rounding", "7", 20, 10), 0, ""),
        (False, [KNOWN], Miss("rounding", "3 7", 10, 11), 0, "its size is 11, and was 5"),
        (False, [KNOWN], Miss("rounding", "3 7", 21, 5), 0, "21 values"),
        (False, [KNOWN], Miss("rounding", "3 8", 10, 5), 0, "spread to case 8"),
        (False, [KNOWN], Miss("rounding", "4 8", 10, 5), 1, ""),
        (False, [KNOWN], Miss("rounding", "0 1 2 4 8", 10, 5), 1, "spread"),
        (False, [KNOWN], Miss("strides", "3", 0, 0), 0, "another way too (strides)"),
        (False, None, Miss("strides", "3", 0, 0), 0, ""),
        (True, [KNOWN], Miss("rounding", "4 8", 10, 5), 0, ""),
        (True, [KNOWN], Miss("rounding", "0 1 4 8 9", 10, 5), 0, "spread"),
        (True, [KNOWN], Miss("rounding", "3", 1, 1000), 0, "its size is 1000"),
        (True, [], Miss("rounding", "3", 2, 3), 0, ""),
        (True, [], Miss("rounding", "3", 2, 1000), 0, "its size is 1000"),
        (True, [], Miss("non-finite", "3", 1, 0), 0, "another way"),
        (True, [STRIDES], Miss("strides", "4", 0, 0), 0, "spread to case 4"),
        (True, None, KNOWN, 0, ""),
        (True, None, STRIDES, 0, "more than rounding"),
    ],
)
def test_a_known_failure_has_a_size(marginal, recorded, found, seed, problem):
    entry = Entry("disagrees", "why", marginal, None if recorded is None else tuple(recorded))
    Baseline(SCOPE, {KEY: entry}).judge(result := failing(found), seed)
    assert problem in result.problem and bool(problem) == bool(result.problem) != bool(
        result.known_reason
    )


def test_a_worse_failure_is_recorded_only_with_a_reason(tmp_path):
    held, worse = baseline.load(DATA / "baseline-v4.json"), Miss("rounding", "3", 10, 50)
    held.record([failing(worse)], "")
    assert held.entries[KEY] == Entry("disagrees", "Rounding.", False, (KNOWN,))
    held.record([failing(worse)], "More rounding.")
    baseline.save(held, tmp_path / "b.json")
    assert baseline.load(tmp_path / "b.json").entries == {
        KEY: Entry("disagrees", "More rounding.", False, (worse,)),
        KEY._replace(op="cov"): MARGINAL,
    }


def test_a_marginal_failure_keeps_what_other_processors_showed():
    held = Baseline(SCOPE, {KEY: MARGINAL._replace(extent=(KNOWN,))})
    held.record([failing(Miss("rounding", "4", 1, 6))], "")
    assert held.entries[KEY].extent == (Miss("rounding", "3 4 7", 10, 6),)


def test_a_failure_in_more_than_rounding_stops_being_marginal():
    held = Baseline(SCOPE, {KEY: MARGINAL._replace(extent=(KNOWN, STRIDES))})
    held.record([failing(STRIDES)], "")
    assert held.entries[KEY] == Entry("disagrees", "Rounding.", False, (STRIDES,))


@pytest.mark.parametrize(
    "path", sorted(baseline.SHIPPED.rglob("*.json")), ids=lambda path: path.name
)
def test_shipped_marginal_failures_are_measured_and_all_rounding(path):
    marginal = [entry for entry in baseline.load(path).entries.values() if entry.marginal]
    assert all(entry.extent is not None for entry in marginal)
    assert {miss.aspect for entry in marginal for miss in entry.extent} <= {"rounding"}


def test_an_update_keeps_reasons_and_what_did_not_run(tmp_path):
    other, new = KEY._replace(dtype="int8"), KEY._replace(op="sub")
    held = Baseline(SCOPE, {KEY: Entry("refused", "old"), other: Entry("on device")})
    held.record([Result(*key, "pointwise", "refused") for key in (KEY, new)], "fresh")
    baseline.save(held, tmp_path / "b.json")
    assert baseline.load(tmp_path / "b.json").entries == {
        KEY: Entry("refused", "old"),
        other: Entry("on device"),
        new: Entry("refused", "fresh"),
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_of_the_baseline_opens(tmp_path, encoding):
    (tmp_path / "b.json").write_text(
        (DATA / "baseline-v1.json").read_text(), encoding, newline="\r\n"
    )
    assert baseline.load(tmp_path / "b.json") == Baseline(
        SCOPE,
        {
            KEY: Entry("on device"),
            KEY._replace(dtype="int64"): Entry("on device"),
            KEY._replace(op="lgamma"): Entry("host fallback"),
            KEY._replace(op="to_sparse"): Entry("refused", "No sparse tensors."),
        },
    )


def test_version_2_of_the_baseline_keeps_a_marginal_failure_that_passes_here(tmp_path):
    held, key = baseline.load(DATA / "baseline-v2.json"), KEY._replace(op="cov")
    held.record([Result(*key, "pointwise", "on device")], "")
    baseline.save(held, tmp_path / "b.json")
    older = baseline.load(DATA / "baseline-v1.json")
    assert baseline.load(tmp_path / "b.json").entries == older.entries | {
        key: MARGINAL._replace(extent=())
    }


def test_version_1_of_the_results_opens_whole(tmp_path):
    run = results.load(DATA / "results-v1.json")
    assert [result.verdict for result in run.results] == [
        "on device",
        "host fallback",
        "refused",
        "disagrees",
    ]
    results.save(run, tmp_path / "again.json")
    again, old = (
        json.loads(path.read_text()) for path in (tmp_path / "again.json", DATA / "results-v1.json")
    )
    assert all(
        new.items() >= stored.items()
        for new, stored in zip(again.pop("results"), old.pop("results"), strict=True)
    )
    assert again.items() >= (old | {"version": results.VERSION}).items()


def test_version_3_of_the_results_opens_whole(tmp_path):
    run = results.load(DATA / "results-v3.json")
    assert run.results[1].extent == [KNOWN] and run.shard == "1/2"
    results.save(run, tmp_path / "again.json")
    assert results.load(tmp_path / "again.json") == run


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda text: text[:200], "may be truncated"),
        (lambda text: "[1, 2]", "is not a custom-gate-results file"),
        (lambda text: (DATA / "baseline-v1.json").read_text(), "is not a custom-gate-results file"),
        (lambda text: text.replace('"version": 1', '"version": 99'), "format version 99"),
        (lambda text: text.replace('"family"', '"genus"'), "'family' is missing"),
        (lambda text: text.replace('"on device"', '"fine"'), "unknown verdict 'fine'"),
        (lambda text: text.replace('"host_ops": []', '"host_ops": 3'), "'host_ops' cannot be"),
    ],
)
def test_a_bad_results_file_gets_a_clear_error(tmp_path, capsys, damage, message):
    (tmp_path / "a.json").write_text(damage((DATA / "results-v1.json").read_text()))
    assert cli.main(["report", str(tmp_path / "a.json"), "-o", str(tmp_path / "a.html")]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "a.html").exists()


def test_every_shipped_failure_has_a_reason_and_status_is_current(tmp_path):
    shipped = [baseline.load(path) for path in baseline.SHIPPED.glob("*.json")]
    assert shipped and all(known.scope.shipped_path(upstream=False).exists() for known in shipped)
    assert not [
        key
        for known in shipped
        for key, entry in known.entries.items()
        if entry.verdict in results.FAILURES and not entry.reason
    ]
    assert cli.main(["status", "--check", str(ROOT / "STATUS.md")]) == 0
    (tmp_path / "stale.md").write_text((ROOT / "STATUS.md").read_text().replace("marginal", ""))
    assert cli.main(["status", "--check", str(tmp_path / "stale.md")]) == 1


def selected(ops=(), dtypes=(), profile="full"):
    listings = [
        Listing(Key("s", "div", "float32"), "", True, True),
        Listing(Key("s", "div.floor", "int64"), "", True, False),
        Listing(Key("s", "divide", "int8"), "", False, False),
    ]
    options = Options("cpu", [], [], list(ops), list(dtypes), profile, 0, None, 1)
    return [listing.key.op for listing in options.select(listings)]


def test_selection():
    assert selected() == selected(["div"]) == ["div", "div.floor"]
    assert (
        selected(["=div"])
        == selected(profile="ci")
        == selected(dtypes=["torch.float32"])
        == ["div"]
    )
    assert selected(["div*"], ["all"]) == ["div", "div.floor", "divide"]
    with pytest.raises(UsageError, match="--dtypes int8"):
        selected(["div"], ["float32", "int8"])
