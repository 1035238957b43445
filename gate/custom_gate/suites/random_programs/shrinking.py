"""Makes a failing program smaller, for as long as it keeps failing."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from custom_gate.suites.random_programs.program import Program
from custom_gate.suites.random_programs.validity import InvalidProgram, validated

_MOST_SECONDS = 100  # each attempt is a compilation, and the unit has a time limit


def shrunk(program: Program, fails: Callable[[Program], bool]) -> Program:
    deadline, tried = time.monotonic() + _MOST_SECONDS, {program}
    candidates = _smaller(program)
    while time.monotonic() < deadline and (candidate := next(candidates, None)):
        try:
            candidate = validated(candidate, candidate.failing and candidate.failing.call)
        except InvalidProgram:
            continue
        if candidate not in tried and fails(candidate):
            program, candidates = candidate, _smaller(candidate)
        tried.add(candidate)
    return program


def _smaller(program: Program) -> Iterator[Program]:
    """Those that make the later attempts cheaper come first."""
    calls = program.calls
    if program.failing:
        yield replace(program, failing=None)
    if program.has_gradients:
        yield replace(program, has_gradients=False)
    if program.dynamic is not False:
        yield replace(program, calls=calls[:2], dynamic=False)
    for count in (1, 3):
        yield replace(program, calls=calls[:count])
    for number in reversed(range(len(program.steps))):
        yield _without(program, number)
    for number, step in enumerate(program.steps):
        if step.target:
            yield _bypassing(program, number)
    for name in program.results:
        yield replace(program, results=tuple(other for other in program.results if other != name))


def _without(program: Program, number: int) -> Program:
    """What depends on the step goes too. A result that goes is replaced by its operand."""
    gone, steps, results = {program.steps[number].target}, [], list(program.results)
    for position, step in enumerate(program.steps):
        if position != number and not {step.x, step.y} & gone:
            steps.append(step)
        elif step.target:
            gone.add(step.target)
            if step.target in results and step.x not in (*results, "a", "b"):
                results.append(step.x)
    kept = tuple(name for name in results if name not in gone)
    return replace(program, steps=tuple(steps), results=kept)


def _bypassing(program: Program, number: int) -> Program:
    """The step's users take its operand."""
    removed = program.steps[number]

    def renamed(name: str) -> str:
        return removed.x if name == removed.target else name

    others = program.steps[:number] + program.steps[number + 1 :]
    steps = tuple(step._replace(x=renamed(step.x), y=renamed(step.y)) for step in others)
    return replace(program, steps=steps, results=tuple(map(renamed, program.results)))
