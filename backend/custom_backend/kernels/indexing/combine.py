"""The ways in which a scatter combines an old element and new values."""

from typing import NamedTuple

from custom_backend.dtypes import BITS, COMPLEX128, DType
from custom_backend.kernels.core.library import Macros
from custom_backend.kernels.core.numbers import COMBINE_EXPRESSIONS, FUSED_COMPLEX_PRODUCT
from custom_backend.runtime.variables import Packed

_EXPRESSIONS = COMBINE_EXPRESSIONS | {
    "assign": "b",
    "scaled_sum": "add_scaled(a, b, scale)",
    "frequency_scaled_sum": "add_scaled(a, b, scale)",  # by one over the number of values
    "mean": COMBINE_EXPRESSIONS["sum"],
}


class Combine(NamedTuple):
    name: str = "assign"
    wide: bool = False  # narrow floats are rounded once at the end, not at each step
    scale: Packed = b""  # for scaled_sum, in the widened dtype
    counts_old: bool = True  # for mean: whether the old element is one of those averaged

    def element_dtype(self, dtype: DType) -> DType:
        return BITS[dtype.size] if self.name == "assign" else dtype

    def macros(self, dtype: DType, values: DType | None = None) -> Macros:
        fused = self.name == "prod" and dtype is COMPLEX128
        expression = FUSED_COMPLEX_PRODUCT if fused else _EXPRESSIONS[self.name]
        return {
            "T": self.element_dtype(dtype),
            "VALUES": self.element_dtype(values or dtype),
            "COMBINE": expression,
            "LAST_WINS": self.name == "assign",
        }

    def scale_argument(self, dtype: DType) -> Packed:
        return self.scale or bytes(self.element_dtype(dtype).widened.size)

    def needs_whole_segment(self, dtype: DType) -> bool:
        """Whether the reduction needs more state between values than the stored element holds."""
        return self.name in ("mean", "frequency_scaled_sum") or (
            self.wide and dtype.widened is not dtype
        )
