"""Element types. Each name has a storage type, a value type and a codec in kernels/types.cl."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["bool", "int", "uint", "float", "complex", "opaque"]


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    size: int
    kind: Kind

    def __repr__(self) -> str:
        return self.name

    @property
    def needs_float64(self) -> bool:
        return self in (FLOAT64, COMPLEX128)

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def widened(self) -> "DType":
        """The type that arithmetic happens in: narrow floats are only storage."""
        if self.kind == "float" and self.size < 4:
            return FLOAT32
        return COMPLEX64 if self in (COMPLEX32, BCOMPLEX32) else self


BOOL = DType("bool", 1, "bool")
UINT8 = DType("uint8", 1, "uint")
UINT16 = DType("uint16", 2, "uint")
UINT32 = DType("uint32", 4, "uint")
UINT64 = DType("uint64", 8, "uint")
INT8 = DType("int8", 1, "int")
INT16 = DType("int16", 2, "int")
INT32 = DType("int32", 4, "int")
INT64 = DType("int64", 8, "int")
FLOAT16 = DType("float16", 2, "float")
BFLOAT16 = DType("bfloat16", 2, "float")
FLOAT32 = DType("float32", 4, "float")
FLOAT64 = DType("float64", 8, "float")
COMPLEX32 = DType("complex32", 4, "complex")
BCOMPLEX32 = DType("bcomplex32", 4, "complex")
COMPLEX64 = DType("complex64", 8, "complex")
COMPLEX128 = DType("complex128", 16, "complex")
FLOAT8_E4M3FN = DType("float8_e4m3fn", 1, "float")
FLOAT8_E5M2 = DType("float8_e5m2", 1, "float")
FLOAT8_E4M3FNUZ = DType("float8_e4m3fnuz", 1, "float")
FLOAT8_E5M2FNUZ = DType("float8_e5m2fnuz", 1, "float")
FLOAT8_E8M0FNU = DType("float8_e8m0fnu", 1, "float")

BY_NAME = {value.name: value for value in list(globals().values()) if isinstance(value, DType)}

# Kernels that only move elements are built once for each width, not for each type.
BITS = {1: UINT8, 2: UINT16, 4: UINT32, 8: UINT64, 16: DType("bits128", 16, "opaque")}


def real_dtype(dtype: DType) -> DType:
    return {COMPLEX64: FLOAT32, COMPLEX128: FLOAT64}.get(dtype, dtype)
