"""The dashboard in headless Chromium, driven by a script that is appended to the page."""

import html
import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import processes
from custom_gate import cli, results

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --dump-dom"
)
MARKUP = '</script><img src=x onerror="document.title=1">@DATA@<!--'
HELPERS = """
const texts = (selector) => [...document.querySelectorAll(selector)].map((node) => node.textContent);
function choose(id, property, value) {
  const control = document.getElementById(id);
  control[property] = value;
  for (const type of ["input", "change"]) control.dispatchEvent(new Event(type, { bubbles: true }));
  return texts("tbody th");
}
"""


@pytest.fixture
def observe(tmp_path):
    """Evaluates an expression in a dashboard of two runs, the second with hostile text."""
    processes.needs("Chromium", BROWSER)
    first = Path(__file__).with_name("data") / "results-v1.json"
    run = results.load(first)
    run.results[1].verdict, run.target.name = "on device", MARKUP
    run.results.append(
        replace(
            run.results[3],
            suite="gradients",
            op=MARKUP,
            family=MARKUP,
            detail=MARKUP,
            command=MARKUP,
        )
    )
    results.save(run, second := tmp_path / "second.json")
    page = tmp_path / "page.html"
    assert cli.main(["report", str(first), str(second), "-o", str(page)]) == 0

    def evaluate(expression, *flags):
        probe = (
            f"<script>{HELPERS} document.body.dataset.seen = JSON.stringify({expression});</script>"
        )
        page.write_text(page.read_text() + probe)
        as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
        profile = f"--user-data-dir={tmp_path / 'profile'}"
        dom = processes.run(
            [BROWSER, *FLAGS.split(), *as_root, *flags, profile, page.as_uri()]
        ).stdout
        return json.loads(html.unescape(re.search(r'data-seen="([^"]*)"', dom)[1]))

    return evaluate


def test_content_and_filters(observe):
    seen = observe(
        """{
          figures: texts(".card:first-child .figures div"),
          chart: texts(".chart:first-child > span"),
          cells: texts("tbody td"),
          commands: texts("#failures .command"),
          unverified: texts("#unverified summary"),
          markup: [document.images.length, document.title, document.querySelectorAll("[src], [href]").length],
          search: choose("search", "value", "SUM"),
          clicked: (document.querySelector("tbody button").click(), texts("#cell pre")),
          verdict: (choose("search", "value", ""), choose("verdict", "value", "refused")),
          family: (choose("verdict", "value", ""), choose("family", "value", "pointwise")),
          differing: choose("differing", "checked", true),
          suite: (choose("family", "value", ""), choose("suite", "value", "gradients")),
        }"""
    )
    assert seen["figures"] == ["1● on device", "1H host fallback", "1R refused", "1≠ disagrees"]
    assert seen["chart"][:2] == ["pointwise", "50% on device"]
    assert seen["cells"] == ["·≠", "●●", "H●", "≠≠", "RR"]
    assert len(seen["commands"]) == 5 and MARKUP in seen["commands"]
    assert [text.split()[1] for text in seen["unverified"]] == ["to_sparse"]
    assert seen["markup"] == [0, "Op coverage", 0]
    assert seen["search"] == ["sum"] and "--ops==sum" in seen["clicked"][1]
    assert (seen["verdict"], seen["family"]) == (["to_sparse"], ["add", "lgamma"])
    assert (seen["differing"], seen["suite"]) == (["lgamma"], [MARKUP])


@pytest.mark.parametrize("scheme, background", [(1, "rgb(255, 255, 255)"), (0, "rgb(20, 24, 29)")])
def test_light_and_dark(observe, scheme, background):
    flag = f"--blink-settings=preferredColorScheme={scheme}"
    assert observe("getComputedStyle(document.body).backgroundColor", flag) == background
