"""The suite itself, on the CPU, with faults planted in place of a compiler."""

from itertools import islice

import pytest
import torch

from custom_gate.suites import random_programs
from custom_gate.suites.random_programs.generator import programs

CPU = torch.device("cpu")


def uncompiled(program):
    return program


def loses_writes(program):
    return lambda a, b, *rest: program(a.clone(), b.clone(), *rest)


def keeps_the_first_float(program):
    seen = []
    return lambda *arguments: seen.append(arguments[-1]) or program(*arguments[:-1], seen[0])


def copies_views(program):
    return lambda *arguments: [result.clone() for result in program(*arguments)]


def clamps_indices(program):
    return lambda a, b, i, *rest: program(a, b, i * (i.abs() < 150), *rest)


def first_failure(monkeypatch, compiler, count):
    monkeypatch.setattr(torch, "compile", lambda program, **_: compiler(program))
    monkeypatch.setattr(torch.compiler, "reset", lambda: None)
    failures = (random_programs.compare(programs(str(seed)), CPU) for seed in range(count))
    return next(filter(None, failures), "")


def test_a_seed_always_gives_the_same_programs():
    assert list(islice(programs("7"), 3)) == list(islice(programs("7"), 3))
    assert next(programs("7")) != next(programs("8"))


def test_eager_mode_agrees_with_itself(monkeypatch):
    assert first_failure(monkeypatch, uncompiled, 30) == ""


@pytest.mark.parametrize(
    "fault", [loses_writes, keeps_the_first_float, copies_views, clamps_indices]
)
def test_a_fault_is_found_and_shrunk_to_a_script_that_shows_it(monkeypatch, fault):
    script = first_failure(monkeypatch, fault, 100).partition("\n")[2]
    body = script.partition("def program")[2].partition("def run")[0]
    assert 2 <= len(body.splitlines()) <= 5, script
    with pytest.raises(AssertionError):
        exec(script, {})
    monkeypatch.setattr(torch, "compile", lambda program, **_: program)
    exec(script, {})
