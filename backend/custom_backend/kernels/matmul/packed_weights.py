"""The host's half of packed_weights.cl. See Note [Packed weights] in the runtime's packed_weights.h."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import pyopencl as cl

from custom_backend.dtypes import UINT8, DType
from custom_backend.kernels.core.library import Macros, kernel
from custom_backend.kernels.core.parameters import block
from custom_backend.kernels.core.walk import ceil_div
from custom_backend.kernels.matmul.tiles import Tiling
from custom_backend.runtime.buffer import NO_BUFFER, Argument
from custom_backend.view import View, scratch

MAX_SOURCES = 3
_PACKING = block("matmul/packed_weights.cl", "Packing")
_K_DIMS = 4


class Packer(NamedTuple):
    """What a kernel needs to be given a packed copy."""

    kernel: cl.Kernel
    arguments: Sequence[Argument]  # that both kernels start with
    memory: (
        View | None
    )  # to pack into while there is no copy. Without it, the kernel packs as it goes

    @property
    def macros(self) -> Macros:
        return {"PACKS_B": 2 if self.memory else 1}


def can_pack(tiles: Tiling, weight: View) -> bool:
    is_native = tiles.schedule.is_cpu and weight.device.info.is_native_cpu
    return is_native and tiles.lanes > 1 and weight.dtype.kind == "float"


def packer_for_gemm(
    tiles: Tiling, dtype: DType, sources: Sequence[View], is_required: bool
) -> Packer:
    """Each source is (matrices, up to four dimensions of k, columns). They differ only in where they lie."""
    width = tiles.lanes * tiles.vectors
    last_column = (sources[0].sizes[-1] - 1) // width * width
    return panels(sources, dtype, width, last_column, tiles.pack, is_required=is_required)


def panels(
    sources: Sequence[View], dtype: DType, width: int, last_column: int, pack: int = 1, zeros: int = 0,
    is_required: bool = True,
) -> Packer:  # fmt: skip
    first = sources[0]
    (matrices, *sizes, columns), (matrix_stride, *strides, column_stride) = (
        first.sizes,
        first.strides,
    )
    count = len(sources) * matrices * ceil_div(columns, width)
    nbytes = (count * ceil_div(prod(sizes), pack) * pack * width + zeros) * dtype.size
    spare, padded = _K_DIMS - len(sizes), [*sources, first, first][:MAX_SOURCES]
    packing = _PACKING.pack(
        bytes=nbytes, sources=len(sources), offsets=[source.offset for source in padded],
        matrices=matrices, matrix_stride=matrix_stride, columns=columns, column_stride=column_stride,
        sizes=[1] * spare + sizes, strides=[0] * spare + strides, width=width, last_column=last_column,
    )  # fmt: skip
    memory = scratch(first.device, (nbytes,), UINT8) if is_required else None
    program = kernel(
        first.device,
        "matmul/packed_weights.cl",
        "pack_weights",
        T=dtype,
        SOURCE=first.dtype,
        PACK=pack,
    )
    buffers: list[Argument] = [source.buffer for source in sources]
    buffers += [NO_BUFFER] * (MAX_SOURCES - len(sources))
    return Packer(program, (memory.buffer if memory else NO_BUFFER, packing, *buffers), memory)


def attach(program: cl.Kernel, packer: Packer | None, out: View) -> Sequence[Argument]:
    """Returns the kernel's first arguments."""
    if not packer:
        return ()
    out.device.set_packer(program, packer.kernel)
    return packer.arguments
