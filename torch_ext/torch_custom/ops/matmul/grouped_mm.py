"""torch._grouped_mm. Unlike the CPU's, it takes operands of any strides."""

from typing import Any

import torch
from torch import Tensor

from custom_backend.kernels.core.bounds import CheckedOp
from custom_backend.kernels.matmul.gemm import Ragged
from custom_backend.kernels.matmul.grouped_mm import grouped_matmul
from torch_custom._device.memory import view_of
from torch_custom._dispatch.placement import same_device
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.matmul.matmul import as_batch, bmm

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def check_operands(first: Tensor, second: Tensor) -> None:
    if first.dtype not in _FLOATS or second.dtype != first.dtype:
        raise RuntimeError(
            "A grouped product needs two float32, two float16 or two bfloat16 operands, but got "
            f"{first.dtype} and {second.dtype}."
        )


def check_ends(name: str, ends: Tensor, groups: int | None) -> None:
    if ends.dim() != 1 or ends.dtype != torch.int32:
        raise RuntimeError(
            f"{name} must be a 1-D int32 tensor, but is {ends.dim()}-D {ends.dtype}."
        )
    if groups is not None and ends.shape[0] != groups:
        raise RuntimeError(f"There are {groups} groups, but {name} has {len(ends)} entries.")


def _padded(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Rows start at multiples of 16 bytes, as PyTorch's fake kernel and gradients expect."""
    unit = 16 // dtype.itemsize
    row = (shape[-1] + unit - 1) // unit * unit
    return like.new_empty_strided(shape, (shape[-2] * row, row, 1)[-len(shape) :], dtype=dtype)


def result_for(
    self: Tensor,
    mat2: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Checks the operands, which need hold no data."""
    same_device(self, mat2, offs)
    check_operands(self, mat2)
    ranks = (self.dim(), mat2.dim())
    if not {*ranks} <= {2, 3}:
        raise RuntimeError(
            f"The operands must be 2-D or 3-D, but are {ranks[0]}-D and {ranks[1]}-D."
        )
    if self.shape[-1] != mat2.shape[-2]:
        raise RuntimeError("contraction dimension of mat_a and mat_b must match")
    if (offs is None) != (ranks == (3, 3)):
        raise RuntimeError("offs is needed if an operand is 2-D, and only then.")
    if bias is not None:
        raise RuntimeError("Bias not supported yet")
    if out_dtype not in (None, self.dtype):
        raise RuntimeError("Grouped gemm output dtype must match `mat_a` dtype")
    shape: tuple[int, ...] = (self.shape[-2], mat2.shape[-1])
    if offs is None:
        return _padded(self, (self.shape[0], *shape), self.dtype)
    check_ends(
        "offs",
        offs,
        next((operand.shape[0] for operand in (self, mat2) if operand.dim() == 3), None),
    )
    return _padded(self, (offs.shape[0], *shape) if ranks == (2, 2) else shape, self.dtype)


@kernel("_grouped_mm")
def grouped_mm(
    self: Tensor, mat2: Tensor, offs: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    out, ranks = result_for(self, mat2, offs, *args, **kwargs), (self.dim(), mat2.dim())
    if offs is None:
        return bmm(self, mat2, out=out)
    ragged: Ragged = "k" if ranks == (2, 2) else "m" if ranks == (2, 3) else "n"
    target = as_batch(out)
    with target.device.lock, CheckedOp(target.device, "_grouped_mm") as check:
        grouped_matmul(check, target, as_batch(self), as_batch(mat2), view_of(offs), ragged)
    return out
