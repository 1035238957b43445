"""Compiles the gpu schedule's programs for AMD, NVIDIA and Intel. docs/gpu-compilers.md explains it."""

import argparse
import hashlib
import os
import random
import re
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import benchmark_calls
import other_calls
import ratchet
from compilers import TARGETS, TOOLS, CompileError, figures_of
from custom_backend.kernels.core.library import written_kernels
from paper_gpu import PaperGpu

_WITH_FLOAT64, _WITHOUT_FLOAT64 = ("gfx90a", "gfx1100", "sm_80"), ("dg2",)
_ARC = TARGETS["dg2"].facts
_NAMES_UNIT_ISA = re.compile("^#define UNIT_ISA ", re.M).search
_NAMES_FLOAT64 = re.compile("float64|complex128").search


@dataclass
class Use:
    call: str  # the first that builds the program
    is_float64: bool  # so does every other
    targets: set[str] = field(default_factory=set)


def uses_of_programs(gpu, makers, by_vendor=()):
    """Each program that the calls launch, with and without float64, and where it must compile."""
    uses = {}

    def note(names, targets, **facts):
        gpu.become(**facts)
        for name in names:
            is_float64 = bool(_NAMES_FLOAT64(name))
            if is_float64 and not gpu.device.info.has_float64:
                continue
            for program in dict.fromkeys(
                launch.program for launch in gpu.launches_of(makers[name])
            ):
                use = uses.setdefault(program, Use(name, is_float64))
                use.is_float64 &= is_float64
                use.targets.update(targets)

    note([name for name in makers if name not in by_vendor], _WITH_FLOAT64)
    note([name for name in makers if name not in by_vendor], _WITHOUT_FLOAT64, **_ARC)
    for program, use in uses.items():  # group tiles are built for each of Intel's devices
        if use.targets.isdisjoint(_WITHOUT_FLOAT64) and "DEFINE_GROUP_GEMM" not in program.source:
            use.targets.add("pvc")
    for name, target in TARGETS.items():
        note([call for call in makers if call in by_vendor], [name], **target.facts)
    return uses


def entry_name(program, use):
    return program.kernel + ", float64" * use.is_float64


def digests_of(uses):
    sources = defaultdict(list)
    for program, use in uses.items():
        sources[entry_name(program, use)].append((program.source, sorted(use.targets)))
    return {
        name: hashlib.sha256(repr(sorted(texts)).encode()).hexdigest()[:12]
        for name, texts in sources.items()
    }


def compiled(uses, targets, jobs):
    """Each program, its use, a target, and its figures there or the CompileError."""

    def attempt(task):
        try:
            return *task, figures_of(task[0].source, task[2])
        except CompileError as error:
            return *task, error

    tasks = [
        (program, uses[program], on)
        for program in sorted(uses)
        for on in targets
        if on in uses[program].targets
    ]
    with ThreadPoolExecutor(jobs) as pool:
        return list(pool.map(attempt, tasks))


def faults_of(results, recorded=None):
    for program, use, target, figures in results:
        if isinstance(figures, CompileError):
            faults = [f"does not compile:\n{figures}"]
        else:
            faults = list(ratchet.broken_rules(program.kernel, use.call, figures, use.is_float64))
            if _NAMES_UNIT_ISA(program.source) and not figures.uses_matrix_units:
                faults.append("has a form for matrix units, but none of their instructions")
            if recorded is not None:
                limits = recorded.get(entry_name(program, use), {}).get(target)
                faults += ratchet.excesses(figures, limits)
        yield from (f"{program.kernel} ({use.call}) on {target}: {fault}" for fault in faults)


def largest_figures(results):
    entries = defaultdict(dict)
    for program, use, target, figures in results:
        if not isinstance(figures, CompileError):
            entry = entries[entry_name(program, use)]
            entry[target] = list(map(max, entry.get(target, [0] * len(ratchet.NAMES)), figures))
    return entries


def _catalogue():
    return benchmark_calls.makers() | other_calls.makers() | dict(other_calls.in_float64())


def _operators():
    import operator_calls  # takes seconds

    return operator_calls.makers()


def _planned_catalogue(gpu):
    uses = uses_of_programs(gpu, _catalogue(), dict(other_calls.multiplying()))
    reached = {program.kernel for program in uses if not program.kernel.endswith(" generated")}
    if odd := reached ^ (written_kernels() - other_calls.CPU_SCHEDULE_ONLY):
        sys.exit(
            f"other_calls.py must reach, or else list, exactly the kernels there are: {sorted(odd)}"
        )
    for_units = {
        on for program in uses if _NAMES_UNIT_ISA(program.source) for on in uses[program].targets
    }
    if idle := TARGETS.keys() - for_units:
        sys.exit(f"No program is planned for the matrix units of {sorted(idle)}.")
    return uses


def _drawn(chance, items, count):
    return chance.sample(sorted(items), min(count, len(items)))


