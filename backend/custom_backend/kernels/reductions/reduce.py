"""Launches reduce.cl, as a tree of launches whose shape depends only on the layout."""

from collections.abc import Sequence
from functools import partial
from math import prod
from string import ascii_lowercase
from typing import NamedTuple

import pyopencl as cl

from custom_backend.dtypes import BFLOAT16, FLOAT32, FLOAT64, DType
from custom_backend.errors import TooManyDimensionsError
from custom_backend.kernels.copy.copy import copy
from custom_backend.kernels.core.casts import converted, rounded
from custom_backend.kernels.core.library import Macros, kernel
from custom_backend.kernels.core.numbers import (
    COMBINE_EXPRESSIONS,
    identity,
    real_argument,
    scalar_name,
    wider_dtype,
)
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import GRAIN, Dim, Walk, ceil_div, work_items
from custom_backend.runtime.device import Device
from custom_backend.runtime.schedule import Schedule
from custom_backend.runtime.sizes import cache_by_sizes
from custom_backend.runtime.variables import Packed
from custom_backend.view import (
    Ints,
    View,
    broadcast_strides,
    contiguous_strides,
    scratch,
    scratch_in_order,
)

# Terms that one task reduces. An accumulator then sees a few hundred, which keeps sums accurate.
_SPLIT_ALONG_INPUTS = 1 << 16
_GPU_SPLIT_ALONG_INPUTS = 1 << 13
_SPLIT_ALONG_OUTPUTS = 128
_SPLIT_PARAMS = block("reductions/reduce.cl", "SplitParams")
_SHORT_ROW = 16
_FEW_OUTPUTS = 4
_OPERATORS = {"sum": "+", "prod": "*", "xor": "^"}


def squared(value: str) -> str:
    """As a term that minds underflow."""
    return f"({value}) * ({value}) + (({value}) != 0 ? underflow_marker : 0)"


_VECTORIZED_TERMS = ("a", "a * a", squared("a"), "fabs(a)")  # they hold for vectors as they stand


class ReductionSpec(NamedTuple):
    """A reduction. Both expressions are OpenCL C, and may use the real numbers p and q.

    A float32 sum that overflows is made again in float64, where the device has it. So is one that
    underflows, if its term adds `underflow_marker` for each base that is not zero.
    """

    reduction_type: str  # sum, prod, amax, amin or xor
    compute: DType  # of terms and accumulators; never a narrow float
    inputs: tuple[DType, ...]  # each input is first converted to its dtype here
    term: str = "a"  # over the inputs a, b, c... and their row-major `position` among the terms
    project: str = "acc"


class _LaunchConfig(NamedTuple):
    program: cl.Kernel
    items: int
    outputs: Walk
    arguments: tuple[Packed, Packed]
    positions: Ints  # the offset of the operand that counts positions, if there is one
    partial_sizes: Ints  # of the splits' partial results; empty if one launch does it all
    wide: DType  # of those results, and of p and q


def run_reduction(
    spec: ReductionSpec, out: View, sources: Sequence[View], dims: Ints, p: float = 0, q: float = 0
) -> None:
    """Reduce along the sorted `dims`, which `out` lacks or has with size 1.

    The sources broadcast to the first one's shape, and do not overlap `out`.
    """
    if 0 in out.sizes:
        return
    device = out.buffer.device
    try:
        config = _launch_config(
            device, device.schedule, spec, out.dtype, out.strides, _layouts(sources), dims
        )
    except TooManyDimensionsError:
        sources = [_regrouped(source.expanded(sources[0].sizes), dims) for source in sources]
        config = _launch_config(
            device, device.schedule, spec, out.dtype, out.strides, _layouts(sources), dims
        )
    target = scratch(device, config.partial_sizes, config.wide) if config.partial_sizes else out
    device.launch(
        config.program,
        config.items,
        config.outputs.at(target.offset, *[source.offset for source in sources], *config.positions),
        *config.arguments,
        real_argument(p, config.wide),
        real_argument(q, config.wide),
        target.buffer,
        *[source.buffer for source in sources],
    )
    if config.partial_sizes:
        if len(out.sizes) == len(sources[0].sizes):
            out = out.shaped(_without(out.sizes, dims), _without(out.strides, dims))
        rest = ReductionSpec(spec.reduction_type, target.dtype, (target.dtype,), "a", spec.project)
        run_reduction(rest, out, [target], (0,), p, q)


