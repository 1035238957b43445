"""The dashboard in Chromium, used as a person would, on runs of full size."""

import json
import shutil
import statistics
from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

import processes
from custom_gate import cli, results
from custom_gate.speed import results as speed_results
from gate import full_runs
from gate.test_run import found_in, gate

pytestmark = pytest.mark.xdist_group("dashboard")  # one browser

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
DATA = Path(__file__).with_name("data")
SPEED = DATA / "speed-v1.json"
DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 844}
MARKUP = '</script><img src=x onerror="document.title=1">@DATA@<!--"]\\'
RUN_WIDE = "the suite grouped verified nothing"
CHANGES = {
    ("gradients", "mul", "float32"): {"verdict": "host fallback", "host_ops": ["aten::mul.out"]},
    # It still falls back in another suite, so its worst verdict stays as it was.
    ("gradients", "cholesky", "float32"): {"verdict": "on device"},
    ("gradients", "softmax", "float32"): {"verdict": "disagrees", "detail": "3 of 25 differ"},
}
FALLBACKS = {
    ("opinfo", op, "float32"): {"verdict": "host fallback", "host_ops": ["aten::_linalg_svd.U"]}
    for op in ("linalg.svd", "pinverse")
} | {
    (suite, "cholesky", "float32"): {"verdict": "host fallback"}
    for suite in ("opinfo", "gradients")
}


def report(folder, runs, *flags):
    paths = [folder / f"{number}.json" for number in range(len(runs))]
    for run, path in zip(runs, paths, strict=True):
        results.save(run, path)
    page = folder / "page.html"
    assert cli.main(["report", *map(str, (*paths, *flags, "-o", page))]) == 0
    return page.as_uri()


@pytest.fixture(scope="module")
def two_runs(tmp_path_factory):
    """The second differs in one suite, and lacks another."""
    first = full_runs.passing(FALLBACKS)
    second = full_runs.changed(first, CHANGES)
    second.results = [result for result in second.results if result.suite != "collectives"]
    second.problems = [RUN_WIDE]
    return report(tmp_path_factory.mktemp("runs"), [first, second])


@pytest.fixture(scope="module")
def browser():
    processes.needs("Chromium", BROWSER)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def page(browser):
    permissions = ["clipboard-read", "clipboard-write"]
    with browser.new_context(viewport=DESKTOP, permissions=permissions) as context:
        page, errors, requests = context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        yield page
    assert not errors and all(url.endswith("/page.html") for url in requests)


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def rows(page, table="Dense tensors"):
    return texts(page, f'[aria-label="{table}"] tbody th')


def cell(page, op, dtype="float32", group="dense"):
    return page.locator(f'[data-cell="{group}|{op}|{dtype}"]')


def seen_in(page, op, dtype):
    row = page.locator("tr", has=page.get_by_text(op, exact=True), has_text=dtype)
    return row.locator("td").last.text_content()


def search(page, text):
    page.locator("[name=search]").fill(text)


def test_a_failed_run_opens_on_what_is_new(page, two_runs):
    page.goto(two_runs)
    new = texts(page, ".new article")
    assert len(new) == 3 and RUN_WIDE in new[0]
    assert "left the device" in new[1] and "3 of 25 differ" in new[2]
    assert "softmax" not in texts(page, ".known b") and texts(page, ".known b")
    for size in (DESKTOP, PHONE):
        page.set_viewport_size(size)
        expect(page.locator(".new .command").first).to_be_in_viewport(ratio=1)
    page.locator(".new button").first.click()
    expect(page.locator(".new button").first).to_have_text("Copied")
    command = page.evaluate("navigator.clipboard.readText()")
    assert "custom-gate run --device custom --suite gradients --ops==mul " in command


