"""Launches reduce.cl, as a tree of launches whose shape depends only on the layout."""

from collections.abc import Sequence
from functools import lru_cache, partial
from math import prod
from string import ascii_lowercase
from typing import NamedTuple

import pyopencl as cl

from custom_backend.dtypes import FLOAT32, FLOAT64, DType
from custom_backend.errors import TooManyDimensionsError
from custom_backend.kernels.copy.copy import copy
from custom_backend.kernels.core.casts import converted, rounded
from custom_backend.kernels.core.library import Macros, kernel
from custom_backend.kernels.core.numbers import JOINS, identity, real_argument, roomier, scalar_name
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import Dim, Walk, ceil_div, work_items
from custom_backend.runtime.device import Device
from custom_backend.runtime.schedule import Schedule
from custom_backend.runtime.variables import Packed
from custom_backend.view import (
    Ints,
    View,
    broadcast_strides,
    contiguous_strides,
    scratch,
    strides_in_order,
)

# Terms that one task joins. A running total then sees a few hundred, which keeps sums accurate.
_PART_ALONG_INPUTS = 1 << 16
_GPU_PART_ALONG_INPUTS = 1 << 13
_PART_ALONG_OUTPUTS = 128
_PARTS = block("reductions/reduce.cl", "Parts")
_SHORT_ROW = 16
_FEW_OUTPUTS = 4
_OPERATORS = {"sum": "+", "prod": "*", "xor": "^"}


def squared(value: str) -> str:
    """As a term that minds underflow."""
    return f"({value}) * ({value}) + (({value}) != 0 ? least : 0)"


_PACK_TERMS = ("a", squared("a"), "fabs(a)")  # these hold for a vector as they stand


class ReductionSpec(NamedTuple):
    """A reduction. Both expressions are OpenCL C, and may use the real numbers p and q.

    A float32 sum that overflows is made again in float64, where the device has it. So is one that
    underflows, if its term adds `least` for each base that is not zero.
    """

    join: str  # sum, prod, amax, amin or xor
    compute: DType  # of terms and totals; never a narrow float
    inputs: tuple[DType, ...]  # each input is first converted to its dtype here
    term: str = "a"  # over the inputs a, b, c... and their row-major `position` among the terms
    finish: str = "total"


class _Plan(NamedTuple):
    program: cl.Kernel
    items: int
    outputs: Walk
    arguments: tuple[Packed, Packed]
    positions: Ints  # the offset of the operand that counts positions, if there is one
    partial_sizes: Ints  # of the parts' totals; empty if one launch does it all
    wide: DType  # of those totals, and of p and q


def run_reduction(
    fold: ReductionSpec, out: View, sources: Sequence[View], dims: Ints, p: float = 0, q: float = 0
) -> None:
    """Join along the sorted `dims`, which `out` lacks or has with size 1.

    The sources broadcast to the first one's shape, and do not overlap `out`.
    """
    if 0 in out.sizes:
        return
    device = out.buffer.device
    try:
        plan = _plan(device, device.schedule, fold, out.dtype, out.strides, _layouts(sources), dims)
    except TooManyDimensionsError:
        sources = [_regrouped(source.expanded(sources[0].sizes), dims) for source in sources]
        plan = _plan(device, device.schedule, fold, out.dtype, out.strides, _layouts(sources), dims)
    target = scratch(device, plan.partial_sizes, plan.wide) if plan.partial_sizes else out
    device.launch(
        plan.program,
        plan.items,
        plan.outputs.at(target.offset, *[source.offset for source in sources], *plan.positions),
        *plan.arguments,
        real_argument(p, plan.wide),
        real_argument(q, plan.wide),
        target.buffer,
        *[source.buffer for source in sources],
    )
    if plan.partial_sizes:
        if len(out.sizes) == len(sources[0].sizes):
            out = out.shaped(_without(out.sizes, dims), _without(out.strides, dims))
        rest = ReductionSpec(fold.join, target.dtype, (target.dtype,), "a", fold.finish)
        run_reduction(rest, out, [target], (0,), p, q)


