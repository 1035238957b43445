"""The block-scaled number formats, and how an array in one of them is laid out."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from custom_backend.view import Ints

ROUNDINGS = ("rint", "round", "floor", "truncate")


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    family: Literal["mx", "nvfp4", "hif4"]
    bits: int  # of an element
    mantissa: int  # its fraction bits
    bias: int
    emax: int  # the exponent of its largest value
    largest: float
    block: int = 32  # the usual number of elements that share a scale
    is_integer: bool = False

    def element_sizes(self, sizes: Ints) -> Ints:
        """In bytes. 4-bit codes pair up along the last dimension, wherever the blocks run."""
        return (*sizes[:-1], (sizes[-1] + 1) // 2) if self.bits == 4 else sizes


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
    )
}


class Recipe(NamedTuple):
    """The choices of an encoder. All but the rounding apply to the MX formats only."""

    scale: str
    rounding: str
    lower_bound: float  # of a block's largest magnitude, under rceil
    target_max: float  # of dynamic_range


def scale_sizes(sizes: Ints, axis: int, block: int) -> Ints:
    return (*sizes[:axis], -(-sizes[axis] // block), *sizes[axis + 1 :])
