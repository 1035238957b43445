"""Launches integer_matvec.cl and integer_matmul.cl: packed weights by activations in blocks of integers."""

from functools import lru_cache

from custom_backend.dtypes import UINT8
from custom_backend.formats import Format
from custom_backend.kernels.core.library import Macros, kernel, longs
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import ceil_div, work_items
from custom_backend.kernels.matmul import dots
from custom_backend.kernels.matmul.epilogue import Epilogue
from custom_backend.kernels.matmul.gemm import Gemm, TileGrid, launch_gemm
from custom_backend.kernels.matmul.tiles import tiling
from custom_backend.kernels.quantization.scaled import Scaled
from custom_backend.kernels.quantization.scaled_matmul import with_unit_step
from custom_backend.runtime.schedule import Schedule
from custom_backend.runtime.variables import Packed
from custom_backend.view import View, scratch

_PARAMS = block("quantization/integer_blocks.cl", "IntegerGemmParams")
_WITHOUT_BYTE_DOTS = ("avx2", "avx512bw")
_LARGEST_CODES = {"int8": 127, "mxint8": 127, "int16": 32767}
_BLOCK = 32
_WIDEST_VECTOR = 64  # bytes, of which a row of codes has one at least
_FEW_ROWS, _MAX_STEPS = 8, 1024  # of integer_matvec.cl
_MAX_ROWS, _MAX_BLOCKS, _STRIP = 258, 128, 32  # of a cpu tile
_GPU_ROWS, _GPU_SLICES = 8, 16
_MIN_TASK_SIZE = 1 << 17  # fewer bytes of weights are not worth waking another core for
_TASKS_PER_UNIT, _COLUMNS_PER_ROW = 4, 512


def suits(w: Scaled, activations: str) -> bool:
    """Whether both sides are small integers, whose scales change only between blocks."""
    format, length = w.format, w.sizes[-1]
    is_mx = format.family == "mx" and (format.is_integer or format.bits == 4) and w.block == _BLOCK
    return (
        activations in _LARGEST_CODES
        and (is_mx or format.is_float_scaled)
        and length % w.block == 0
        and length * format.bits >= 8 * _WIDEST_VECTOR
    )


