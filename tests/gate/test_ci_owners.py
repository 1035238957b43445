"""Merging shards, choosing what to rerun, and the summary for a pull request."""

from dataclasses import replace
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from custom_gate import cli, results
from custom_gate.files import UsageError
from custom_gate.reporting import markdown
from custom_gate.results import Key, Result
from custom_gate.running.options import Listing, Options, Shard
from custom_gate.running.rerun import Rerun

DATA = Path(__file__).with_name("data")
FIRST = results.load(DATA / "results-v3.json")
SECOND = replace(FIRST, shard="2/2", results=[Result("opinfo", "sub", "int8", "", "refused")])
EVERYTHING = Options("cpu", [], [], [], [])


def merge(folder, *runs):
    for number, run in enumerate(runs):
        results.save(run, folder / f"{number}.json")
    shards = [str(folder / f"{number}.json") for number in range(len(runs))]
    outputs = ["--json", str(folder / "all.json"), "--junit", str(folder / "all.xml")]
    return cli.main(["merge", *shards, *outputs])


@pytest.mark.parametrize("total", [1, 2, 7])
def test_every_unit_is_in_one_shard_with_the_rest_of_its_op(total):
    listings = [Listing(Key(suite, op, "any"), "", True, True) for suite in "ab" for op in "vwxyz"]
    shares = [Shard(number + 1, total).share_of(listings) for number in range(total)]
    assert sorted(listing for share in shares for listing in share) == listings
    assert sum(len({listing.key.op for listing in share}) for share in shares) == 5


@pytest.mark.parametrize("text", ["0/2", "3/2", "2", "a/b", "1/2/3"])
def test_a_bad_shard_is_refused(text, capsys):
    with pytest.raises(SystemExit):
        cli.main(["run", "--shard", text])
    assert "must be I/N" in capsys.readouterr().err


@pytest.mark.parametrize(
    "others, message",
    [
        ([], "shard 2/2 is missing"),
        ([FIRST], "is shard 1/2, and"),
        ([replace(SECOND, shard="2/3")], "is shard 2/3"),
        ([replace(SECOND, shard="x")], "is damaged"),
        ([replace(SECOND, seed=1)], "the seed is 0 in one and 1"),
        ([replace(SECOND, commit="other")], "the commit is"),
        ([replace(SECOND, selection="other")], "the selection is"),
    ],
)
def test_a_merge_needs_every_shard_of_one_run(tmp_path, capsys, others, message):
    assert merge(tmp_path, FIRST, *others) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "all.json").exists()


def test_the_merge_says_which_suites_and_kernels_were_idle(tmp_path):
    idle = [
        Result("errors", "sub", "any", "", "refused"),
        Result("sizes", "x", "any", "", "agrees"),
    ]
    first = replace(FIRST, unlaunched=["in neither", "in the second"])
    second = replace(
        SECOND, results=SECOND.results + idle, unlaunched=["in neither", "in the first"]
    )
    assert merge(tmp_path, first, second) == 1
    run = results.load(tmp_path / "all.json")
    assert (run.problems, run.unlaunched) == (["the suite errors verified nothing"], ["in neither"])


@pytest.mark.parametrize("name", ["results-v1.json", "results-v2.json"])
def test_old_results_are_their_own_only_shard(tmp_path, name):
    old = results.load(DATA / name)
    assert merge(tmp_path, old) == (0 if old.passed else 1)
    assert results.load(tmp_path / "all.json").results == sorted(old.results, key=lambda x: x.key)


def rerun_of(run, listed):
    listings = [Listing(listing.key, "", False, False) for listing in listed]
    return [listing.key.op for listing in Rerun(Path("old.json"), run).select(EVERYTHING, listings)]


def test_a_rerun_takes_the_failures_and_the_suites_that_verified_nothing():
    assert rerun_of(FIRST, FIRST.results) == ["add"]
    assert rerun_of(SECOND, SECOND.results) == []
    idle = replace(SECOND, problems=results.idle_suites(SECOND.results))
    assert rerun_of(idle, SECOND.results) == ["sub"]
    with pytest.raises(UsageError, match=r"add \[float32\] in opinfo failed in old.json, but no"):
        rerun_of(FIRST, SECOND.results)
    with pytest.raises(UsageError, match="comes from `custom-gate upstream`"):
        Rerun.load(DATA / "results-v2.json", of_upstream=False)


def test_a_rerun_that_cannot_start_keeps_the_earlier_results(tmp_path):
    results.save(FIRST, path := tmp_path / "r.json")
    files = ["--since", str(path), "--json", str(path), "--junit", str(tmp_path / "r.xml")]
    assert cli.main(["run", *files, "--markdown", str(tmp_path)]) == 2
    assert results.load(path) == FIRST


def test_the_summary_keeps_text_as_text_and_fits_a_comment():
    text = "`` <b>x</b> | [a](b) *c* @d\n```\n# e"
    failure = Result(
        text, text, text, "", "disagrees", detail=text * 99, command=text, problem=text
    )
    target = replace(FIRST.target, name=text)
    run = replace(FIRST, target=target, commit=text, results=[failure] * 999, problems=[text])
    page = markdown.render(run)
    html = MarkdownIt().enable("table").render(page)
    assert not any(tag in html for tag in ("<b>", "<a ", "<em>", "<h1>"))
    assert html.count("<pre>") == 20 and html.count("<td") == 4
    assert "And 979 more" in page and len(page) < 65_536
