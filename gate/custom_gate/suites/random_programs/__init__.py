"""Random programs of several ops through torch.compile, against eager mode on the same device."""

import random
import sys
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import islice
from types import ModuleType

import torch

from custom_gate.comparing import placement
from custom_gate.files import current_commit
from custom_gate.results import describe
from custom_gate.suite import Check, Unit
from custom_gate.suites.random_programs.generator import programs
from custom_gate.suites.random_programs.program import MODES, Program
from custom_gate.suites.random_programs.shrinking import shrunk

_UNITS, _PROGRAMS_PER_UNIT = 200, 10
_UNITS_IN_CI = 2
_MOST_DRAWS = 5
_MODULE = "random_program"


def units() -> Iterator[Unit]:
    turn = zlib.crc32(current_commit().encode())
    for number in range(_UNITS):
        is_its_turn = (number + turn) % (_UNITS // _UNITS_IN_CI) == 0
        cases = partial(_checks, number)
        yield Unit(f"random_programs.{number:03}", None, "fusion", cases, in_ci=is_its_turn)


def _checks(unit: int) -> list[Check]:
    seed = random.getrandbits(32)  # the gate has seeded this generator
    failures: list[str] = []

    def check(number: int, device: torch.device) -> str:
        # Only a unit's first failure is shown, so no time is spent on shrinking the others.
        found = compare(programs(f"{seed} {unit} {number}"), device, shrinks=not failures)
        failures.extend([found] if found else [])
        return found

    return [Check(partial(check, number)) for number in range(_PROGRAMS_PER_UNIT)]


def compare(candidates: Iterator[Program], device: torch.device, shrinks: bool = True) -> str:
    """The failure of the first program that PyTorch can trace, with its script, or ""."""
    for program in islice(candidates, _MOST_DRAWS):
        errors = ((mode, _error_of(program.script(str(device), mode))) for mode in MODES)
        mode, error = next(((mode, error) for mode, error in errors if error), ("", None))
        if error is None:
            return ""
        if not _is_untraceable(program, error):
            return _report(program, device, mode, error, shrinks)
    return f"PyTorch could trace none of {_MOST_DRAWS} programs: {describe(error)}"


def _report(
    program: Program, device: torch.device, mode: str, error: Exception, shrinks: bool
) -> str:
    errors = [error]

    def fails(smaller: Program) -> bool:
        found = _error_of(smaller.script(str(device), mode))
        if found is None or type(found) is not type(error) or _is_untraceable(smaller, found):
            return False
        errors.append(found)
        return True

    script = (shrunk(program, fails) if shrinks else program).script(str(device), mode)
    imports = "import torch_custom\n" if placement.can_measure(device) else ""
    return f"{' '.join(str(errors[-1]).split())[:400]}\n{imports}{script}"


def _error_of(script: str) -> Exception | None:
    torch.compiler.reset()
    module = sys.modules[_MODULE] = ModuleType(_MODULE)  # Dynamo may import a function's module
    try:
        exec(script, vars(module))
    except Exception as error:
        return error
    return None


def _is_untraceable(program: Program, error: Exception) -> bool:
    """Whether Dynamo or AOTAutograd refuse it whatever the backend. A wrong value is no refusal."""
    if not isinstance(error, torch._dynamo.exc.TorchDynamoException):
        return False
    return type(_error_of(program.script("cpu", "", backend="aot_eager"))) is type(error)
