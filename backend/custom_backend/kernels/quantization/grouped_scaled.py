"""Launches grouped_mm.cl on the operands of grouped_scaled.cl."""

from custom_backend.kernels.core.bounds import CheckedOp
from custom_backend.kernels.core.library import Macros
from custom_backend.kernels.matmul.grouped_mm import Operands, launch_groups
from custom_backend.kernels.quantization.scaled import Scaled
from custom_backend.kernels.quantization.scaled_matmul import (
    few_rows,
    gemm_arguments,
    tiles_for,
    with_unit_step,
)
from custom_backend.view import View


def grouped_scaled_matmul(
    check: CheckedOp, out: View, x: View, w: Scaled, ends: View, as_stored: bool, strategy: str
) -> None:
    """As `scaled_matmul`, with a matrix of `w` for each group of the rows of `x`."""
    x = with_unit_step(x)
    max_rows = few_rows(out.device.schedule, as_stored)
    macros: Macros = {"AS_STORED": as_stored, "FEW_ROWS": max_rows, **w.macros()}
    tiles, arguments = tiles_for(x, w), gemm_arguments(out, x, w)
    operands = Operands("quantization/grouped_scaled.cl", tiles, macros, arguments, out, x)
    launch_groups(check, operands, ends, "m", strategy)
