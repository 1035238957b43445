"""The host's half of philox.cl."""

from typing import NamedTuple

from custom_backend.kernels.core.parameters import block
from custom_backend.runtime.variables import Packed, philox_argument

_PHILOX_STATE = block("random/philox.cl", "PhiloxState")


class PhiloxState(NamedTuple):
    """2^64 blocks of four random words, which belong to one op."""

    seed: int
    offset: int
    draw: int = 0  # the serial number of the draw from a generator that gave it

    def argument(self) -> Packed:
        data = _PHILOX_STATE.pack(seed=self.seed, offset=self.offset)
        assert isinstance(data, bytes)
        return philox_argument(data, self.draw) if self.draw else data


def threshold(probability: float) -> int:
    """A random word is below this with that probability. It may be 2^32, so pass it as a long."""
    return round(probability * 2**32)
