"""`grouped.matmul_nt` with a ScaledTensor for its weights."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from custom_backend.kernels.core.bounds import CheckedOp
from custom_backend.kernels.matmul.grouped_mm import check_strategy
from custom_backend.kernels.quantization.grouped_scaled import grouped_scaled_matmul
from torch_custom._device.memory import view_of
from torch_custom._dispatch.ambient import are_transforms_active
from torch_custom._dispatch.gradients import Tensors, differentiate
from torch_custom._dispatch.placement import same_device
from torch_custom.ops.matmul import matmul_nt as plain
from torch_custom.ops.matmul._linear_maps import multilinear
from torch_custom.ops.matmul.grouped_mm import check_ends
from torch_custom.ops.matmul.matmul_nt import groups_on_cpu
from torch_custom.quant.layers._linear import check_blocks_along_rows
from torch_custom.quant.tensors import _ops, _reference, _rules, _slicing
from torch_custom.quant.tensors._ops import Parts
from torch_custom.quant.tensors._scaled_tensor import ScaledTensor, in_stored_order, in_true_order


def _check(
    x: Tensor,
    elements: Tensor,
    block_scales: Tensor,
    tensor_scale: Tensor | None,
    format: str,
    shape: Sequence[int],
    block: int,
    ends: Tensor,
    strategy: str,
    as_stored: bool,
) -> tuple[Tensor, Parts, Tensor, str, bool]:
    check_strategy(strategy)
    w = _ops.checked_parts(elements, block_scales, tensor_scale, format, shape, -1, block)
    _rules.check_value_dtype(x.dtype, "The input of a packed weight")
    same_device(x, elements, ends)
    if (x.dim(), len(shape)) != (2, 3) or x.shape[1] != shape[2 - as_stored]:
        raise RuntimeError(
            f"x must be [M, K] and w [E, N, K], but they are {list(x.shape)} and {list(shape)}."
        )
    check_ends("ends", ends, shape[0])
    return x, w, ends, strategy, as_stored


def _empty(x: Tensor, w: Parts, ends: Tensor, strategy: str, as_stored: bool) -> Tensor:
    return x.new_empty(x.shape[0], w.shape[1 + as_stored])


def _on_cpu(x: Tensor, w: Parts, ends: Tensor, strategy: str, as_stored: bool) -> Tensor:
    out = _empty(x, w, ends, strategy, as_stored).zero_()
    for expert, rows in groups_on_cpu(ends, len(x)):
        if rows.start < rows.stop:
            decoded = _reference.dequantize(*_slicing.sliced(w, expert))
            out[rows] = x[rows].float() @ (decoded if as_stored else decoded.T)
    return out


def _on_device(x: Tensor, w: Parts, ends: Tensor, strategy: str, as_stored: bool) -> Tensor:
    out = _empty(x, w, ends, strategy, as_stored)
    operands = (view_of(out), view_of(x), w.on_device(), view_of(ends))
    device = operands[0].device
    with device.lock, CheckedOp(device, "matmul_nt") as check:
        grouped_scaled_matmul(check, *operands, as_stored, strategy)
    return out


_matmul = _ops.define(
    f"scaled_grouped_matmul(Tensor x, {_ops.PARTS_SCHEMA}, SymInt[] shape, int block_size, "
    "Tensor ends, str strategy, bool as_stored) -> Tensor",
    _check,
    fake=_empty,
    cpu=_on_cpu,
    device=_on_device,
)


def _backward(
    grads: Tensors,
    saved: Tensors,
    needed: list[bool],
    format: str,
    shape: Sequence[int],
    block: int,
    strategy: str,
    as_stored: bool,
) -> Tensors:
    *parts, ends = saved
    dx = _matmul(grads[0], *parts, format, shape, block, ends, strategy, not as_stored)
    return [dx, None, None, None, None]


differentiate(_matmul.name(), _backward, saves=[*_ops.PART_NAMES, "ends"])
_transformable: Callable[..., Tensor] = multilinear(
    lambda *arguments: _matmul(*arguments),
    [lambda grad, x, *rest: _transformable(grad, *rest[:-1], not rest[-1])],
)


def multiply(
    x: Tensor, w: ScaledTensor, ends: Tensor, strategy: str, as_stored: bool = False
) -> Tensor:
    check_blocks_along_rows(w)
    weight = w._parts.along_rows()
    if as_stored:
        return in_true_order(multiply_groups(x, weight, ends, strategy, True), w.order)
    return multiply_groups(in_stored_order(x, w.order), weight, ends, strategy)


def multiply_groups(
    x: Tensor,
    weight: tuple[Any, ...],
    ends: Tensor,
    strategy: str = "auto",
    as_stored: bool = False,
) -> Tensor:
    product = _transformable if are_transforms_active() else _matmul
    return product(x, *weight, ends, strategy, as_stored)


def matmul_nt(x: Tensor, w: Tensor | ScaledTensor, ends: Tensor, strategy: str = "auto") -> Tensor:
    if isinstance(w, ScaledTensor):
        return multiply(x, w, ends, strategy)
    return plain.multiply(x, w, ends, strategy)
