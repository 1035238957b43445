"""The host's half of epilogue.cl. See Note [Epilogues] there."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import pyopencl as cl

from custom_backend.dtypes import DType
from custom_backend.kernels.core.library import Macros, kernel, longs
from custom_backend.kernels.core.sections import with_prelude
from custom_backend.kernels.matmul.layouts import NO_MATRIX, matrix
from custom_backend.runtime.buffer import NO_BUFFER, Argument
from custom_backend.runtime.variables import Packed
from custom_backend.view import View

_NO_BIAS, _ANY_STEP = -1, 2  # values of BIAS_STEP


class FusedOps(NamedTuple):
    source: str
    operands: Sequence[View]  # matrices that broadcast to the result, with contiguous rows


class Epilogue(NamedTuple):
    """fused(alpha acc + beta bias). The scales are elements of the accumulators' dtype, and by default 1."""

    bias: View | None = None  # a batch of matrices
    alpha: Packed = b""  # never with `fused`
    beta: Packed = b""
    fused: FusedOps | None = None
    bias_is_out: bool = False  # then no element may be stored twice

    def kernel(self, out: View, file: str, name: str, macros: Macros) -> cl.Kernel:
        """Without a bias or fused ops, the kernel is the one for a contiguous bias."""
        bias, macros = self.bias, {"BIAS_STEP": 1} | macros | {"OUT": out.dtype}
        if bias:
            step = bias.strides[2]
            macros["BIAS_STEP"] = 0 if step == 0 else 1 if step == 1 else _ANY_STEP
            macros |= {"BIAS": bias.dtype} if bias.dtype is not macros["T"] else {}
            macros |= {"BIAS_IS_OUT": True} if self.bias_is_out else {}
        if not self.fused:
            return kernel(out.device, file, name, **macros)
        macros |= {} if bias else {"BIAS_STEP": _NO_BIAS}
        return with_prelude(out.device, self.fused.source, file, name, macros)

    def arguments(self, dtype: DType) -> list[Argument]:
        """The EPILOGUE_PARAMETERS, for operands of `dtype`."""
        bias, one = self.bias, packed_one(dtype)
        found: list[Argument] = [bias.buffer, matrix(bias)] if bias else [NO_BUFFER, NO_MATRIX]
        found += [self.alpha or one, self.beta or one]
        for operand in self.fused.operands if self.fused else ():
            found += [operand.buffer, *longs(operand.offset, operand.strides[0])]
        return found


PLAIN = Epilogue()


def packed_one(dtype: DType) -> Packed:
    """The number 1 in the widened dtype."""
    wide = dtype.widened
    if wide.kind not in ("float", "complex"):
        return (1).to_bytes(wide.size, "little")
    return struct.pack("d" if wide.needs_float64 else "f", 1).ljust(wide.size, b"\0")