def test_every_change_is_shown_by_suite(page, two_runs):
    page.goto(two_runs + "#view=changes")
    assert texts(page, ".changes h2") == ["Regressions: 2", "Moved onto the device: 1"]
    assert texts(page, ".changes summary") == [
        "mul float32, in gradients: ● on device → H host fallback fails the gate",
        "softmax float32, in gradients: ● on device → ≠ disagrees fails the gate",
        "cholesky float32, in gradients: H host fallback → ● on device",
    ]
    compared, changed, first_only, _ = texts(page, '.numbers tr:has-text("collectives") td')
    assert (compared, changed) == ("0", "0") and int(first_only) > 0

    page.goto(two_runs + "#view=ops&search=cholesky,mul,softmax,distributed")
    expect(cell(page, "cholesky")).to_have_text("HH")
    page.locator("[name=differ]").check()
    assert texts(page, "tbody th") == rows(page, "gradients") == ["cholesky", "mul", "softmax"]
    assert texts(page, "[data-cell]") == ["H●", "●H", "●≠"]


def test_ops_are_found_by_the_names_that_users_know(page, two_runs):
    page.goto(two_runs + "#view=ops&search=matmul,sum,relu,bmm")
    for op in ("matmul", "sum", "nn.functional.relu", "bmm"):
        assert cell(page, op).text_content() == "●●"
    assert cell(page, "bmm", group="sparse").count() == 1

    warning = "aten::_linalg_svd.U has no route on the custom device, so it runs on the CPU."
    for text, first in {
        "torch.linalg.svd": ["linalg.svd"],
        "aten::index_put_": ["index_put", "index_put.accumulate"],
        "index_put_": ["index_put", "index_put.accumulate"],
        "aten::_index_put_impl_": ["index_put"],
        "torch.ops.aten.mul.Tensor": ["mul"],
        "F.relu": ["nn.functional.relu"],
        "index_*": ["index_add"],
        "nn.Dropout": ["nn.functional.dropout"],
        "torch.nn.BatchNorm3d(8, eps=0.1)": ["nn.BatchNorm3d", "nn.functional.batch_norm"],
        "torch.clip": ["clamp"],
        "x.clip(0, 1)": ["clamp"],
        "torch.concat": ["cat"],
        "torch.inverse": ["linalg.inv"],
        "torch.matmul(a, b)": ["matmul"],
        "aten::index.Tensor": ["index"],
    }.items():
        search(page, text)
        assert rows(page)[: len(first)] == first, text
    search(page, "aten::convolution_backward")
    assert {"convolution.cpu_schedule", "nn.functional.conv2d"} <= set(rows(page))
    for text, found in {warning: ["linalg.svd", "pinverse"], "=mul": ["mul"], "([*": []}.items():
        search(page, text)
        assert rows(page) == found, text


def test_the_address_holds_the_view(page, two_runs):
    def view():
        controls = "[...document.forms[0].elements].map((one) => one.value)"
        return page.evaluate(controls), rows(page), texts(page, "#cell h3")

    page.goto(two_runs + "#view=ops&suite=indexing")
    before = view()
    page.locator("[name=search]").press_sequentially("gath")
    cell(page, "gather").click()
    after = view()
    assert after[1:] == (["gather"], ["gather, float32"]) and len(before[1]) > 10
    page.reload()
    assert view() == after
    page.go_back()
    expect(page.locator("[name=search]")).to_have_value("")
    assert view() == before

    page.goto(two_runs + "#view=ops&suite=absent&verdict=disagrees&search==softmax,=abs")
    expect(page.locator("[name=search]")).to_have_value("=softmax,=abs")
    assert view()[0][1:4] == ["", "", "disagrees"] and rows(page) == ["softmax"]


def test_details_open_beside_their_cell_and_go_with_it(page, two_runs):
    page.goto(two_runs + "#view=ops&suite=gradients")
    assert "where" not in rows(page)
    page.locator("#view > section > a").first.click()
    for op in ("abs", "mul"):
        cell(page, op).click()
        box, details = cell(page, op).bounding_box(), page.locator("#cell").bounding_box()
        assert 0 <= details["y"] - box["y"] < 40 and details["y"] + details["height"] <= 800
    assert "where" in rows(page) and "aten::mul.out" in page.locator("#cell").text_content()
    search(page, "=matmul, =add")
    assert not texts(page, "#cell")
    page.locator("[name=suite]").select_option("opinfo")
    cell(page, "matmul", "bool").click()
    assert "not run: No case ran in this dtype" in page.locator("#cell").text_content()