def _layouts(sources: Sequence[View]) -> tuple[tuple[DType, Ints, Ints], ...]:
    return tuple([(source.dtype, source.sizes, source.strides) for source in sources])


def _regrouped(source: View, dims: Ints) -> View:
    """A copy in which the kept dimensions merge, and so do the reduced ones."""
    order = sorted(range(len(source.sizes)), key=dims.__contains__)
    target = scratch_in_order(source, order)
    copy(target, source)
    return target


def _without(values: Ints, dims: Ints) -> Ints:
    return tuple([value for dim, value in enumerate(values) if dim not in dims])


@cache_by_sizes(2048)
def _launch_config(
    device: Device,
    schedule: Schedule,
    spec: ReductionSpec,
    out: DType,
    out_strides: Ints,
    layouts: tuple[tuple[DType, Ints, Ints], ...],
    dims: Ints,
) -> _LaunchConfig:
    sizes = layouts[0][1]
    strides = [broadcast_strides(own, steps, len(sizes)) for _, own, steps in layouts]
    counts_positions = "position" in spec.term
    if counts_positions:
        position_strides = dict(
            zip(dims, contiguous_strides(tuple(sizes[d] for d in dims)), strict=True)
        )
        strides.append(tuple(position_strides.get(dim, 0) for dim in range(len(sizes))))
    if len(out_strides) == len(sizes):
        out_strides = _without(out_strides, dims)
    kept_sizes, terms = _without(sizes, dims), prod(sizes[dim] for dim in dims)

    outputs, inputs = _walks(device, sizes, dims, out_strides, strides)
    along_inputs = _goes_along_inputs(outputs, inputs)
    length = _SPLIT_ALONG_INPUTS if schedule.is_cpu else _GPU_SPLIT_ALONG_INPUTS
    length = length if along_inputs else _SPLIT_ALONG_OUTPUTS
    splits = max(ceil_div(terms, length), 1)
    wide = wider_dtype(device, spec.compute) if spec.reduction_type == "sum" else spec.compute
    if splits > 1:
        outputs, inputs = _walks(device, sizes, dims, contiguous_strides(kept_sizes), strides)
        out, spec = wide, spec._replace(project="acc")

    tasks = outputs.count * splits
    if schedule.is_cpu:
        items = min(work_items(schedule, outputs.count * max(terms, 1)), tasks)
    else:
        items = work_items(schedule, tasks * schedule.group if along_inputs else tasks)
    walk = inputs if along_inputs else outputs
    return _LaunchConfig(
        _program(device, spec, wide, out, [layout[0] for layout in layouts], along_inputs, walk),
        items,
        outputs,
        (
            inputs.at(*[0] * (len(strides) + 1)),
            _SPLIT_PARAMS.pack(count=splits, length=length, stride=outputs.count, terms=terms),
        ),
        (0,) * counts_positions,
        (splits, *kept_sizes) if splits > 1 else (),
        wide,
    )


def _walks(
    device: Device, sizes: Ints, dims: Ints, out_strides: Ints, strides: list[Ints]
) -> tuple[Walk, Walk]:
    """Over the outputs, and over the terms of one. Both follow the first source's memory."""
    remaining = iter(out_strides)
    kept: list[Dim] = []
    reduced: list[Dim] = []
    for dim, size in enumerate(sizes):
        steps = (
            0 if dim in dims else next(remaining),
            *(source_strides[dim] for source_strides in strides),
        )
        if size > 1:
            (reduced if dim in dims else kept).append(Dim(size, steps))
    for group in (kept, reduced):
        group.sort(key=lambda dim: -dim.strides[1])
    operands = len(strides) + 1
    rank = max(Walk(device, group, operands).rank for group in (kept, reduced))
    walk = partial(Walk, device, operands=operands, rank=rank, copies=2, most_positions=prod(sizes))
    return walk(kept), walk(reduced)


def _goes_along_inputs(outputs: Walk, inputs: Walk) -> bool:
    if outputs.count == 1:
        return True
    inputs_are_closer = inputs.inner.strides[1] < outputs.inner.strides[1]
    return inputs.inner.size >= _SHORT_ROW and (
        inputs_are_closer or outputs.inner.size <= _FEW_OUTPUTS
    )


