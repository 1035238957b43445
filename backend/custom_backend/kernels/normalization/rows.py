"""Launches the kernels that are built on rows.cl: softmax.cl and layer_norm.cl."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import pyopencl as cl

from custom_backend.dtypes import DType
from custom_backend.kernels.copy.copy import contiguous_copy, copy
from custom_backend.kernels.core.library import Macros, kernel, longs
from custom_backend.kernels.core.lines import items_for, splits_per_row, with_last
from custom_backend.kernels.core.numbers import real_argument, wider_dtype
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import ceil_div
from custom_backend.runtime.device import Device
from custom_backend.runtime.schedule import Schedule
from custom_backend.runtime.sizes import cache_by_sizes
from custom_backend.runtime.variables import Packed
from custom_backend.view import Ints, View, contiguous_strides, scratch

_ARRAYS = 8
_ROWS_PARAMS = block("normalization/rows.cl", "RowsParams")
_SMALL_TEAM = 16
_SHORT_ROW = 128
_CPU_VECTOR_WIDTH = 16
_MIN_COLUMNS = 16
_MAX_REDUCTIONS = 3  # as in rows.cl

_Macros = tuple[tuple[str, int | DType], ...]


class Rows(NamedTuple):
    """How a contiguous array divides into rows."""

    number: int
    length: int
    channels: int = 0  # for group norm: the channels in a row, or for softmax a slab's columns
    groups: int = 0  # and the rows in a sample


@cache_by_sizes(4096)
def is_contiguous(sizes: Ints, strides: Ints) -> bool:
    triples = zip(sizes, strides, contiguous_strides(sizes), strict=True)
    return all(size == 1 or stride == wanted for size, stride, wanted in triples)


def packed(view: View) -> View:
    """`view`, or a contiguous copy if it is not."""
    return view if is_contiguous(view.sizes, view.strides) else contiguous_copy(view)


def softmax(out: View, source: View, dim: int, logarithm: bool, safe: bool = False) -> None:
    """A `safe` softmax turns a row of -inf into zeros."""
    _along("softmax", 3, (("LOGARITHM", logarithm), ("SAFE", safe)), out, [source], dim)


def softmax_backward(out: View, grad: View, result: View, dim: int, logarithm: bool) -> None:
    _along("softmax_backward", 2, (("LOGARITHM", logarithm),), out, [grad, result], dim)


def _along(
    name: str, passes: int, macros: _Macros, out: View, sources: list[View], dim: int
) -> None:
    if 0 in out.sizes:
        return
    schedule, (length, *inner) = out.device.schedule, out.sizes[dim:] or (1,)
    columns = prod(inner)
    are_few = length > _SHORT_ROW and out.numel // length < schedule.units * schedule.group
    if columns >= _MIN_COLUMNS and (schedule.is_cpu or not are_few):
        name = f"{name}_columns"
        vectors = ceil_div(columns, _CPU_VECTOR_WIDTH) if schedule.is_cpu else columns
        rows = Rows(out.numel // (length * columns) * vectors, length, columns)
    else:
        out, sources = with_last(out, dim), [with_last(source, dim) for source in sources]
        rows = Rows(prod(out.sizes[:-1]), out.sizes[-1])
    target, sources = out, [packed(source) for source in sources]
    is_usable = out.dtype is sources[0].dtype and is_contiguous(out.sizes, out.strides)
    if not is_usable or any(out.may_overlap(source) for source in sources):
        target = scratch(out.device, out.sizes, sources[0].dtype)
    # The CPU adds up any other dimension than the last in turn.
    register = out.device.info.native_floats * 4 // sources[0].dtype.widened.size
    macros += (("REGISTER", register if dim == len(out.sizes) - 1 else _CPU_VECTOR_WIDTH),)
    _launch("normalization/softmax.cl", name, passes, macros, rows, [target, *sources])
    if target is not out:
        copy(out, target)


def normalize(
    rows: Rows,
    out: View,
    mean: View | None,
    rstd: View,
    source: View,
    weight: View | None,
    bias: View | None,
    epsilon: float,
) -> None:
    """Fill the contiguous `out`, `mean` and `rstd`. Without a mean, this is RMS norm."""
    macros: _Macros = (
        *_variant(rows, out, mean, rstd, weight or bias, weight),
        ("BIASED", bool(bias)),
    )
    macros += (("WIDE", wider_dtype(out.device, out.dtype)),)
    source = packed(source)
    affine = [packed(view) if view else source for view in (weight, bias)]
    arrays = [out, mean or rstd, rstd, source, *affine]
    _launch(
        "normalization/layer_norm.cl",
        "normalize_rows",
        3 if mean else 2,
        macros,
        rows,
        arrays,
        real_argument(epsilon, out.dtype),
    )


def normalize_backward(
    rows: Rows,
    out: View,
    grad: View,
    source: View,
    mean: View | None,
    rstd: View,
    weight: View | None,
) -> None:
    """Fill the contiguous `out` with the gradient of the source."""
    macros = _variant(rows, out, mean, rstd, weight, weight)
    arrays = [packed(view) for view in (out, grad, source, mean or rstd, rstd, weight or rstd)]
    _launch("normalization/layer_norm.cl", "normalize_backward", 2, macros, rows, arrays)


def _variant(
    rows: Rows, out: View, mean: View | None, rstd: View, affine: View | None, weight: View | None
) -> _Macros:
    return (
        ("AFFINE", (affine or out).dtype),
        ("MOMENT", rstd.dtype),
        ("CENTRED", mean is not None),
        ("GROUPED", rows.channels > 0),
        ("WEIGHTED", weight is not None),
    )


def _launch(
    file: str,
    name: str,
    passes: int,
    macros: _Macros,
    rows: Rows,
    arrays: Sequence[View],
    *rest: Packed,
) -> None:
    device = arrays[0].buffer.device
    program, items, splits = _prepare(
        device, device.schedule, file, name, macros, rows, arrays[0].dtype
    )
    offsets = [view.offset for view in arrays] + [0] * (_ARRAYS - len(arrays))
    layout = _ROWS_PARAMS.pack(
        count=rows.number,
        length=rows.length,
        channels=rows.channels,
        groups=rows.groups,
        offset=offsets,
    )
    arguments = (layout, *[view.buffer for view in arrays], *rest)
    if splits == 1:
        return device.launch(program, items, *arguments)
    partials = scratch(device, (rows.number, _MAX_REDUCTIONS, splits), arrays[0].dtype.widened)
    for stage in range(passes):
        device.launch(program, items, *arguments, *longs(stage, splits), partials.buffer)


@cache_by_sizes(1024)
def _prepare(
    device: Device,
    schedule: Schedule,
    file: str,
    name: str,
    macros: _Macros,
    rows: Rows,
    dtype: DType,
) -> tuple[cl.Kernel, int, int]:
    team = min(schedule.group, _SMALL_TEAM) if rows.length <= _SHORT_ROW else schedule.group
    cost, splits = (
        max(rows.length, _CPU_VECTOR_WIDTH),
        splits_per_row(schedule, rows.number, rows.length),
    )
    if name.endswith("columns"):
        team, cost, splits = 1, rows.length * _CPU_VECTOR_WIDTH, 1
    items = (
        rows.number * team * splits if splits > 1 else items_for(schedule, rows.number * team, cost)
    )
    split: Macros = {"SPLIT": True} if splits > 1 else {}
    return kernel(device, file, name, T=dtype, TEAM=team, **split, **dict(macros)), items, splits
