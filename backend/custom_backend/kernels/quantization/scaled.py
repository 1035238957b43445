"""Launches the kernels that convert between plain values and block-scaled formats."""

from functools import lru_cache
from math import prod
from typing import NamedTuple

from custom_backend.dtypes import FLOAT32, UINT8
from custom_backend.formats import FORMATS, ROUNDINGS, Format, Recipe
from custom_backend.kernels.copy.copy import copy, fill_zero
from custom_backend.kernels.core import parameters
from custom_backend.kernels.core.library import Macros, kernel, longs
from custom_backend.kernels.core.walk import Walk, ceil_div, dims_of, in_memory_order, work_items
from custom_backend.kernels.pointwise.pointwise import Formula, apply
from custom_backend.runtime.buffer import Argument
from custom_backend.runtime.device import Device
from custom_backend.runtime.schedule import Schedule
from custom_backend.runtime.sizes import cache_by_sizes
from custom_backend.runtime.variables import Packed
from custom_backend.view import Ints, View, contiguous_strides, scratch

_BLOCKING = parameters.block("quantization/scaled.cl", "Blocking")
_RECIPE = parameters.block("quantization/scaled_rules.cl", "Recipe")
_GPU_SPAN = 8  # as in scaled.cl
_MIN_TRANSPOSED = 32
_FRACTION = 0x7FFFFF
_TENSOR_SCALE = Formula("a / 2688 == 0 ? 1 : a / 2688", (FLOAT32,), FLOAT32, FLOAT32)


class Scaled(NamedTuple):
    """A block-scaled array. Its parts are contiguous, and have the sizes that it implies."""

    format: Format
    sizes: Ints
    axis: int
    block: int
    elements: View
    scales: View
    tensor_scale: View | None  # 0-dim, or one for each row, which only matmuls and lookups take

    def macros(self) -> Macros:
        """What scaled.cl needs."""
        has_row_scales = bool(self.tensor_scale and self.tensor_scale.sizes)
        return _macros(self.format, self.block == self.format.block, has_row_scales)

    def buffers(self) -> tuple[Argument, Argument, Argument]:
        tensor_scale = self.tensor_scale or self.scales  # the stand-in is never read
        return self.elements.buffer, self.scales.buffer, tensor_scale.buffer

    @property
    def tensor_scale_offset(self) -> int:
        return self.tensor_scale.offset if self.tensor_scale else 0


@lru_cache
def _macros(format: Format, usual_block: bool, has_row_scales: bool) -> Macros:
    scaling: Macros = {"SCALING": format.family.upper(), "ZERO": format.zero}
    return {
        **(scaling if format.is_float_scaled else {"SCALING": 0}),
        "HIGH_BITS": format.high_bits,
        "SCALE_WORDS": format.scale_words,
        "NVFP4": format.family == "nvfp4",
        "ROW_SCALES": has_row_scales,
        "HIF4": format.family == "hif4",
        "CODE_BITS": format.bits,
        "INTEGER_CODES": format.is_integer,
        "MANTISSA": format.mantissa,
        "EXPONENT_BIAS": format.bias,
        "EMAX": format.emax,
        "LARGEST_VALUE": f"{float(format.largest)}f",
        "USUAL_BLOCK": format.block,
        "BLOCK_SIZE(given)": format.block if usual_block else "(given)",
    }


class _Config(NamedTuple):
    outer: Walk
    blocking: dict[str, int]  # of Blocking, all but the tensor scale's offset
    along_rows: bool
    unit_step: bool


@cache_by_sizes(1024)
def _config(
    device: Device, _: Schedule, format: Format, sizes: Ints, strides: Ints, axis: int, block: int
) -> _Config:
    sizes, strides, axis = _with_longer_rows(format, sizes, strides, axis, block)
    parts = (format.element_sizes(sizes), format.scale_sizes(sizes, axis, block))
    steps = (strides, *map(contiguous_strides, parts))
    last = len(sizes) - 1
    others = tuple(1 if dim in (axis, last) else size for dim, size in enumerate(sizes))
    blocking = {
        "length": sizes[axis],
        "block": block,
        "blocks": parts[1][axis],
        "value_step": steps[0][axis],
        "element_step": steps[1][axis],
        "scale_step": steps[2][axis],
        "width": sizes[-1],
        "column_step": strides[-1],
    }
    outer = Walk(device, dims_of(others, *steps), 3)
    outer.macros["STEPS"] = 0  # only whole rows are looked up
    return _Config(outer, blocking, axis == last, strides[-1] == 1)


def _with_longer_rows(
    format: Format, sizes: Ints, strides: Ints, axis: int, block: int
) -> tuple[Ints, Ints, int]:
    """Merge the last two dimensions for as long as no byte of the result moves."""
    while len(sizes) > 1 and not (format.high_bits or (format.bits == 4 and sizes[-1] % 2)):
        last = len(sizes) - 1
        if axis < last and sizes[-1] == 1:
            sizes, strides = sizes[:-1], strides[:-1]
            continue
        keeps_blocks = sizes[-1] % block == 0 if axis == last else axis < last - 1
        if not keeps_blocks or (sizes[-2] != 1 and strides[-2] != sizes[-1] * strides[-1]):
            break
        sizes, strides = (*sizes[:-2], sizes[-2] * sizes[-1]), (*strides[:-2], strides[-1])
        axis = min(axis, last - 1)
    return sizes, strides, axis


def _config_for(values: View, scaled: Scaled) -> _Config:
    device = values.device
    layout = (values.sizes, values.strides, scaled.axis, scaled.block)
    return _config(device, device.schedule, scaled.format, *layout)


