"""Copies, casts and fills for any layout."""

from custom_backend.dtypes import BITS, INT64, DType
from custom_backend.kernels.copy.transpose import copy_by_tiles
from custom_backend.kernels.pointwise.pointwise import Call, Formula, Position, apply
from custom_backend.runtime.buffer import Buffer
from custom_backend.runtime.variables import Packed
from custom_backend.view import Constant, View, scratch


def _identity(dtype: DType) -> Formula:
    return Formula("a", (dtype,), dtype, dtype)


def copy(target: View, source: View, status: Buffer | None = None) -> None:
    """Broadcast and convert `source` into `target`. Equal dtypes keep every bit."""
    is_plain = status is None and target.dtype is source.dtype
    if not (is_plain and copy_by_tiles(target.bits(), source.bits())):
        apply(*copy_call(target, source), status)


def copy_call(target: View, source: View) -> Call:
    """As `copy`, for `apply_each`."""
    if target.dtype is source.dtype:
        target, source = target.bits(), source.bits()
    return Call(_identity(source.dtype), target, [source])


def fill_call(target: View, element: Packed) -> Call:
    dtype = BITS[len(element)]
    return Call(_identity(dtype), target.unexpanded().bits(), [Constant(element, dtype)])


def fill(target: View, element: Packed, status: Buffer | None = None) -> None:
    apply(*fill_call(target, element), status)


def fill_zero(target: View, status: Buffer | None = None) -> None:
    fill(target, bytes(target.dtype.size), status)


def contiguous_copy(source: View, dtype: DType | None = None) -> View:
    result = scratch(source.device, source.sizes, dtype or source.dtype)
    copy(result, source)
    return result


def apart_from(target: View, source: View, in_step: bool = False) -> View:
    """`source`, or a copy of it if writing to `target` could change it.

    A kernel that works `in_step` reads each position just before it writes the same one.
    """
    if not source.may_overlap(target):
        return source
    layouts = [
        (view.first_byte, view.sizes, view.strides, view.dtype.size) for view in (target, source)
    ]
    if in_step and layouts[0] == layouts[1]:
        return source
    return contiguous_copy(source.unexpanded()).expanded(source.sizes)


def fill_positions(target: View, position: Position) -> None:
    apply(_identity(INT64), target, [position])
