"""Launches draw.cl: any formula over a random number and broadcast inputs."""

from collections.abc import Sequence
from string import ascii_lowercase
from typing import Literal, NamedTuple

import pyopencl as cl

from custom_backend.dtypes import FLOAT32, FLOAT64, DType
from custom_backend.kernels.copy.copy import copy
from custom_backend.kernels.core import bounds
from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.walk import work_items
from custom_backend.kernels.random.philox import PhiloxState
from custom_backend.runtime.buffer import Argument, Buffer
from custom_backend.runtime.device import Device
from custom_backend.runtime.schedule import Schedule
from custom_backend.runtime.sizes import cache_by_sizes
from custom_backend.view import Constant, Ints, View, contiguous_strides, is_dense, scratch

_REJECTION_COST = 16  # in ordinary draws, for sharing out the work


class SamplerSpec(NamedTuple):
    """OpenCL C expressions over the inputs a, b, c... and the variate x, which variates.cl defines.

    A "rejection" recipe has `source` in place of x, for the samplers in rejection.cl.
    """

    variate: Literal["word", "long", "uniform", "normal", "exponential", "cauchy", "rejection"]
    expression: str
    aux: str = ""  # for a second output


def draw(
    spec: SamplerSpec,
    rng_state: PhiloxState,
    out: View,
    inputs: Sequence[View | Constant] = (),
    aux: View | None = None,
    status: Buffer | None = None,
) -> None:
    """Numbers are drawn in the order of a dense output's memory, and else in row-major order.

    Real variates are float64 if the output or an input is. A raised status flag leaves the outputs
    alone.
    """
    count, device = out.numel, out.device
    if not count:
        return
    strides = out.strides if is_dense(out.sizes, out.strides) else contiguous_strides(out.sizes)
    outputs = [out] if aux is None else [out, aux]
    targets = [
        output if _follows(output, strides) else _staging(output, strides) for output in outputs
    ]
    operands = [
        operand
        if isinstance(operand, Constant)
        else _in_step(operand.expanded(out.sizes), strides, targets)
        for operand in inputs
    ]
    arguments: list[Argument] = []
    for operand in (*targets, *operands):
        arguments += (
            [operand.data]
            if isinstance(operand, Constant)
            else [operand.buffer, *longs(operand.offset)]
        )
    kinds = tuple([(operand.dtype, isinstance(operand, View)) for operand in operands])
    program = _prepare(device, device.schedule, spec, out.dtype, aux and aux.dtype, kinds)
    if device.schedule.is_cpu:
        work = count * _REJECTION_COST if spec.variate == "rejection" else count
    else:
        work = count if spec.variate == "rejection" else max(count // 4, 16)
    flag = bounds.unguarded(device) if status is None else status
    items = work_items(device.schedule, work)
    device.launch(program, items, rng_state.argument(), *longs(count), flag, *arguments)
    for wanted, written in zip(outputs, targets, strict=True):
        if written is not wanted:
            copy(wanted, written, status)


def _follows(view: View, strides: Ints) -> bool:
    return view.strides == strides or all(
        size == 1 or own == wanted
        for size, own, wanted in zip(view.sizes, view.strides, strides, strict=True)
    )


def _staging(like: View, strides: Ints) -> View:
    return scratch(like.device, [like.numel], like.dtype).shaped(like.sizes, strides)


def _in_step(view: View, strides: Ints, targets: list[View]) -> View:
    """`view`, or a copy, laid out as the targets and sharing elements with them only one to one."""
    if _follows(view, strides) and all(
        view.has_span_of(target) for target in targets if view.may_overlap(target)
    ):
        return view
    staged = _staging(view, strides)
    copy(staged, view)
    return staged


@cache_by_sizes(1024)
def _prepare(
    device: Device,
    _: Schedule,
    spec: SamplerSpec,
    out: DType,
    aux: DType | None,
    inputs: tuple[tuple[DType, bool], ...],
) -> cl.Kernel:
    parameters, prefetches, loads, store_aux = [], [], [], ""
    if aux:
        parameters.append(f", global STORAGE({aux}) *aux, long aux_offset")
        store_aux = f"aux[aux_offset + i] = ENCODE({aux}, {spec.aux});"
    for name, (dtype, is_array) in zip(ascii_lowercase, inputs, strict=False):
        element = f"{name}_in"
        if is_array:
            parameters.append(f", global const STORAGE({dtype}) *{name}_in, long {name}_offset")
            element += f"[{name}_offset + i]"
            ahead = f"{name}_in + {name}_offset + first + 8 * TILE"
            prefetches.append(f"prefetch_row({ahead}, TILE * {dtype.size});")
        else:
            parameters.append(f", STORAGE({dtype}) {name}_in")
        loads.append(f"const VALUE({dtype}) {name} = DECODE({dtype}, {element});")
    is_wide = out.needs_float64 or any(dtype.needs_float64 for dtype, _ in inputs)
    return kernel(
        device,
        "random/draw.cl",
        "draw",
        OUT=out,
        PRECISION=FLOAT64 if is_wide else FLOAT32,
        REJECTS=spec.variate == "rejection",
        PARAMETERS="".join(parameters),
        PREFETCH_INPUTS=" ".join(prefetches),
        LOAD_INPUTS=" ".join(loads),
        FORMULA=spec.expression,
        STORE_AUX=store_aux,
        **{f"VARIATE_{spec.variate.upper()}": 1},
    )
