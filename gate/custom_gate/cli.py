"""The `custom-gate` command. Exit status: 0 passed, 1 failed, 2 could not run as asked."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from custom_gate import files, results
from custom_gate.baselines import baseline
from custom_gate.files import UsageError
from custom_gate.reporting import dashboard, status
from custom_gate.reporting.dashboard import program
from custom_gate.reporting.outputs import Outputs
from custom_gate.results import LARGE
from custom_gate.running import merge
from custom_gate.running.options import DEFAULT_TIMEOUT, Options, Shard
from custom_gate.running.rerun import Rerun
from custom_gate.running.run import BaselineUse, run_gate
from custom_gate.running.speed import run_speed
from custom_gate.speed import results as speed_results
from custom_gate.upstream_files import suites_in

_RESULTS = Path("gate-results")


def main(arguments: list[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return 0 if options.command(options) else 1
    except UsageError as error:
        print(f"custom-gate: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("custom-gate: interrupted, so there are no results", file=sys.stderr)
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="custom-gate", description="Compare a PyTorch device with the CPU."
    )
    commands = parser.add_subparsers(
        required=True, metavar="{run,upstream,speed,merge,report,status}"
    )

    run = commands.add_parser("run", help="run the suites and judge them against the baseline")
    run.set_defaults(command=_run)
    _add_cases(run, "suites to run")
    _add_gating(run, _RESULTS / "results.json", _RESULTS / "junit.xml")

    upstream = commands.add_parser("upstream", help="run PyTorch's own test files on the device")
    upstream.set_defaults(command=_upstream)
    upstream.add_argument(
        "--tests", type=Path, required=True, metavar="FOLDER", help="test/ in PyTorch's sources"
    )
    _add_names(upstream, "--files", "files in it, such as nn/test_pooling, for the usual sixteen")
    _add_gating(upstream, _RESULTS / "upstream.json", _RESULTS / "upstream.xml")

    speed = commands.add_parser("speed", help="time each case beside the CPU, the slowest first")
    speed.set_defaults(command=_speed)
    _add_cases(speed, f"suites to time instead of {LARGE}")
    _add_selection(speed)
    speed.add_argument("--json", type=Path, default=_RESULTS / "speed.json", metavar="FILE")
    speed.add_argument(
        "--baseline", type=Path, metavar="FILE", help="earlier times: name what is slower since"
    )

    joined = commands.add_parser("merge", help="join the results of a run's shards, and judge them")
    joined.set_defaults(command=_merge)
    joined.add_argument("shards", nargs="+", type=Path, metavar="RESULTS.json")
    _add_outputs(joined, _RESULTS / "results.json", _RESULTS / "junit.xml")

    report = commands.add_parser("report", help="write an HTML dashboard of one or more runs")
    report.set_defaults(command=_report)
    report.add_argument(
        "runs", nargs="+", type=Path, metavar="RESULTS.json", help="from run, upstream or speed"
    )
    report.add_argument(
        "--program", type=Path, metavar="FILE", help="a report from `torch-custom run --json FILE`"
    )
    report.add_argument(
        "-o", "--output", type=Path, default=_RESULTS / "dashboard.html", metavar="FILE"
    )

    page = commands.add_parser("status", help="write STATUS.md from the baselines")
    page.set_defaults(command=_status)
    page.add_argument("file", type=Path, nargs="?", default=Path("STATUS.md"))
    page.add_argument(
        "--baseline", type=Path, action="append", metavar="FILE", help="default: the shipped ones"
    )
    page.add_argument(
        "--check", action="store_true", help="write nothing, and fail if the file is stale"
    )
    return parser


def _add_names(parser: argparse.ArgumentParser, flag: str, meaning: str) -> None:
    text = f"{meaning}; commas work too"
    parser.add_argument(flag, action="extend", nargs="+", default=[], metavar="NAME", help=text)


def _add_cases(parser: argparse.ArgumentParser, suites: str) -> None:
    _add_names(parser, "--suite", suites)
    add = parser.add_argument
    add("--profile", choices=("full", "ci"), default="full", help="ci takes OpInfo in one dtype")
    add("--seed", type=_number(0, 2**32 - 1), help="default: 0, or that of --since")
    add("--case", type=_number(0, sys.maxsize), help="run only this case of each op")


def _add_selection(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", default="custom", help="default: custom")
    add(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="load a backend or plug-in first",
    )
    ops = "names with their variants, patterns such as 'index_*', or =name for just that one"
    _add_names(parser, "--ops", ops)
    _add_names(parser, "--dtypes", "dtypes such as float32, or all")
    add(
        "--timeout",
        type=_number(1, 10**6),
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="for each op and dtype",
    )
    add("--shard", type=_shard, metavar="I/N", help="run the Ith of N parts")
    add("--since", type=Path, metavar="RESULTS", help="run only what failed the gate in that run")


def _add_gating(parser: argparse.ArgumentParser, json: Path, junit: Path) -> None:
    _add_selection(parser)
    add = parser.add_argument
    cores = min(os.cpu_count() or 1, 8)
    add("--jobs", type=_number(1, 1024), default=cores, help="worker processes")
    _add_outputs(parser, json, junit)
    add("--baseline", type=Path, metavar="FILE", help="use this instead of the shipped one")
    add("--update-baseline", action="store_true", help="record what this run finds")
    add("--reason", default="", help="with --update-baseline, why the new failures are accepted")


def _add_outputs(parser: argparse.ArgumentParser, json: Path, junit: Path) -> None:
    add = parser.add_argument
    add("--json", type=Path, default=json, metavar="FILE")
    add("--junit", type=Path, default=junit, metavar="FILE")
    add("--markdown", type=Path, metavar="FILE", help="also write a summary for a pull request")


def _shard(text: str) -> Shard:
    try:
        return Shard.parse(text)
    except ValueError:
        raise argparse.ArgumentTypeError("must be I/N with I from 1 to N, such as 2/3") from None


def _number(lowest: int, highest: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not lowest <= int(text) <= highest:
            raise argparse.ArgumentTypeError(f"must be from {lowest} to {highest}")
        return int(text)

    return whole_number


def _names(flag: str, given: list[str]) -> list[str]:
    names = [name for word in given for name in word.replace(",", " ").split()]
    if given and not names:
        raise UsageError(f"{flag} names nothing")
    return names


def _run(given: argparse.Namespace) -> bool:
    if given.update_baseline and given.case is not None:
        raise UsageError("--update-baseline needs whole ops, so it cannot go with --case")
    suites = _names("--suite", given.suite)
    return _gate(given, given.seed, suites=suites, profile=given.profile, case=given.case)


def _upstream(given: argparse.Namespace) -> bool:
    names = _names("--files", given.files)
    suites = [] if given.since and not names else suites_in(given.tests, names)
    return _gate(given, 0, suites=suites, tests=given.tests.absolute())


def _speed(given: argparse.Namespace) -> bool:
    suites = _names("--suite", given.suite) or [LARGE]
    options, rerun = _selection(
        given, given.seed, suites=suites, profile=given.profile, case=given.case, is_timing=True
    )
    return run_speed(options, given.json, given.baseline, rerun)


def _gate(given: argparse.Namespace, seed: int | None, **own: Any) -> bool:
    if given.reason and not given.update_baseline:
        raise UsageError("--reason goes with --update-baseline")
    options, rerun = _selection(given, seed, **own)
    outputs = Outputs(given.json, given.junit, given.markdown)
    use = BaselineUse(given.baseline, given.update_baseline, given.reason)
    return run_gate(options, given.jobs, outputs, use, rerun)


def _selection(
    given: argparse.Namespace, seed: int | None, **own: Any
) -> tuple[Options, Rerun | None]:
    ops, dtypes = _names("--ops", given.ops), _names("--dtypes", given.dtypes)
    rerun = Rerun.load(given.since, of_upstream="tests" in own) if given.since else None
    options = Options(
        given.device,
        given.imports,
        ops=ops,
        dtypes=dtypes,
        seed=rerun.earlier.seed if rerun and seed is None else seed or 0,
        timeout=given.timeout,
        shard=given.shard,
        **own,
    )
    return rerun.narrowed(options) if rerun else options, rerun


def _merge(given: argparse.Namespace) -> bool:
    outputs = Outputs(given.json, given.junit, given.markdown)
    outputs.clear(spared=given.shards)
    run = merge.merged([(path, results.load(path)) for path in given.shards])
    outputs.write(run)
    return run.passed


def _report(given: argparse.Namespace) -> bool:
    if given.output.resolve() in [path.resolve() for path in (*given.runs, given.program) if path]:
        raise UsageError(f"the dashboard would overwrite {given.output}")
    readers: list[files.Reader[Any]] = [results.READER, speed_results.READER]
    runs = [(str(path), files.read_json(path, *readers)) for path in given.runs]
    page = dashboard.render(runs, given.program and program.load(given.program))
    files.write_text(given.output, page)
    print(f"Wrote {given.output}")
    return True


def _status(given: argparse.Namespace) -> bool:
    paths = given.baseline or sorted(baseline.SHIPPED.rglob("*.json"))
    if not paths:
        raise UsageError("this installation ships no baselines; name yours with --baseline")
    text = status.render([baseline.load(path) for path in paths])
    if not given.check:
        files.write_text(given.file, text)
        return True
    is_current = (
        given.file.is_file() and given.file.read_text(encoding="utf-8", errors="replace") == text
    )
    print(f"{given.file} is {'current' if is_current else 'stale; run `custom-gate status`'}")
    return is_current