def test_the_keyboard_and_a_phone(page, two_runs):
    def focus_after(*keys):
        for key in keys:
            page.keyboard.press(key)
        return page.evaluate("document.activeElement.dataset.cell")

    page.goto(two_runs + "#view=ops&search==abs,=add")
    page.locator("#key summary").focus()
    assert focus_after("Tab") == "dense|abs|float32"
    assert focus_after("ArrowRight", "Enter", "ArrowDown") == "dense|add|float64"
    assert texts(page, "#cell h3") == ["abs, float64"]
    assert focus_after("Escape") == "dense|abs|float64" and not texts(page, "#cell")
    assert focus_after("Tab") == "sparse|abs|float32"

    page.set_viewport_size(PHONE)
    expect(page.locator(".matrix").first).to_contain_class("wrapped")
    label = cell(page, "add").evaluate("(cell) => getComputedStyle(cell, '::before').content")
    assert label == '"f32"' and cell(page, "add").bounding_box()["width"] >= 44
    for view in ("Failures", "Changes", "Coverage", "Ops"):
        page.locator("nav a", has_text=view).click()
        expect(page.locator("[aria-current]")).to_contain_text(view)
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


def test_coverage_counts_every_verdict_and_aligns_the_runs(page, tmp_path):
    first = results.load(DATA / "results-v1.json")
    verdicts = ("on device", "agrees", "host fallback", "disagrees", "skipped")
    first.results = [replace(first.results[0], op=verdict, verdict=verdict) for verdict in verdicts]
    second = replace(first, results=[replace(first.results[0], family="linalg")])
    page.goto(report(tmp_path, [first, second]) + "#view=coverage")
    assert [row.locator("th, td").all_text_contents() for row in page.locator("tr").all()[3:]] == [
        ["linalg", "Run 1", "not run", "", "", ""],
        ["", "Run 2", "● 1", "1", "100%", "0%"],
        ["pointwise", "Run 1", "● 1✓ 1H 1≠ 1", "4", "75%", "25%"],
        ["", "Run 2", "not run", "", "", ""],
    ]
    boxes = [bar.bounding_box() for bar in page.locator(".bar").all()]
    assert len({(box["x"], box["width"]) for box in boxes}) == 1
    page.locator("#key summary").click()
    meanings = dict(zip(texts(page, "dt"), texts(page, "dd"), strict=True))
    assert "some of its work ran there" in meanings["H host fallback"]


@pytest.mark.slow
def test_a_programs_ops_have_their_verdicts(page, tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "x = torch.ones(2, 2, device='custom', requires_grad=True)\n"
        "torch.nn.functional.linear(x, x).tanh().sum().backward()\n"
        "torch._compute_linear_combination(x.detach(), x.detach())\n"
        "x.bfloat16().sigmoid().backward(x.detach().bfloat16())\n"
    )
    command = [processes.SCRIPTS / "torch-custom", "run", "--json", "ops.json", "train.py"]
    assert processes.run(command, cwd=tmp_path).returncode == 0
    run = full_runs.passing(
        {
            ("gradients", "tanh", "float32"): {"verdict": "disagrees"},
            ("sizes", "sum.gpu_schedule", "float32"): {"verdict": "refused"},
        }
    )
    run.results = [result for result in run.results if result.suite != "large"]
    times = speed_results.load(SPEED)
    slowest = replace(times.timings[0], op="tanh", label=speed_results.BACKWARD_SUFFIX, device=9)
    speed_results.save(replace(times, timings=[*times.timings, slowest]), tmp_path / "speed.json")
    page.goto(report(tmp_path, [run], tmp_path / "speed.json", "--program", tmp_path / "ops.json"))
    seen = dict(zip(texts(page, "tbody th"), texts(page, "td:last-child"), strict=True))
    assert list(seen)[:3] == [
        "aten::_compute_linear_combination",
        "aten::tanh",
        "aten::tanh_backward",
    ]
    assert "aten::detach" in texts(page, '[aria-label="Without a verdict"] tbody th')
    assert "no result" not in page.locator('[aria-label="The rest"]').text_content()
    assert texts(page, '[aria-label="The slowest ops"] tbody th')[0] == "aten::tanh_backward"
    assert seen_in(page, "aten::sigmoid", "bfloat16") == "● on device sigmoid"
    assert seen_in(page, "aten::sigmoid_backward", "bfloat16") == "· not run sigmoid"
    assert "fell back in aten::_compute_linear_combination" in texts(page, "tbody tr")[0]
    assert seen["aten::tanh_backward"] == "≠ disagrees tanh"
    assert seen["aten::sum"] == "R refused sum and 2 more"
    assert seen["aten::linear"] == "● on device nn.functional.linear"
    assert seen["aten::detach"] == "no result under this name"
    page.locator("td a", has_text="linear").click()
    expect(page.locator("tbody th")).to_have_text(["nn.functional.linear"])


