"""The block-scaled number formats, and how an array in one of them is laid out."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from custom_backend.view import Ints

ROUNDINGS = ("rint", "round", "floor", "truncate")


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    family: Literal["mx", "nvfp4", "hif4", "q_0", "q_k", "q6_k", "grouped"]
    bits: int  # of an element, but for its `high_bits`
    mantissa: int = 0  # its fraction bits
    bias: int = 0
    emax: int = 0  # the exponent of its largest value
    largest: float = 0
    block: int = 32  # the usual number of elements that share a scale
    is_integer: bool = False
    high_bits: int = 0
    zero: int = 0  # the code of 0, in a float-scaled format whose codes are unsigned

    @property
    def is_float_scaled(self) -> bool:
        """See Note [Float-scaled formats] in kernels/quantization/float_scaled.cl."""
        return self.family in _SCALE_WORDS

    @property
    def scale_words(self) -> int:
        """Entries of the scales for each block."""
        return _SCALE_WORDS.get(self.family, 1)

    def element_sizes(self, sizes: Ints) -> Ints:
        """In bytes. 4-bit codes pair up along the last dimension, wherever the blocks run."""
        if self.high_bits:
            return (*sizes[:-1], -(-sizes[-1] // 32) * 4 * (self.bits + self.high_bits))
        return (*sizes[:-1], (sizes[-1] + 1) // 2) if self.bits == 4 else sizes

    def scale_sizes(self, sizes: Ints, axis: int, block: int) -> Ints:
        return (*sizes[:axis], -(-sizes[axis] // block) * self.scale_words, *sizes[axis + 1 :])


_SCALE_WORDS = {"q_0": 1, "q_k": 10, "q6_k": 9, "grouped": 2}


FORMATS = {
    format.name: format
    for format in (
        Format("mxfp8_e4m3", "mx", 8, 3, 7, 8, 448.0),
        Format("mxfp8_e5m2", "mx", 8, 2, 15, 15, 57344.0),
        Format("mxfp6_e2m3", "mx", 6, 3, 1, 2, 7.5),
        Format("mxfp6_e3m2", "mx", 6, 2, 3, 4, 28.0),
        Format("mxfp4", "mx", 4, 1, 1, 2, 6.0),
        Format("mxfp4_e1m2", "mx", 4, 2, 1, 0, 1.75),
        Format("mxint8", "mx", 8, 6, 1, 0, 127 / 64, is_integer=True),
        Format("nvfp4", "nvfp4", 4, 1, 1, 2, 6.0, block=16),
        Format("hif4", "hif4", 4, 2, 1, 0, 1.75, block=64),
        Format("q8_0", "q_0", 8),
        Format("q4_0", "q_0", 4, zero=8),
        Format("q5_0", "q_0", 4, high_bits=1, zero=16),
        Format("q4_k", "q_k", 4, block=256),
        Format("q5_k", "q_k", 4, block=256, high_bits=1),
        Format("q6_k", "q6_k", 4, block=256, high_bits=2, zero=32),
        Format("int4", "grouped", 4, block=128, zero=8),
        Format("int8", "grouped", 8, block=128),
    )
}
ENCODED_FORMATS = tuple(name for name, format in FORMATS.items() if not format.is_float_scaled)


class Recipe(NamedTuple):
    """The choices of an encoder. All but the rounding apply to the MX formats only."""

    scale: str
    rounding: str
    lower_bound: float  # of a block's largest magnitude, under rceil
    target_max: float  # of dynamic_range