def _vector_macros(spec: ReductionSpec) -> Macros:
    """How the cpu schedule combines vectors of terms, which arithmetic.cl cannot."""
    dtype, reduction_type = spec.compute, spec.reduction_type
    if dtype.kind == "complex":
        return {"COMBINE_VECS": "combine"}
    if dtype.kind == "bool":
        expression = "(a) | (b)" if reduction_type in ("sum", "amax") else "(a) & (b)"
    elif reduction_type in _OPERATORS:
        expression = f"(a) {_OPERATORS[reduction_type]} (b)"
    elif dtype.kind == "float":
        expression = f"(b) != (b) || (a) {'<' if reduction_type == 'amax' else '>'} (b) ? (b) : (a)"
    else:
        expression = f"{reduction_type[1:]}(a, b)"
    return {"SCALAR": scalar_name(dtype), "COMBINE_VECS(a, b)": f"({expression})"}


def _has_vector_terms(spec: ReductionSpec, stored: DType) -> bool:
    is_loadable = stored is spec.compute or (stored is BFLOAT16 and spec.compute is FLOAT32)
    return (
        spec.term in _VECTORIZED_TERMS
        and is_loadable
        and spec.inputs[0] in (stored, spec.compute)
        and spec.compute.kind not in ("bool", "complex")
    )


def _program(
    device: Device,
    spec: ReductionSpec,
    wide: DType,
    out: DType,
    stored: list[DType],
    along_inputs: bool,
    walk: Walk,
) -> cl.Kernel:
    parameters, arguments, prefetches, loads, wide_loads = [], [], [], [], []
    for operand, (dtype, wanted) in enumerate(zip(stored, spec.inputs, strict=True), 1):
        name = ascii_lowercase[operand - 1]
        parameters.append(f", global const STORAGE({dtype}) *{name}_in")
        prefetches.append(f"AHEAD({operand}, {name}_in)")
        value = rounded(f"DECODE({dtype}, {name}_in[INPUT_OFFSET({operand})])", dtype, wanted)
        loads.append(f"const VALUE({wanted}) {name} = {value};")
        arguments.append(f", {name}_in")
        wide_input = wider_dtype(device, wanted)
        wide_loads.append(
            f"const VALUE({wide_input}) {name} = {converted(value, wanted.widened, wide_input)};"
        )
    if "position" in spec.term:
        loads.append(f"const long position = INPUT_OFFSET({len(stored) + 1});")
        wide_loads.append(loads[-1])
    retry_macros: Macros = {"RETRIES_WIDE": wide is not spec.compute}
    if retry_macros["RETRIES_WIDE"]:
        retry_macros |= {
            "WIDE": wide,
            "CHECKS_UNDERFLOW": "underflow_marker" in spec.term,
            "ARGUMENTS": "".join(arguments),
            "LOAD_WIDE_INPUTS": " ".join(wide_loads),
            "CONVERTED_WIDE_RESULT": converted(f"({spec.project})", wide, out),
        }
    return kernel(
        device,
        "reductions/reduce.cl",
        "reduce",
        T=spec.compute,
        REAL=FLOAT64 if spec.compute.needs_float64 else FLOAT32,
        GIVEN=FLOAT64 if wide.needs_float64 else FLOAT32,
        OUT=out,
        COMBINE=COMBINE_EXPRESSIONS[spec.reduction_type],
        IDENTITY=identity(spec.reduction_type, spec.compute),
        TERM=spec.term,
        TERM_IS_VECTORIZED=_has_vector_terms(spec, stored[0]),
        STORED=stored[0],
        CONVERTED_RESULT=converted(f"({spec.project})", spec.compute, out),
        ALONG_INPUTS=along_inputs,
        SHORT_RUNS=along_inputs
        and device.schedule.is_cpu
        and walk.inner.size < _SHORT_ROW
        and walk.count >= GRAIN,
        PARAMETERS="".join(parameters),
        PREFETCH_INPUTS=" ".join(prefetches),
        LOAD_INPUTS=" ".join(loads),
        **retry_macros,
        **_vector_macros(spec),
        **walk.macros,
    )