def test_text_stays_text_in_every_view(page, tmp_path):
    first = results.load(DATA / "results-v1.json")
    fields = ("suite", "op", "dtype", "family", "detail", "command", "known_reason")
    first.results.append(replace(first.results[3], **dict.fromkeys(fields, MARKUP)))
    failing = replace(first.results[-1], problem=MARKUP, host_ops=[MARKUP])
    second = replace(first, commit=MARKUP, problems=[MARKUP], results=[failing])
    program = json.loads((DATA / "program-v1.json").read_text()) | {"command": MARKUP}
    program["ops"][0] |= {"op": MARKUP, "dtype": MARKUP, "host_ops": [MARKUP]}
    saved = json.dumps(program, indent=1).replace("\n", "\r\n")
    (tmp_path / "ops.json").write_text(saved, encoding="utf-8-sig")
    times = speed_results.load(SPEED)
    times.timings[0] = replace(times.timings[0], op=MARKUP, label=MARKUP, family=MARKUP)
    speed_results.save(times, tmp_path / "speed.json")
    others = (tmp_path / "speed.json", "--program", tmp_path / "ops.json")
    page.goto(report(tmp_path, [first, second], *others))
    for view in ("Your program", "Failures", "Changes", "Coverage", "Speed", "Ops"):
        page.locator("nav a", has_text=view).click()
        expect(page.locator("[aria-current]")).to_contain_text(view)
        assert MARKUP in page.locator("main").text_content() and not texts(page, "img")
    page.locator('[data-cell*="script"]:has(.problem)').click()
    assert texts(page, "#cell .command pre") == [MARKUP] * 2 and page.title() != "1"


