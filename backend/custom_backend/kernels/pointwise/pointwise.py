"""Launches pointwise.cl: any formula over broadcast, strided and converted inputs."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from string import ascii_lowercase
from typing import Any, NamedTuple

import pyopencl as cl

from custom_backend.dtypes import BITS, COMPLEX64, INT64, DType
from custom_backend.kernels.core.bounds import flag_of
from custom_backend.kernels.core.casts import converted, rounded
from custom_backend.kernels.core.library import Macros, kernel
from custom_backend.kernels.core.tensor_lists import Operands, launch_each
from custom_backend.kernels.core.walk import GRAIN, ONE_CORE_BYTES, Walk, cached_walk
from custom_backend.runtime import native
from custom_backend.runtime.buffer import Argument, Buffer
from custom_backend.runtime.device import Device
from custom_backend.runtime.schedule import Schedule
from custom_backend.runtime.sizes import cache_by_sizes
from custom_backend.view import Constant, Ints, View, broadcast_strides

_SHORT_RUN = 16  # as in pointwise.cl
_LONG_RUN = 64
_COPIED_RUN = 512  # longer ones gain from prefetching
_LIGHT_FUNCTIONS = {"add", "add_scaled", "equal", "fma", "maximum", "minimum", "multiply", "negate"}


class Formula(NamedTuple):
    """An OpenCL C expression over the inputs a, b, c..., which may use arithmetic.cl."""

    expression: str
    inputs: tuple[DType, ...]  # each input is first converted to its dtype here
    compute: DType  # the T of arithmetic.cl
    result: DType
    header: str = ""  # a further .cl file that the expression uses
    on_vectors: bool = False  # see pointwise_values.cl; the inputs and result must be floats


class Position(NamedTuple):
    """An int64 input without memory: `start` plus the output's coordinates times `steps`."""

    start: int
    steps: Ints


class Call(NamedTuple):
    formula: Formula
    out: View
    inputs: Sequence[View | Constant]


_Input = tuple[type, DType]  # View, Position or Constant
_Layout = tuple[DType, Ints, Ints] | tuple[DType, Ints] | tuple[DType]  # View, Position, Constant


def apply(
    formula: Formula,
    out: View,
    inputs: Sequence[View | Position | Constant],
    status: Buffer | None = None,
) -> None:
    """Inputs broadcast to `out`, and overlap it exactly or not at all. A raised guard skips it."""
    if 0 in out.sizes:
        return
    layouts: list[_Layout] = []
    offsets = [out.offset]
    arguments: list[Argument] = [out.buffer]
    for operand in inputs:
        if isinstance(operand, View):
            layouts.append((operand.dtype, operand.sizes, operand.strides))
            offsets.append(operand.offset)
            arguments.append(operand.buffer)
        elif isinstance(operand, Position):
            layouts.append((INT64, operand.steps))
            offsets.append(operand.start)
        else:
            layouts.append((operand.dtype,))
            arguments.append(operand.data)
    device = out.buffer.device
    if status is None and native.needs_guard(device.queue, out.buffer.int_ptr):
        status = flag_of(device)
    if status is not None:
        arguments.append(status)
    program, walk = _prepare(
        device, device.schedule, formula, out.dtype, out.sizes, out.strides, tuple(layouts),
        status is not None,
    )  # fmt: skip
    device.launch(program, walk.items, walk.at(*offsets), *arguments)


def apply_each(calls: Sequence[Call]) -> None:
    """As `apply`, with many calls in a launch. None may write where another reads or writes."""
    alike: dict[tuple[Any, ...], list[Operands]] = defaultdict(list)
    for formula, out, inputs in calls:
        views = [operand.expanded(out.sizes) for operand in inputs if isinstance(operand, View)]
        arguments = [each.buffer if isinstance(each, View) else each.data for each in inputs]
        kinds = tuple((type(operand), operand.dtype) for operand in inputs)
        key = out.device, formula, out.dtype, kinds, False
        alike[key].append(Operands([out, *views], [out.buffer, *arguments]))
    for key, sets in alike.items():
        launch_each(partial(_kernel, *key), sets)


