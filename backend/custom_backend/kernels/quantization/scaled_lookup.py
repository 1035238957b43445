"""Launches scaled_lookup.cl: an embedding's lookup, straight from packed rows."""

from custom_backend.kernels.core.bounds import BoundsCheck, CheckedOp
from custom_backend.kernels.core.library import kernel
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.quantization.scaled import Scaled, items_for_rows
from custom_backend.view import View

_PARAMS = block("quantization/scaled_lookup.cl", "LookupParams")


def look_up(check: CheckedOp, out: View, table: Scaled, bounds: BoundsCheck) -> None:
    """The bounds check's values are the ids. They and `out` are contiguous, and `out` is fresh."""
    device, ids, (rows, length) = out.device, bounds.values, table.sizes
    if not ids.numel:
        return
    check.require(bounds)
    macros = table.macros() | {"T": out.dtype, "INDEX": ids.dtype}
    params = _PARAMS.pack(
        count=ids.numel, rows=rows, length=length, block=table.block,
        row_bytes=table.elements.sizes[-1], row_scales=table.scales.sizes[-1],
        ids=ids.offset, out=out.offset, elements=table.elements.offset, scales=table.scales.offset,
        tensor_scale=table.tensor_scale_offset,
    )  # fmt: skip
    program = kernel(device, "quantization/scaled_lookup.cl", "look_up", **macros)
    items = items_for_rows(out) if out.numel else 1
    device.launch(program, items, params, ids.buffer, out.buffer, *table.buffers(), check.flag)