def test_what_no_run_verified_and_both_colour_schemes(page, tmp_path):
    run = replace(results.load(DATA / "results-v1.json"), notes=["No views."], unlaunched=["scan"])
    page.goto(report(tmp_path, [run]) + "#view=failures")
    note, kernels = texts(page, ".unchecked p")
    assert note == "No views." and kernels.endswith("never launched: scan")
    assert texts(page, ".never-verified b") == ["to_sparse"]
    for scheme, colour in (("light", "rgb(255, 255, 255)"), ("dark", "rgb(20, 24, 29)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", colour)
        expect(page.locator("[name=search]")).to_have_css("background-color", colour)
        hint = "(box) => getComputedStyle(box, '::placeholder').color"
        expect(page.locator(".quiet").first).to_have_css(
            "color", page.locator("[name=search]").evaluate(hint)
        )


def test_a_fix_is_shown_as_one_and_ops_that_came_or_went_are_named(page, tmp_path):
    passing = full_runs.passing({})
    known = next(result.key for result in passing.results if result.known_reason)
    before = full_runs.changed(passing, {("opinfo", "mul", "float32"): {"verdict": "disagrees"}})
    before.results = [result for result in before.results if result.op != "cos"]
    after = full_runs.changed(passing, {known: {"verdict": "on device"}})
    after.results = [result for result in after.results if result.key[:2] != ("opinfo", "sin")]
    page.goto(report(tmp_path, [before, after]) + "#view=changes")
    assert texts(page, ".changes h2") == ["Fixed: 2"] and not texts(page, ".changes .alarm")
    assert "mul float32, in opinfo: ≠ disagrees → ● on device" in texts(page, ".changes summary")
    went, came = (
        section.locator("summary").all_text_contents() for section in page.locator(".alone").all()
    )
    assert went == ["opinfo: sin"] and "opinfo: cos" in came

    page.goto(report(tmp_path, [before, passing]))
    page.reload()
    expect(page.locator("[aria-current]")).to_contain_text("Changes")


def test_a_cell_opens_on_its_own_verdict_and_closes_from_anywhere(page, two_runs):
    page.goto(two_runs + "#view=ops&search==softmax&cell=dense|softmax|float32")
    assert texts(page, "#cell p")[0].startswith("Run 2: ≠ disagrees: A value")
    assert texts(page, "#cell summary")[0].startswith("gradients")
    page.keyboard.press("Escape")
    assert not texts(page, "#cell")

    search(page, "=svd")
    for size in (DESKTOP, PHONE):
        page.set_viewport_size(size)
        expect(cell(page, "svd", "bfloat16")).to_be_visible()
    cell(page, "svd", "bfloat16").click()
    assert "not run" in texts(page, "#cell p")[0]


def test_focus_goes_on_to_the_rows_that_a_link_reveals(page, two_runs):
    page.goto(two_runs + "#view=ops&suite=gradients")
    page.locator("#view > section > a").first.press("Enter")
    expect(page.locator("[data-cell]:focus")).to_have_count(1)
    assert page.evaluate("document.activeElement.parentNode.sectionRowIndex") == 200


def test_on_a_phone_a_command_breaks_only_between_words(page, two_runs):
    page.set_viewport_size(PHONE)
    page.goto(two_runs)
    lines = page.locator(".command span").evaluate_all(
        "(words) => words.map((word) => word.getClientRects().length)"
    )
    assert lines and set(lines) == {1}


def test_malformed_calls_do_not_count_against_coverage(page, tmp_path):
    run = full_runs.passing({})
    run.results = [
        result
        for result in run.results
        if result.family == "fft" and result.suite != "sizes" and result.dtype in ("float32", "any")
    ]
    page.goto(report(tmp_path, [run]) + "#view=coverage")
    assert any(result.suite == "errors" for result in run.results)
    assert page.locator(".bar").first.get_attribute("aria-label") == "20 on device"


def test_speed_beside_the_verdicts_and_by_itself(page, tmp_path):
    timings = speed_results.load(SPEED).timings
    page.goto(report(tmp_path, [full_runs.passing({})], SPEED) + "#view=ops&search==cumsum")
    speeds = [timing.speed for timing in timings if timing.op == "cumsum"]
    shown = float(cell(page, "cumsum").locator(".ratio").text_content().removesuffix("x"))
    assert shown == pytest.approx(statistics.geometric_mean(speeds), abs=0.05)
    cell(page, "cumsum").click()
    assert len(texts(page, "#cell .timings tbody tr")) == len(speeds)

    page.goto(report(tmp_path, [], SPEED))
    page.reload()
    assert texts(page, "nav a") == ["Speed"]
    assert texts(page, ".timings b") == [timing.op for timing in timings]
    assert sum(map(int, filter(None, texts(page, ".histogram small")))) == len(timings)
    page.set_viewport_size(PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    search(page, "torch.cumsum")
    assert set(texts(page, ".timings b")) == {"cumsum"}


@pytest.mark.slow
def test_a_copied_command_reproduces_its_failure(page, tmp_path):
    failed = gate(tmp_path, "run --import planted_faults --suite planted --ops =square --jobs 1")
    page.goto(report(tmp_path, [found_in(tmp_path)]))
    page.locator(".new button").click()
    expect(page.locator(".new button")).to_have_text("Copied")
    copied, (seen, _) = page.evaluate("navigator.clipboard.readText()"), texts(page, ".new pre")
    again = gate(tmp_path, copied.partition("custom-gate ")[2])
    assert failed.returncode == again.returncode == 1 and seen in again.stdout


@pytest.mark.parametrize(
    "program, output, cause",
    [
        ("results-v1.json", "page.html", "is not a torch-custom-report file"),
        ("absent.json", "page.html", "cannot read"),
        ("program-v1.json", "program-v1.json", "would overwrite"),
    ],
)
def test_a_wrong_report_is_refused(tmp_path, monkeypatch, capsys, program, output, cause):
    monkeypatch.chdir(shutil.copytree(DATA, tmp_path / "data"))
    assert cli.main(["report", "results-v1.json", "--program", program, "-o", output]) == 2
    assert cause in capsys.readouterr().err and not Path("page.html").exists()