def check(gpu, given):
    """Every kernel whose sources differ from those recorded, and a share of the rest and of all ops."""
    uses, recorded, chance = _planned_catalogue(gpu), ratchet.load(), random.Random(given.seed)
    digests = digests_of(uses)
    changed = {
        name for name, digest in digests.items() if recorded.get(name, {}).get("sources") != digest
    }
    chosen = {program for program in uses if entry_name(program, uses[program]) in changed}
    if changed:
        print(
            f"{len(chosen)} programs have changed. `make record-gpu-figures` spares later runs them."
        )
    chosen.update(_drawn(chance, uses.keys() - chosen, given.programs))
    results = compiled({program: uses[program] for program in chosen}, given.targets, given.jobs)

    print(f"Compiled {len(chosen)} of the {len(uses)} recorded programs.")
    return [*faults_of(results, recorded), *_faults_of_operators(gpu, given, chance, uses)]


def _faults_of_operators(gpu, given, chance, known):
    """They have no recorded figures, so only errors and float64 count."""
    import operator_calls  # takes seconds

    makers = operator_calls.makers()
    uses = uses_of_programs(
        gpu, {name: makers[name] for name in _drawn(chance, makers, given.programs)}
    )
    uses = {
        program: uses[program]
        for program in _drawn(chance, uses.keys() - known.keys(), given.programs)
    }
    for program, use, target, figures in compiled(uses, given.targets, given.jobs):
        if not isinstance(figures, CompileError):
            counts = target == "sm_80" and operator_calls.is_all_float32(use.call)
            figures = figures._replace(scratch=0, float64=figures.float64 * counts)
        yield from faults_of([(program, use, target, figures)])
    print(f"Compiled {len(uses)} programs of other ops.")


def record(gpu, given):
    """Write figures.json. Only kernels whose sources have changed are compiled."""
    uses, before = _planned_catalogue(gpu), ratchet.load()
    digests = digests_of(uses)
    current = {name for name, figures in before.items() if digests.get(name) == figures["sources"]}
    stale = {
        program: use for program, use in uses.items() if entry_name(program, use) not in current
    }
    stale = {
        program: use for program, use in stale.items() if re.search(given.kernels, program.kernel)
    }
    entries = {name: figures for name, figures in before.items() if name in digests}
    results = compiled(stale, TARGETS, given.jobs)
    # A kernel that breaks a rule stays changed, so that every check compiles it.
    faulty = {entry_name(*result[:2]) for result in results if any(faults_of([result]))}
    for name, figures in largest_figures(results).items():
        entries[name] = {"sources": "" if name in faulty else digests[name], **figures}
    ratchet.store(entries)
    print(f"Compiled {len(stale)} of {len(uses)} programs.")
    return list(faults_of(results))


def show(gpu, given):
    """Print the figures of some programs."""
    makers = _operators() if given.ops else _catalogue()
    makers = {
        name: make for name, make in makers.items() if re.search(given.ops or given.calls, name)
    }
    uses = uses_of_programs(gpu, makers, dict(other_calls.multiplying()))
    uses = {
        program: use for program, use in uses.items() if re.search(given.kernels, program.kernel)
    }
    results = compiled(uses, given.targets, given.jobs)
    print(
        f"| Kernel | First call | Target | {' | '.join(ratchet.NAMES)} | float64 | Matrix units |"
    )
    for number, (program, use, target, figures) in enumerate(results):
        cells = ["error"] if isinstance(figures, CompileError) else map(str, figures)
        print(f"| {program.kernel} | {use.call} | {target} | {' | '.join(cells)} |")
        if given.sources:
            with open(
                f"{given.sources}/{number}-{program.kernel.split()[1]}-{target}.cl", "w"
            ) as file:
                file.write(program.source)
    return list(faults_of(results)) if uses else ["Nothing matches."]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    own = {
        command: commands.add_parser(command.__name__, help=command.__doc__)
        for command in (check, record, show)
    }
    for command, options in own.items():
        options.set_defaults(command=command)
        options.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
        if command is not record:
            options.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    own[check].add_argument("--seed", default="", help="picks the share, as a commit's name does")
    own[check].add_argument("--programs", type=int, default=30, help="in each of the two shares")
    for command in (record, show):
        own[command].add_argument("--kernels", default="", help="a pattern for files and names")
    own[show].add_argument("--calls", default="", help="a pattern for the names of recorded calls")
    own[show].add_argument(
        "--ops", help="instead, one for OpInfos and dtypes, such as '^sort int8'"
    )
    own[show].add_argument("--sources", metavar="FOLDER", help="write the programs there")
    given = parser.parse_args()
    if not TOOLS.exists():
        sys.exit(f"There are no compilers. Run `.ci/gpu-compilers {TOOLS}`.")
    sys.exit("\n".join(given.command(PaperGpu(), given)) or 0)


if __name__ == "__main__":
    main()
