"""`F.embedding` with a ScaledTensor for its table."""

from typing import Any

import torch
from torch import Tensor

from custom_backend.kernels.core.bounds import BoundsCheck, CheckedOp
from custom_backend.kernels.quantization.scaled_lookup import look_up
from torch_custom._device.memory import view_of
from torch_custom._dispatch.gradients import differentiate, no_gradient
from torch_custom._dispatch.placement import same_device
from torch_custom.ops.core.checks import INDEX_DTYPES
from torch_custom.ops.indexing._access import OUT_OF_RANGE
from torch_custom.quant.layers._linear import check_blocks_along_rows
from torch_custom.quant.tensors import _ops, _reference, _rules
from torch_custom.quant.tensors._ops import Parts
from torch_custom.quant.tensors._scaled_tensor import ScaledTensor, in_true_order, torch_functions


def _check(ids: Tensor, *arguments: Any) -> tuple[Tensor, Parts, torch.dtype]:
    *parts, block, dtype = arguments
    table = _ops.checked_parts(*parts, -1, block)  # type: ignore[call-arg]
    _rules.check_value_dtype(dtype, "The dtype to decode to")
    same_device(ids, table.elements)
    if len(table.shape) != 2:
        raise RuntimeError(f"An embedding's weight must be 2-D, not of shape {list(table.shape)}.")
    if ids.dtype not in INDEX_DTYPES:
        raise RuntimeError(f"An embedding's indices must be int64 or int32, not {ids.dtype}.")
    return ids, table, dtype


def _empty(ids: Tensor, table: Parts, dtype: torch.dtype) -> Tensor:
    return ids.new_empty((*ids.shape, table.shape[1]), dtype=dtype)


def _on_cpu(ids: Tensor, table: Parts, dtype: torch.dtype) -> Tensor:
    elements, scales = (torch.embedding(part, ids) for part in table[:2])
    shape = (*ids.shape, table.shape[1])
    picked = table._replace(elements=elements, block_scales=scales, shape=shape, axis=ids.dim())
    if table.row_scales is not None:
        picked = picked._replace(tensor_scale=torch.embedding(table.row_scales, ids))
    return _reference.dequantize(*picked).to(dtype)


def _on_device(ids: Tensor, table: Parts, dtype: torch.dtype) -> Tensor:
    out = _empty(ids, table, dtype)
    bounds = BoundsCheck(view_of(ids.contiguous()), 0, table.shape[0], OUT_OF_RANGE)
    target, packed = view_of(out), table.on_device()
    with target.device.lock, CheckedOp(target.device, "scaled_embedding") as check:
        look_up(check, target, packed, bounds)
    return out


scaled_embedding = _ops.define(
    f"scaled_embedding(Tensor ids, {_ops.PARTS_SCHEMA}, SymInt[] shape, int block_size, "
    "ScalarType dtype) -> Tensor",
    _check,
    fake=_empty,
    cpu=_on_cpu,
    device=_on_device,
)
differentiate(scaled_embedding.name(), no_gradient)


def embedding(
    input: Tensor,
    weight: ScaledTensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    *_: Any,
    **__: Any,
) -> Tensor:
    """The other options of `F.embedding` shape only the weight's gradient, and there is none."""
    check_blocks_along_rows(weight)
    if max_norm is not None:
        raise ValueError("max_norm would rewrite the weight, which a ScaledTensor does not allow.")
    rows = scaled_embedding(input, *weight._parts.along_rows(), weight.dtype)
    return in_true_order(rows, weight.order)


torch_functions[torch.nn.functional.embedding] = embedding
