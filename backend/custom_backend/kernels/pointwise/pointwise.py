"""Launches pointwise.cl: any formula over broadcast, strided and converted inputs."""

from collections.abc import Sequence
from string import ascii_lowercase
from typing import NamedTuple

import pyopencl as cl

from custom_backend.dtypes import INT64, DType
from custom_backend.kernels.core.casts import converted, rounded
from custom_backend.kernels.core.library import kernel
from custom_backend.kernels.core.walk import Walk, cached_walk
from custom_backend.runtime.buffer import Argument, Buffer
from custom_backend.runtime.device import Device
from custom_backend.runtime.schedule import Schedule
from custom_backend.runtime.sizes import cache_by_sizes
from custom_backend.view import Constant, Ints, View, broadcast_strides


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
    if status is not None:
        arguments.append(status)
    device = out.buffer.device
    program, walk = _prepare(
        device, device.schedule, formula, out.dtype, out.sizes, out.strides, tuple(layouts),
        status is not None,
    )  # fmt: skip
    device.launch(program, walk.items, walk.at(*offsets), *arguments)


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
    parameters, prefetches, loads = [], [], []
    for name, layout, wanted in zip(ascii_lowercase, layouts, formula.inputs, strict=False):
        dtype = layout[0]
        if len(layout) == 1:
            parameters.append(f", STORAGE({dtype}) {name}_in")
            element = f"{name}_in"
        elif len(layout) == 2:
            element = f"AT(walk, run, {len(strides)}, i)"
            strides.append(layout[1])
        else:
            parameters.append(f", global const STORAGE({dtype}) *{name}_in")
            element = f"{name}_in[AT(walk, run, {len(strides)}, i)]"
            prefetches.append(f"PREFETCH_AHEAD(run, {len(strides)}, {name}_in, first, last);")
            strides.append(broadcast_strides(layout[1], layout[2], len(sizes)))
        value = rounded(f"DECODE({dtype}, {element})", dtype, wanted)
        loads.append(f"const VALUE({wanted}) {name} = {value};")
    if checks_status:
        parameters.append(", global const Status *status")

    result = "result"
    if formula.result is not out:  # round to the result's dtype first, as the CPU does
        result = converted(
            rounded(result, formula.result.widened, formula.result), formula.result, out
        )
    walk = cached_walk(device, schedule, sizes, tuple(strides), True)
    program = kernel(
        device,
        f"{formula.header} pointwise/pointwise.cl",
        "pointwise",
        T=formula.compute,
        OUT=out,
        RESULT=formula.result,
        CHECKS_STATUS=checks_status,
        PARAMETERS="".join(parameters),
        PREFETCH_INPUTS=" ".join(prefetches),
        LOAD_INPUTS=" ".join(loads),
        FORMULA=formula.expression,
        CONVERTED_RESULT=result,
        ON_VECTORS=formula.on_vectors,
        **{"EACH_INPUT(DO)": " ".join(f"DO({name})" for name in ascii_lowercase[: len(layouts)])},
        **walk.macros,
    )
    return program, walk