@lru_cache
def _weight_macros(format: Format, activations: str, isa: str) -> Macros:
    lacks_byte_dots, runs = isa in _WITHOUT_BYTE_DOTS, 2 if format.family == "q6_k" else 1
    widens = activations == "int16" or (lacks_byte_dots and format.bits == 8)
    step = 0 if format.is_float_scaled else 1 - format.bias - format.mantissa
    macros: Macros = {"WEIGHT_STEP": f"0x1p{step}f", "DOTS": _BLOCK // (2 if widens else 4)}
    if format.bits == 8:
        offset, largest = 0 if widens else 128, 128
    elif format.is_float_scaled:
        offset, largest = format.zero, format.zero or (16 << format.high_bits) - 1
    else:
        fields = (divmod(code, 1 << format.mantissa) for code in range(8))
        steps = [
            (low + (1 << format.mantissa)) << high - 1 if high else low for high, low in fields
        ]
        offset = largest = steps[-1]
        table = ", ".join(str(offset + sign * step) for sign in (1, -1) for step in steps)
        macros["WEIGHT_TABLE"] = f"as_uint4((uchar16)({table}))"
    is_mx = activations == "mxint8"
    # Half a run's products then fit a short, which saves a multiplication in each dot product.
    fits_shorts = _BLOCK // runs // 2 * largest * (_LARGEST_CODES[activations] + is_mx) < 1 << 15
    return macros | {
        "WEIGHT_OFFSET": offset,
        "RUNS": runs,
        "SUMS_IN_SHORTS": lacks_byte_dots and fits_shorts,
        "MX_ACTIVATIONS": is_mx,
        "LARGEST_CODE": _LARGEST_CODES[activations],
        "MAX_BLOCKS": _MAX_BLOCKS // (2 if widens else 1),
    }


def _cpu_tile_shape(schedule: Schedule, m: int, n: int, row_bytes: int) -> tuple[int, int]:
    """The rows and columns of each work-item's tile."""
    down = ceil_div(m, _MAX_ROWS)
    worthwhile = ceil_div(ceil_div(m, 4) * n * row_bytes, _MIN_TASK_SIZE)
    tasks = min(worthwhile, schedule.units * _TASKS_PER_UNIT) if schedule.units > 1 else 1
    if m <= _FEW_ROWS:  # each task quantizes x again
        tasks = min(tasks, max(n // (m * _COLUMNS_PER_ROW), 1) * schedule.units)
    return ceil_div(m, down), ceil_div(ceil_div(n, ceil_div(tasks, down)), _STRIP) * _STRIP


def integer_matmul(out: View, x: View, w: Scaled, epilogue: Epilogue, activations: str) -> None:
    """The epilogue of x w^T, with x quantized on the way, where that `suits`. `out` is contiguous."""
    if not out.numel:
        return
    device, schedule, (m, n) = out.device, out.device.schedule, out.sizes
    x = with_unit_step(x)
    blocks, row_bytes = x.sizes[1] // _BLOCK, w.elements.sizes[-1]
    tiles = tiling(device, x.dtype)
    lanes = max(tiles.lanes, 8) if schedule.is_cpu else 1
    tiles = tiles._replace(lanes=lanes, isa=dots.quad_isa(device.info, lanes))
    macros: Macros = {
        **tiles.macros,
        **w.macros(),
        **_weight_macros(w.format, activations, tiles.isa),
        "T": x.dtype,
        "ROUNDS_TO_EVEN": True,
        "FEW_ROWS": _FEW_ROWS,
        "MAX_STEPS": _MAX_STEPS,
        "MAX_ROWS": _MAX_ROWS if schedule.is_cpu else _GPU_ROWS,
    }
    if schedule.is_cpu:
        rows, columns = _cpu_tile_shape(schedule, m, n, row_bytes)
    else:
        rows, columns = _GPU_ROWS, max(schedule.group // _GPU_SLICES, 1)
    params = _PARAMS.pack(
        blocks=blocks, group_blocks=w.block // _BLOCK, x=x.offset, x_row=x.strides[0], out=out.offset,
        elements=w.elements.offset, scales=w.scales.offset,
    )  # fmt: skip
    name, rows_of_x = "integer_matvec", x
    if not schedule.is_cpu or m > _FEW_ROWS or m * ceil_div(row_bytes, 4 * lanes) > _MAX_STEPS:
        name, rows_of_x = "integer_matmul", _quantized(x, params, macros)
    else:  # rows that share each decoded vector of weights, as many as the registers hold
        macros["X_LINES"] = 1 if m == 1 else 2 if m == 2 or lanes < 16 else 4
    given = macros, (params, out.buffer, w.elements.buffer, w.scales.buffer, rows_of_x.buffer)
    grid = TileGrid(1, m, n, x.sizes[1], rows, columns, x.sizes[1], 1)
    file = f"quantization/{name}.cl"
    launch_gemm(Gemm(file, name, x.dtype, tiles, grid, lambda _: given, epilogue), out)


def _quantized(x: View, params: Packed, macros: Macros) -> View:
    device, m, blocks = x.device, x.sizes[0], x.sizes[1] // _BLOCK
    layout = block(
        "quantization/integer_blocks.cl", "Activations", DOTS=macros["DOTS"], RUNS=macros["RUNS"]
    )
    quantized = scratch(device, (m, blocks, layout.size), UINT8)
    items = work_items(device.schedule, x.numel if device.schedule.is_cpu else m * blocks)
    program = kernel(device, "quantization/integer_matmul.cl", "quantize_activations", **macros)
    device.launch(program, items, params, *longs(m), x.buffer, quantized.buffer)
    return quantized