@cache_by_sizes(4096)
def _prepare(
    device: Device,
    schedule: Schedule,
    formula: Formula,
    out: DType,
    sizes: Ints,
    out_strides: Ints,
    layouts: tuple[_Layout, ...],
    checks_status: bool,
) -> tuple[cl.Kernel, Walk]:
    strides = [out_strides]
    for layout in layouts:
        if len(layout) == 2:
            strides.append(layout[1])
        elif len(layout) == 3:
            strides.append(broadcast_strides(layout[1], layout[2], len(sizes)))
    walk = cached_walk(device, schedule, sizes, tuple(strides), True)
    if schedule.is_cpu and walk.chunks > 1 and _is_light(formula, walk):
        moved = out.size + sum(layout[0].size for layout in layouts if len(layout) == 3)
        if walk.count * moved <= ONE_CORE_BYTES:
            walk = cached_walk(device, schedule, sizes, tuple(strides), True, walk.count)
    inputs = [((Constant, Position, View)[len(layout) - 1], layout[0]) for layout in layouts]
    macros: Macros = {**walk.macros}
    in_memory = [len(layout) == 3 for layout in layouts if len(layout) > 1]
    packed = {
        n: step
        for n, step in enumerate(walk.inner.strides[1:], 1)
        if schedule.is_cpu and in_memory[n - 1] and step not in (0, 1, -1)
    }
    is_copy = formula.expression == "a" and inputs == [(View, out)] and formula.result is out
    if schedule.is_cpu and walk.count >= GRAIN:
        if (
            is_copy
            and out in BITS.values()
            and walk.inner.strides == (1, 1)
            and walk.inner.size < _COPIED_RUN
        ):
            macros["COPIES_RUNS"] = True
        elif walk.inner.size < _SHORT_RUN and walk.is_dense(0):
            macros["PACKS_RUNS"] = True
            packed = {n: step for n, step in enumerate(walk.inner.strides) if not walk.is_dense(n)}
    return _kernel(device, formula, out, inputs, checks_status, macros, packed), walk


def _is_light(formula: Formula, walk: Walk) -> bool:
    """Whether the kernel takes about as long as a copy does."""
    is_streaming = walk.inner.size >= _LONG_RUN and all(
        step in (0, 1) for step in walk.inner.strides
    )
    calls = re.findall(r"(\w+)\(", formula.expression)
    return is_streaming and formula.compute.kind != "complex" and _LIGHT_FUNCTIONS.issuperset(calls)


def _kernel(
    device: Device,
    formula: Formula,
    out: DType,
    inputs: Sequence[_Input],
    checks_status: bool,
    walk_macros: Macros,
    packed: dict[int, int] | None = None,
) -> cl.Kernel:
    """`packed` has the operands to pack, and their steps along a run."""
    parameters, prefetches, packs, loads, operand = [], [], [], [], 0
    for name, (kind, dtype), wanted in zip(ascii_lowercase, inputs, formula.inputs, strict=False):
        operand += kind is not Constant
        if kind is Constant:
            parameters.append(f"DO(STORAGE({dtype}), {name}_in)")
            element = f"{name}_in"
        elif kind is Position:
            element = f"OFFSET({operand})"
        else:
            parameters.append(f"DO(global const STORAGE({dtype}) *, {name}_in)")
            element = f"{name}_in[OFFSET({operand})]"
            prefetches.append(f"PREFETCH_AHEAD(run, {operand}, {name}_in, first, last);")
        if kind is not Constant and packed and operand in packed:
            in_run = element.replace(f"OFFSET({operand})", f"AT(walk, run, {operand}, i)")
            how = "CONTIGUOUS" if kind is View and packed[operand] == 1 else "STRIDED"
            packs.append(f"DO({name}, STORAGE({dtype}), {how}, {in_run})")
            element = f"{name}_packed[i - first]"
        elif kind is View and dtype is COMPLEX64:
            element = f"LOAD_COMPLEX64({name}_in, OFFSET({operand}))"
        value = rounded(f"DECODE({dtype}, {element})", dtype, wanted)
        loads.append(f"const VALUE({wanted}) {name} = {value};")

    result = "result"
    if formula.result is not out:  # round to the result's dtype first, as the CPU does
        result = converted(
            rounded(result, formula.result.widened, formula.result), formula.result, out
        )
    each_input = " ".join(f"DO({name})" for name in ascii_lowercase[: len(inputs)])
    return kernel(
        device,
        f"{formula.header} pointwise/pointwise.cl",
        "pointwise",
        T=formula.compute,
        OUT=out,
        RESULT=formula.result,
        CHECKS_STATUS=checks_status,
        PREFETCH_INPUTS=" ".join(prefetches),
        LOAD_INPUTS=" ".join(loads),
        FORMULA=formula.expression,
        CONVERTED_RESULT=result,
        ON_VECTORS=formula.on_vectors,
        **{"EACH_INPUT(DO)": each_input, "EACH_PARAMETER(DO)": " ".join(parameters)},
        **({"EACH_PACKED(DO)": " ".join(packs)} if packs else {}),
        **walk_macros,
    )