def _layouts(sources: Sequence[View]) -> tuple[tuple[DType, Ints, Ints], ...]:
    return tuple([(source.dtype, source.sizes, source.strides) for source in sources])


def _regrouped(source: View, dims: Ints) -> View:
    """A copy in which the kept dimensions merge, and so do the joined ones."""
    order = sorted(range(len(source.sizes)), key=dims.__contains__)
    memory = scratch(source.device, source.sizes, source.dtype)
    target = memory.shaped(source.sizes, strides_in_order(source.sizes, order))
    copy(target, source)
    return target


def _without(values: Ints, dims: Ints) -> Ints:
    return tuple([value for dim, value in enumerate(values) if dim not in dims])


@lru_cache(maxsize=2048)
def _plan(
    device: Device,
    schedule: Schedule,
    fold: ReductionSpec,
    out: DType,
    out_strides: Ints,
    layouts: tuple[tuple[DType, Ints, Ints], ...],
    dims: Ints,
) -> _Plan:
    sizes = layouts[0][1]
    strides = [broadcast_strides(own, steps, len(sizes)) for _, own, steps in layouts]
    counts_positions = "position" in fold.term
    if counts_positions:
        places = dict(zip(dims, contiguous_strides(tuple(sizes[d] for d in dims)), strict=True))
        strides.append(tuple(places.get(dim, 0) for dim in range(len(sizes))))
    if len(out_strides) == len(sizes):
        out_strides = _without(out_strides, dims)
    kept_sizes, terms = _without(sizes, dims), prod(sizes[dim] for dim in dims)

    outputs, inputs = _walks(device, sizes, dims, out_strides, strides)
    along_inputs = _goes_along_inputs(outputs, inputs)
    length = _PART_ALONG_INPUTS if schedule.is_cpu else _GPU_PART_ALONG_INPUTS
    length = length if along_inputs else _PART_ALONG_OUTPUTS
    parts = max(ceil_div(terms, length), 1)
    wide = roomier(device, fold.compute) if fold.join == "sum" else fold.compute
    if parts > 1:
        outputs, inputs = _walks(device, sizes, dims, contiguous_strides(kept_sizes), strides)
        out, fold = wide, fold._replace(finish="total")

    tasks = outputs.count * parts
    if schedule.is_cpu:
        items = min(work_items(schedule, outputs.count * max(terms, 1)), tasks)
    else:
        items = work_items(schedule, tasks * schedule.group if along_inputs else tasks)
    walk = inputs if along_inputs else outputs
    return _Plan(
        _program(device, fold, wide, out, [layout[0] for layout in layouts], along_inputs, walk),
        items,
        outputs,
        (
            inputs.at(*[0] * (len(strides) + 1)),
            _PARTS.pack(count=parts, length=length, stride=outputs.count, terms=terms),
        ),
        (0,) * counts_positions,
        (parts, *kept_sizes) if parts > 1 else (),
        wide,
    )


def _walks(
    device: Device, sizes: Ints, dims: Ints, out_strides: Ints, strides: list[Ints]
) -> tuple[Walk, Walk]:
    """Over the outputs, and over the terms of one. Both follow the first source's memory."""
    remaining = iter(out_strides)
    kept: list[Dim] = []
    joined: list[Dim] = []
    for dim, size in enumerate(sizes):
        steps = (
            0 if dim in dims else next(remaining),
            *(source_strides[dim] for source_strides in strides),
        )
        if size > 1:
            (joined if dim in dims else kept).append(Dim(size, steps))
    for group in (kept, joined):
        group.sort(key=lambda dim: -dim.strides[1])
    operands = len(strides) + 1
    rank = max(Walk(device, group, operands).rank for group in (kept, joined))
    walk = partial(Walk, device, operands=operands, rank=rank, copies=2, most_positions=prod(sizes))
    return walk(kept), walk(joined)


