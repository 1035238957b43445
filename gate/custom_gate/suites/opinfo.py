"""Every OpInfo sample, forward, in every dtype that the CPU supports."""

from collections.abc import Iterator

from custom_gate.suite import Unit
from custom_gate.suites._database import case_of, make_units, samples


def units() -> Iterator[Unit]:
    return make_units(lambda op, dtype: [case_of(op, sample) for sample in samples(op, dtype)])
