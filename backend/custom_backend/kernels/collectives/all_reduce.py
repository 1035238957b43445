"""Launches all_reduce.cl: the arithmetic of collectives."""

from custom_backend.kernels.copy.copy import copy
from custom_backend.kernels.core.library import kernel, longs
from custom_backend.kernels.core.walk import work_items
from custom_backend.view import View

# Each reduction's expression, and the kinds of dtype that it takes.
REDUCTIONS = {
    "SUM": ("add(a, b)", ("float", "int", "uint", "bool")),
    "AVG": ("add(a, b)", ("float", "int", "uint")),
    "PREMUL_SUM": ("add(a, b)", ("float",)),  # each rank has applied its factor
    "PRODUCT": ("multiply(a, b)", ("float", "int", "uint", "bool")),
    "MIN": ("minimum(a, b)", ("float", "int", "uint", "bool")),
    "MAX": ("maximum(a, b)", ("float", "int", "uint", "bool")),
    "BAND": ("a & b", ("int", "uint", "bool")),
    "BOR": ("a | b", ("int", "uint", "bool")),
    "BXOR": ("a ^ b", ("int", "uint", "bool")),
}


def join(reduction: str, out: View, own: View, received: View, own_rank: int, ranks: int) -> None:
    """All are contiguous, and `out` may be `own`. `received` is scratch: the other ranks' chunks."""
    if ranks == 1:
        copy(out, own)
        return
    device = out.device
    program = kernel(
        device,
        "collectives/all_reduce.cl",
        "join",
        T=out.dtype,
        COMBINE=REDUCTIONS[reduction][0],
        AVERAGES=reduction == "AVG",
    )
    device.launch(
        program,
        work_items(device.schedule, out.numel),
        out.buffer,
        *longs(out.offset),
        own.buffer,
        *longs(own.offset),
        received.buffer,
        *longs(out.numel, own_rank, ranks),
    )
