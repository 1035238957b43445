"""Launches integer_matvec.cl and integer_matmul.cl: packed weights by activations in int8 blocks."""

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
_BLOCK = 32
_WIDEST_VECTOR = 64  # bytes, of which a row of codes has one at least
_FEW_ROWS, _MAX_STEPS = 4, 768  # of integer_matvec.cl
_MAX_ROWS, _MAX_BLOCKS, _STRIP = 258, 128, 32  # of a cpu tile
_GPU_ROWS, _GPU_SLICES = 8, 16
_MIN_TASK_SIZE = 1 << 17  # fewer bytes of weights are not worth waking another core for
_TASKS_PER_UNIT = 4


def suits(w: Scaled, activations: str) -> bool:
    """Whether both sides are small integers under scales of the same blocks."""
    return (
        activations in ("int8", "mxint8")
        and w.format.family == "mx"
        and (w.format.is_integer or w.format.bits == 4)
        and w.block == _BLOCK
        and w.sizes[-1] % _BLOCK == 0
        and w.elements.sizes[-1] >= _WIDEST_VECTOR
    )


@lru_cache
def _weight_macros(format: Format) -> Macros:
    macros: Macros = {"WEIGHT_STEP": f"0x1p{1 - format.bias - format.mantissa}f"}
    if format.is_integer:
        return macros | {"WEIGHT_OFFSET": 128}
    fields = (divmod(code, 1 << format.mantissa) for code in range(8))
    steps = [(low + (1 << format.mantissa)) << high - 1 if high else low for high, low in fields]
    table = ", ".join(str(steps[-1] + sign * step) for sign in (1, -1) for step in steps)
    return macros | {"WEIGHT_OFFSET": steps[-1], "WEIGHT_TABLE": f"as_uint4((uchar16)({table}))"}


def _cpu_tile_shape(schedule: Schedule, m: int, n: int, row_bytes: int) -> tuple[int, int]:
    """The rows and columns of each work-item's tile."""
    down = ceil_div(m, _MAX_ROWS)
    worthwhile = ceil_div(ceil_div(m, 4) * n * row_bytes, _MIN_TASK_SIZE)
    tasks = min(worthwhile, schedule.units * _TASKS_PER_UNIT) if schedule.units > 1 else 1
    return ceil_div(m, down), ceil_div(ceil_div(n, ceil_div(tasks, down)), _STRIP) * _STRIP


def integer_matmul(out: View, x: View, w: Scaled, epilogue: Epilogue, activations: str) -> None:
    """The epilogue of x w^T, with x quantized on the way, where that `suits`. `out` is contiguous."""
    if not out.numel:
        return
    device, schedule, (m, n) = out.device, out.device.schedule, out.sizes
    x = with_unit_step(x)
    blocks, row_bytes = w.scales.sizes[-1], w.elements.sizes[-1]
    tiles = tiling(device, x.dtype)
    lanes = max(tiles.lanes, 8) if schedule.is_cpu else 1
    tiles = tiles._replace(lanes=lanes, isa=dots.quad_isa(device.info, lanes))
    macros: Macros = {
        **tiles.macros,
        **w.macros(),
        **_weight_macros(w.format),
        "T": x.dtype,
        "ROUNDS_TO_EVEN": True,
        "MX_ACTIVATIONS": activations == "mxint8",
        "DOTS": _BLOCK // 4,
        "FEW_ROWS": _FEW_ROWS,
        "MAX_STEPS": _MAX_STEPS,
        "MAX_ROWS": _MAX_ROWS if schedule.is_cpu else _GPU_ROWS,
        "MAX_BLOCKS": _MAX_BLOCKS,
    }
    if schedule.is_cpu:
        rows, columns = _cpu_tile_shape(schedule, m, n, row_bytes)
    else:
        rows, columns = _GPU_ROWS, max(schedule.group // _GPU_SLICES, 1)
    params = _PARAMS.pack(
        blocks=blocks, x=x.offset, x_row=x.strides[0], out=out.offset,
        elements=w.elements.offset, scales=w.scales.offset,
    )  # fmt: skip
    name, rows_of_x = "integer_matvec", x
    if not schedule.is_cpu or m > _FEW_ROWS or m * ceil_div(row_bytes, 4 * lanes) > _MAX_STEPS:
        if tiles.isa in _WITHOUT_BYTE_DOTS and w.format.is_integer:
            macros |= {"DOTS": _BLOCK // 2, "MAX_BLOCKS": _MAX_BLOCKS // 2}
        name, rows_of_x = "integer_matmul", _quantized(x, params, macros)
    given = macros, (params, out.buffer, w.elements.buffer, w.scales.buffer, rows_of_x.buffer)
    grid = TileGrid(1, m, n, x.sizes[1], rows, columns, x.sizes[1], 1)
    file = f"quantization/{name}.cl"
    launch_gemm(Gemm(file, name, x.dtype, tiles, grid, lambda _: given, epilogue), out)


def _quantized(x: View, params: Packed, macros: Macros) -> View:
    device, m, blocks = x.device, x.sizes[0], x.sizes[1] // _BLOCK
    layout = block("quantization/integer_blocks.cl", "Activations", DOTS=macros["DOTS"])
    quantized = scratch(device, (m, blocks, layout.size), UINT8)
    items = work_items(device.schedule, x.numel if device.schedule.is_cpu else m * blocks)
    program = kernel(device, "quantization/integer_matmul.cl", "quantize_activations", **macros)
    device.launch(program, items, params, *longs(m), x.buffer, quantized.buffer)
    return quantized
