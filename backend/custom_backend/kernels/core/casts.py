"""OpenCL C expressions that convert a value between dtypes as PyTorch does."""

from custom_backend.dtypes import FLOAT32, FLOAT64, INT64, DType
from custom_backend.errors import UnsupportedError


def converted(value: str, source: DType, target: DType) -> str:
    """`value`, of the source's value type, in the target's value type but not yet rounded to it."""
    if source.widened is target.widened:
        return value
    if "opaque" in (source.kind, target.kind):
        raise UnsupportedError(f"{source} cannot be converted to {target}.")
    if source.kind == "complex":
        real, imaginary = f"({value}).x", f"({value}).y"
        if target.kind == "bool":
            return f"({real} != 0 || {imaginary} != 0)"
        if target.kind == "complex":
            real_dtype = _real_dtype(target)
            return f"({target}_v)(({real_dtype}_v){real}, ({real_dtype}_v){imaginary})"
        return converted(real, _real_dtype(source), target)
    if target.kind == "bool":
        return f"(({value}) != 0)"
    if target.kind == "complex":
        return f"({target}_v)({converted(value, source, _real_dtype(target))}, 0)"
    if {source.kind, target.kind} == {"int", "float"} and INT64 in (source, target):
        return f"{target.widened}_from_{source.widened}({value})"
    if source.widened is FLOAT32 and target.is_integer and target.size < 4:
        # The CPU goes through an int32, whose low bits are zero if the value does not fit.
        return f"({target}_v)(fabs((float)({value})) < 0x1p31f ? (int)({value}) : 0)"
    if source.kind == "float" and target.is_integer and target.name not in ("int32", "int64"):
        # Going through a signed integer makes negative and large values wrap, as on the CPU.
        return f"({target}_v)(({value}) < 0 ? (ulong)(long)({value}) : (ulong)({value}))"
    return f"({target}_v)({value})"


def rounded(value: str, source: DType, target: DType) -> str:
    """As `converted`, holding only what the target can store."""
    value = converted(value, source, target)
    if source is target or target.widened is target:
        return value
    return f"DECODE({target}, ENCODE({target}, {value}))"


def _real_dtype(dtype: DType) -> DType:
    return FLOAT64 if dtype.needs_float64 else FLOAT32