def _arguments(config: _Config, values: View, scaled: Scaled) -> tuple[Argument, ...]:
    return (
        config.outer.at(values.offset, scaled.elements.offset, scaled.scales.offset),
        _BLOCKING.pack(**config.blocking, tensor_scale_offset=scaled.tensor_scale_offset),
        values.buffer,
        *scaled.buffers(),
    )


def _items(values: View, gpu_items: int) -> int:
    schedule = values.device.schedule
    return work_items(schedule, values.numel if schedule.is_cpu else gpu_items)


def items_for_rows(out: View) -> int:
    """For a kernel that decodes into `out`."""
    return _items(out, prod(out.sizes[:-1]) * ceil_div(out.sizes[-1], _GPU_SPAN))


def encode(out: Scaled, values: View, recipe: Recipe) -> None:
    """Write every byte of the elements and scales. A tensor scale is only read."""
    if not values.numel:
        return
    if _is_transposed(values):
        _encode_transposed(out, values, recipe)
        return
    config = _config_for(values, out)
    program = kernel(
        values.device,
        "quantization/scaled_encode.cl",
        "encode_rows" if config.along_rows else "encode_columns",
        T=values.dtype,
        UNIT_STEP=config.unit_step,
        ROUNDS_TO_EVEN=recipe.rounding == "rint",
        **out.macros(),
        **config.outer.macros,
    )
    per_block = out.format.block if config.along_rows else 1
    items = _items(values, ceil_div(out.scales.numel * per_block, _GPU_SPAN))
    arguments = _arguments(config, values, out)
    values.device.launch(program, items, *arguments, _packed_recipe(out.format, recipe))


def _is_transposed(values: View) -> bool:
    sizes, strides = values.sizes[-2:], values.strides[-2:]
    return len(sizes) == 2 and min(sizes) >= _MIN_TRANSPOSED and strides[0] == 1 < strides[1]


def _swapped(numbers: Ints) -> Ints:
    return (*numbers[:-2], numbers[-1], numbers[-2])


def _encode_transposed(out: Scaled, values: View, recipe: Recipe) -> None:
    """Reads the values in the order of their memory, and turns only the narrow results round."""
    device, sizes, last = values.device, _swapped(out.sizes), len(out.sizes) - 1
    transposed = out._replace(
        sizes=sizes,
        axis={last: last - 1, last - 1: last}.get(out.axis, out.axis),
        elements=scratch(device, out.format.element_sizes(sizes), UINT8),
        scales=scratch(device, _swapped(out.scales.sizes), out.scales.dtype),
    )
    encode(transposed, values.shaped(sizes, _swapped(values.strides)), recipe)
    copy(
        out.scales, transposed.scales.shaped(out.scales.sizes, _swapped(transposed.scales.strides))
    )
    macros = _any_of(out.format.bits)
    device.launch(
        kernel(device, "quantization/scaled_transpose.cl", "transpose_codes", **macros),
        _items(values, ceil_div(values.numel, _GPU_SPAN**2)),
        transposed.elements.buffer,
        out.elements.buffer,
        *longs(out.elements.offset, prod(sizes[:-2]), *sizes[-2:]),
    )


def _any_of(bits: int) -> Macros:
    """For a kernel that shares the encoder's source, but not its format."""
    return _macros(FORMATS["mxfp4" if bits == 4 else "mxint8"], True, False) | {
        "ROUNDS_TO_EVEN": True
    }


@lru_cache(maxsize=256)
def _packed_recipe(format: Format, recipe: Recipe) -> Packed:
    """The Recipe of scaled_rules.cl."""
    carry, reciprocal, subnormal_limit = 0, 0.0, _FRACTION
    if recipe.scale == "ceil":
        carry = _FRACTION
    elif recipe.scale == "even":
        carry = 1 << 22 - format.mantissa
    elif recipe.scale == "rceil":
        reciprocal, subnormal_limit = 1 / format.largest, 0x400000
    elif recipe.scale == "dynamic_range" and recipe.target_max in (6, 7):
        carry = 0x3FFFFF if recipe.target_max == 6 else 0x1FFFFF
    elif recipe.scale == "dynamic_range":
        reciprocal = 1 / recipe.target_max
    rounding = ROUNDINGS.index(recipe.rounding)
    return _RECIPE.pack(
        carry=carry,
        reciprocal=reciprocal,
        subnormal_limit=subnormal_limit,
        lower_bound=recipe.lower_bound,
        rounding=rounding,
    )


def decode(out: View, scaled: Scaled) -> None:
    """`out` is contiguous."""
    if not out.numel:
        return
    out = out.shaped(out.sizes, contiguous_strides(out.sizes))
    config = _config_for(out, scaled)
    program = kernel(
        out.device,
        "quantization/scaled_decode.cl",
        "decode",
        T=out.dtype,
        ALONG_ROWS=config.along_rows,
        **scaled.macros(),
        **config.outer.macros,
    )
    out.device.launch(program, items_for_rows(out), *_arguments(config, out, scaled))


def find_tensor_scale(out: View, values: View) -> None:
    """NVFP4's: the largest magnitude then meets the largest block scale and element."""
    device = out.device
    largest = scratch(device, (), FLOAT32)
    fill_zero(largest)
    if values.numel:
        walk = in_memory_order(values)
        macros = _any_of(4) | walk.macros
        program = kernel(
            device, "quantization/scaled_amax.cl", "find_largest", T=values.dtype, **macros
        )
        device.launch(program, walk.items, walk.at(values.offset), values.buffer, largest.buffer)
    apply(_TENSOR_SCALE, out, [largest])
