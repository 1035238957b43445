"""Numbers as kernels take them, and the OpenCL C that combines two."""

from custom_backend.dtypes import COMPLEX64, COMPLEX128, FLOAT32, FLOAT64, INT32, DType
from custom_backend.kernels.core.casts import converted
from custom_backend.runtime.device import Device
from custom_backend.runtime.variables import Packed, number

# Over arithmetic.cl.
COMBINE_EXPRESSIONS = {
    "sum": "add(a, b)",
    "prod": "multiply(a, b)",
    "amax": "maximum(a, b)",
    "amin": "minimum(a, b)",
    "xor": "a ^ b",
}
# How the CPU rounds a product of complex128 outside its vector loops.
FUSED_COMPLEX_PRODUCT = "(Value)(fma(a.x, b.x, -(a.y * b.y)), fma(a.x, b.y, a.y * b.x))"


def real_argument(value: float, dtype: DType) -> Packed:
    """A kernel argument of the real type in which `dtype` is computed."""
    return number(value, "d" if dtype.needs_float64 else "f")


def identity(reduction: str, dtype: DType) -> str:
    """The reduction's identity element, in OpenCL C."""
    if reduction in ("sum", "prod", "xor") or dtype.kind == "bool":
        return converted(str(int(reduction in ("prod", "amin"))), INT32, dtype)
    if dtype.kind == "float":
        return "INFINITY" if reduction == "amin" else "(-INFINITY)"
    name = {1: "CHAR", 2: "SHRT", 4: "INT", 8: "LONG"}[dtype.size]
    if dtype.kind == "uint":
        return f"U{name}_MAX" if reduction == "amin" else "0"
    return f"{name}_MAX" if reduction == "amin" else f"{name}_MIN"


def scalar_name(dtype: DType) -> str:
    """The OpenCL C type of a real dtype's values, from which vector types are named."""
    if dtype.kind == "float":
        return "double" if dtype.needs_float64 else "float"
    return "u" * (dtype.kind != "int") + {1: "char", 2: "short", 4: "int", 8: "long"}[dtype.size]


def wider_dtype(device: Device, dtype: DType) -> DType:
    """A dtype in which sums and squares of `dtype` cannot overflow, if the device has one."""
    wide = dtype.widened
    return (
        {FLOAT32: FLOAT64, COMPLEX64: COMPLEX128}.get(wide, wide)
        if device.info.has_float64
        else wide
    )
