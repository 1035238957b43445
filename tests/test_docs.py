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
    assert "Counter({'aten::_to_sparse_bsr': 1})" in result.stdout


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