def _goes_along_inputs(outputs: Walk, inputs: Walk) -> bool:
    if outputs.count == 1:
        return True
    is_nearer = inputs.inner.strides[1] < outputs.inner.strides[1]
    return inputs.inner.size >= _SHORT_ROW and (is_nearer or outputs.inner.size <= _FEW_OUTPUTS)


def _pack_macros(fold: ReductionSpec) -> Macros:
    """How the cpu schedule joins vectors of terms, which arithmetic.cl cannot."""
    dtype, join = fold.compute, fold.join
    if dtype.kind == "complex":
        return {"JOIN_PACKS": "combine"}
    if dtype.kind == "bool":
        expression = "(a) | (b)" if join in ("sum", "amax") else "(a) & (b)"
    elif join in _OPERATORS:
        expression = f"(a) {_OPERATORS[join]} (b)"
    elif dtype.kind == "float":
        expression = f"(b) != (b) || (a) {'<' if join == 'amax' else '>'} (b) ? (b) : (a)"
    else:
        expression = f"{join[1:]}(a, b)"
    return {"SCALAR": scalar_name(dtype), "JOIN_PACKS(a, b)": f"({expression})"}


def _program(
    device: Device,
    fold: ReductionSpec,
    wide: DType,
    out: DType,
    stored: list[DType],
    along_inputs: bool,
    walk: Walk,
) -> cl.Kernel:
    parameters, arguments, prefetches, loads, wide_loads = [], [], [], [], []
    for operand, (dtype, wanted) in enumerate(zip(stored, fold.inputs, strict=True), 1):
        name = ascii_lowercase[operand - 1]
        parameters.append(f", global const STORAGE({dtype}) *{name}_in")
        prefetches.append(f"AHEAD({operand}, {name}_in)")
        value = rounded(f"DECODE({dtype}, {name}_in[PLACE({operand})])", dtype, wanted)
        loads.append(f"const VALUE({wanted}) {name} = {value};")
        arguments.append(f", {name}_in")
        room = roomier(device, wanted)
        wide_loads.append(f"const VALUE({room}) {name} = {converted(value, wanted.widened, room)};")
    if "position" in fold.term:
        loads.append(f"const long position = PLACE({len(stored) + 1});")
        wide_loads.append(loads[-1])
    redoing: Macros = {"REDOES": wide is not fold.compute}
    if redoing["REDOES"]:
        redoing |= {
            "WIDE": wide,
            "MINDS_UNDERFLOW": "least" in fold.term,
            "ARGUMENTS": "".join(arguments),
            "LOAD_WIDE_INPUTS": " ".join(wide_loads),
            "CONVERTED_WIDE_RESULT": converted(f"({fold.finish})", wide, out),
        }
    return kernel(
        device,
        "reductions/reduce.cl",
        "reduce",
        T=fold.compute,
        REAL=FLOAT64 if fold.compute.needs_float64 else FLOAT32,
        GIVEN=FLOAT64 if wide.needs_float64 else FLOAT32,
        OUT=out,
        COMBINE=JOINS[fold.join],
        IDENTITY=identity(fold.join, fold.compute),
        TERM=fold.term,
        TERM_TAKES_PACKS=fold.term in _PACK_TERMS
        and stored[0] is fold.inputs[0] is fold.compute
        and fold.compute.kind not in ("bool", "complex"),
        CONVERTED_RESULT=converted(f"({fold.finish})", fold.compute, out),
        ALONG_INPUTS=along_inputs,
        PARAMETERS="".join(parameters),
        PREFETCH_INPUTS=" ".join(prefetches),
        LOAD_INPUTS=" ".join(loads),
        **redoing,
        **_pack_macros(fold),
        **walk.macros,
    )
