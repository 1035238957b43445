"""What the affine quantization ops share."""

import torch
from torch import Tensor

from custom_backend.kernels.core.bounds import BoundsCheck, CheckedOp, ErrorSpec
from custom_backend.kernels.indexing.indices import run_bounds_check
from custom_backend.kernels.pointwise.pointwise import Formula, apply
from custom_backend.view import Constant, View
from torch_custom._device.memory import DTYPES, view_of
from torch_custom._dispatch.placement import same_device
from torch_custom.ops.core.scalars import element_bytes


def evaluate(
    out: Tensor, expression: str, compute: torch.dtype, *operands: Tensor | float
) -> Tensor:
    """Fill `out` from a formula that may use affine.cl. Python integers arrive there as int64."""
    inputs: list[View | Constant] = []
    for operand in operands:
        if isinstance(operand, Tensor):
            same_device(out, operand)
            inputs.append(view_of(operand))
        else:
            dtype = torch.int64 if isinstance(operand, int) else torch.float32
            inputs.append(Constant(element_bytes(operand, dtype), DTYPES[dtype]))
    dtypes = tuple(operand.dtype for operand in inputs)
    formula = Formula(
        expression, dtypes, DTYPES[compute], DTYPES[out.dtype], "quantization/affine.cl"
    )
    apply(formula, view_of(out), inputs)
    return out


def along(axis: int, like: Tensor, per_channel: Tensor) -> Tensor:
    return per_channel.view(len(per_channel), *[1] * (like.dim() - axis - 1))


def require_between(op: str, values: Tensor, low: int, high: int, text: str) -> None:
    view = view_of(values)
    with view.device.lock, CheckedOp(view.device, op) as check:
        run_bounds_check(
            check, BoundsCheck(view, low, high + 1, ErrorSpec(RuntimeError, text, "zero point"))
        )


def widest_float(tensor: Tensor) -> torch.dtype:
    return torch.float64 if view_of(tensor).device.info.has_float64 else torch.float32
