"""Batches of matrices, as 3-D views: their blocks, and the GEMMs that update them."""

from custom_backend.dtypes import INT64, DType
from custom_backend.errors import UnsupportedError
from custom_backend.kernels.matmul.layouts import transposed
from custom_backend.kernels.matmul.matmul import matmul
from custom_backend.kernels.pointwise.pointwise import Formula, Position, apply
from custom_backend.runtime.variables import number
from custom_backend.view import View, scratch


def after(start: int) -> slice:
    return slice(start, None)


def workspace(like: View, rows: int, columns: int = 1, dtype: DType | None = None) -> View:
    """A matrix with contiguous columns for each one of `like`."""
    return transposed(scratch(like.device, (like.sizes[0], columns, rows), dtype or like.dtype))


def conjugate_into(target: View, source: View) -> None:
    dtype = source.dtype
    apply(Formula("(Value)(a.x, -a.y)", (dtype,), dtype, dtype), target, [source])


def conjugated(source: View) -> View:
    """A copy, unless it is real."""
    if source.dtype.kind != "complex":
        return source
    result = workspace(source, source.sizes[1], source.sizes[2])
    conjugate_into(result, source)
    return result


def set_identity(a: View) -> None:
    apply(Formula("a == 0", (INT64,), INT64, INT64), a, [Position(0, (0, 1, -1))])


def copy_triangle(target: View, source: View, upper: bool) -> None:
    """The other triangle becomes zero."""
    dtype, steps = target.dtype, (0, -1, 1) if upper else (0, 1, -1)
    formula = Formula("b >= 0 ? a : (Value)0", (dtype, INT64), dtype, dtype)
    apply(formula, target, [source, Position(0, steps)])


def subtract_matmul(target: View, a: View, b: View) -> None:
    if a.sizes[2]:
        minus_one = number(-1, "d" if a.dtype.needs_float64 else "f")
        assert isinstance(minus_one, bytes)
        matmul(target, a, b, target, minus_one.ljust(a.dtype.size, b"\0"))


def require_order(name: str, order: int, most: int) -> None:
    if order > most:
        raise UnsupportedError(f"{name} takes matrices of an order up to {most}, not {order}.")
