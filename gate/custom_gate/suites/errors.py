"""OpInfo's malformed calls: the device must raise the type that the CPU raises."""

from collections.abc import Iterator
from functools import partial

from custom_gate.suite import Case, Unit
from custom_gate.suites._database import OpInfo, case_of, family, ops


def units() -> Iterator[Unit]:
    for op in ops():
        if op.error_inputs_func is not None and _cases(
            op
        ):  # some have errors for other devices only
            yield Unit(op.full_name, None, family(op), partial(_cases, op))


def _cases(op: OpInfo) -> list[Case]:
    return [
        case_of(op, error.sample_input, is_error=True) for error in op.error_inputs_func(op, "cpu")
    ]
