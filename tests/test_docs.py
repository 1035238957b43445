import json
import re
import sys

import processes
from processes import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def test_the_examples_run(tmp_path):
    one_rank = {
        "LOCAL_RANK": 0,
        "RANK": 0,
        "WORLD_SIZE": 1,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 0,
    }
    command = [sys.executable, ROOT / "tests" / "doc_examples.py", *PAGES]
    result = processes.run(command, cwd=tmp_path, **one_rank)
    assert result.returncode == 0, result.stderr
    assert "Counter({'aten::_spdiags': 1})" in result.stdout


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_links_lead_somewhere():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"]\((\S+?)\)", page.read_text())
    ]
    assert links
    for page, link in links:
        file, _, anchor = link.partition("#")
        target = page.parent / (file or page.name)
        assert target.exists() and (not anchor or anchor in anchors_of(target)), (page, link)


def test_the_files_that_they_name_exist():
    paths = [str(path) for path in ROOT.glob("[a-z]*/**/*.*")]
    pattern = r"`([\w/]+\.(?:py|cl|cpp|h))`"
    pages = [page.read_text() for page in ROOT.glob("docs/*.md")]
    named = {name for page in pages for name in re.findall(pattern, page)}
    assert len(named) > 100
    assert not {name for name in named if not any(path.endswith(f"/{name}") for path in paths)}


def test_the_speed_tables_are_those_of_the_stored_runs(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    import publish

    runs = json.loads(publish.STORED.read_text())
    assert publish.refusal(runs) is None
    blocks, pages = publish.blocks_of(runs), [page.read_text() for page in publish.PAGES]
    assert [publish.filled(page, blocks) for page in pages] == pages, "run bench/publish.py"
    shown = [found[2] for page in pages for found in publish.BLOCK.finditer(page)]
    assert sorted(shown) == sorted(blocks)


def test_a_run_replaces_its_own_tables_and_each_names_its_processor(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    import publish

    stored = json.loads(publish.STORED.read_text())
    table = {"name": "loops", "columns": {}, "rows": []}
    before = next(run for run in stored if "loops" in publish.tables_of([run]))
    latest = before | {"commit": "abc", "tables": [table]}
    runs = publish.updated(stored, latest)
    assert publish.refusal(runs) is None
    assert publish.tables_of(runs) == publish.tables_of(stored) | publish.tables_of([latest])

    elsewhere = latest | {"processor": "another"}
    assert "share a picture" in publish.refusal(publish.updated(stored, elsewhere))
    linalg = [table for run in stored for table in run["tables"] if table["name"] == "linalg"]
    mixed = publish.updated(stored, elsewhere | {"tables": linalg})
    letter = publish.letters_of(mixed)[publish.machine_of(elsewhere)]
    summary = publish.blocks_of(mixed)["headlines"]
    assert publish.refusal(mixed) is None and f"{letter} is 2 cores of another." in summary
    assert summary.count(f"| {letter} |") == 1
    whole = elsewhere | {"tables": [table for run in stored for table in run["tables"]]}
    assert publish.updated(stored, whole) == [whole]
