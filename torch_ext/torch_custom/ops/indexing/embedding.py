"""Embeddings and bags of them."""

from typing import Any

import torch
from torch import Tensor

from custom_backend.kernels.core.bounds import BoundsCheck, CheckedOp, ErrorSpec
from custom_backend.kernels.indexing import embedding_bag as bags
from custom_backend.kernels.indexing.combine import Combine
from custom_backend.kernels.indexing.gather import gather
from custom_backend.kernels.indexing.indices import Axis, resolve, run_bounds_check
from custom_backend.kernels.indexing.offsets import OffsetRules, checked_bounds
from custom_backend.kernels.indexing.sampled_dots import sampled_dots
from custom_backend.kernels.indexing.scatter import scatter
from custom_backend.kernels.indexing.segment_ids import segment_ids
from custom_backend.view import View
from torch_custom._device.memory import view_of
from torch_custom._dispatch.placement import same_device
from torch_custom._dispatch.registration import kernel
from torch_custom.ops.core import checks
from torch_custom.ops.core.sparse_tensors import coo
from torch_custom.ops.indexing._access import OUT_OF_RANGE, check_along, read, table_along

_SUM, _MEAN, _MAX = range(3)
_BAD_ID = ErrorSpec(
    RuntimeError,
    "embedding_bag: Expected idx >= 0 && idx < num_embeddings but found idx to be {value}",
)
_BAD_ID_IN_FAST_SUM = ErrorSpec(
    RuntimeError,
    "Index {position} of input takes value {value} which is not in the valid range [0, {size})",
)
_BAD_FIRST_OFFSET = ErrorSpec(
    RuntimeError,
    "offsets[0] has to be 0, i.e., the first sequence in the mini-batch has to start from position 0. "
    "However, got {value}",
    "offset",
)
_OFFSET_PAST_END = ErrorSpec(
    RuntimeError,
    "offsets[-1] can not be greater than input's length {largest} but got offsets[-1] of {value}",
    "",
)
_DECREASING_OFFSETS = ErrorSpec(
    RuntimeError,
    "embedding_bag: offsets must not decrease, but bag {position} has a length of {value}",
    "bag length",
)
_OFFSETS = OffsetRules(
    _BAD_FIRST_OFFSET, _OFFSET_PAST_END, _DECREASING_OFFSETS, ends_at_total=False
)


def _rows_axis(table: Tensor, rows: Tensor, width: int) -> tuple[View, Axis]:
    shape = (rows.numel(), width)
    view, stride = table_along(table, shape, 0)
    return view, Axis(check_along(rows, shape, 0, table.shape[0], OUT_OF_RANGE), stride)


def _picked_rows(check: CheckedOp, table: Tensor, rows: Tensor) -> Tensor:
    """`table[rows]`, as one step of a checked op."""
    view, axis = _rows_axis(table, rows, table.shape[1])
    picked = table.new_empty(view.sizes)
    gather(view_of(picked), view, resolve(check, [axis]), check.flag)
    return picked


def _add_rows(
    check: CheckedOp,
    grad_weight: Tensor,
    rows: Tensor,
    values: Tensor,
    padding_idx: int,
    by_frequency: bool,
) -> None:
    table, axis = _rows_axis(grad_weight, rows, grad_weight.shape[1])
    slots = resolve(check, [axis], skipped=max(padding_idx, -1))
    check.conclude()
    combine = Combine("frequency_scaled_sum" if by_frequency else "sum", wide=True)
    scatter(table, slots, view_of(values), combine, check.flag)


def _check_ids(name: str, ids: Tensor) -> None:
    if ids.dtype not in checks.INDEX_DTYPES:
        raise RuntimeError(
            f"Expected {name} to be a Long or Int tensor, but got {checks.type_name(ids.dtype)}"
        )


@kernel("embedding")
def embedding(weight: Tensor, indices: Tensor, *_: Any) -> Tensor:
    """The indices keep their shape, so that an error gives a position in it."""
    same_device(weight, indices)
    if weight.dim() != 2:
        raise RuntimeError("'weight' must be 2-D")
    if indices.dtype not in checks.INDEX_DTYPES:
        raise RuntimeError(
            "Expected tensor for argument #1 'indices' to have one of the following scalar types: Long, "
            f"Int; but got {indices.type()} instead (while checking arguments for embedding)"
        )
    shape, rank = (*indices.shape, weight.shape[1]), indices.dim()
    if not weight.numel():  # index_select checks the indices even so
        return weight.index_select(0, indices.reshape(-1)).view(shape)
    ids, rows = view_of(indices), view_of(weight)
    spread = ids.shaped(shape, (*ids.strides, 0))
    axis = Axis(BoundsCheck(spread, 0, weight.shape[0], OUT_OF_RANGE, slice(rank)), rows.strides[0])
    table = rows.shaped(shape, (*(0,) * rank, rows.strides[1]))
    return read("aten::embedding", weight, table, [axis], shape, None)


@kernel("embedding_dense_backward", sizes=["num_weights"])
def embedding_dense_backward(
    grad_output: Tensor,
    indices: Tensor,
    num_weights: int,
    padding_idx: int,
    scale_grad_by_freq: bool,
) -> Tensor:
    same_device(grad_output, indices)
    _check_ids("indices", indices)
    grad = grad_output.reshape(indices.numel(), grad_output.shape[-1])
    grad_weight = grad.new_zeros(num_weights, grad.shape[1])
    if grad.numel():
        device = view_of(grad).device
        with device.lock, CheckedOp(device, "aten::embedding_dense_backward") as check:
            _add_rows(
                check, grad_weight, indices.reshape(-1), grad, padding_idx, scale_grad_by_freq
            )
    return grad_weight


def _check_bags(
    weight: Tensor, indices: Tensor, offsets: Tensor, mode: int, per_sample_weights: Tensor | None
) -> None:
    same_device(weight, indices, offsets, per_sample_weights)
    _check_ids("indices", indices)
    _check_ids("offsets", offsets)
    if indices.dim() not in (1, 2):
        raise RuntimeError(f"input has to be a 1D or 2D Tensor, but got {indices.dim()} dimensions")
    for name, tensor, rank in (("offsets", offsets, 1), ("weight", weight, 2)):
        if tensor.dim() != rank:
            raise RuntimeError(
                f"{name} has to be a {rank}D Tensor, but got {tensor.dim()} dimensions"
            )
    if not weight.is_floating_point() or weight.element_size() == 1:
        raise RuntimeError(
            f"embedding_bag: Expected a floating-point weight, but got {weight.dtype}"
        )
    if mode not in (_SUM, _MEAN, _MAX):
        raise RuntimeError(f"embedding_bag: mode must be 0 (sum), 1 (mean) or 2 (max), not {mode}")
    if per_sample_weights is not None and mode != _SUM:
        raise RuntimeError("embedding_bag: per_sample_weights only supported with mode='sum'")
    if per_sample_weights is not None and (
        per_sample_weights.dtype != weight.dtype or per_sample_weights.shape != (indices.numel(),)
    ):
        raise RuntimeError(
            "embedding_bag: per_sample_weights needs the weight's dtype and one value for each index"
        )


@kernel("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The bags, then for the backward pass each id's bag, each bag's size and each maximum's id.

    Those have the meta kernel's shapes, which compiled code checks, and which are not the CPU's.
    """
    _check_bags(weight, indices, offsets, mode, per_sample_weights)
    if include_last_offset and offsets.numel() == 0:
        raise RuntimeError("include_last_offset: number of offset should be at least 1")
    ids = indices.to(torch.promote_types(indices.dtype, offsets.dtype)).reshape(-1)
    bag_of, count = ids.new_empty(ids.shape), offsets.numel() - include_last_offset
    out, sizes, max_indices = results_for_bags(weight, ids, count, mode)
    if include_last_offset:
        sizes = ids.new_zeros(count + 1)
    if out.numel() == 0:
        return out, bag_of.zero_(), sizes.zero_(), max_indices

    packed = view_of(ids.contiguous())
    fast_sum = (
        mode < _MAX and weight.dtype != torch.float64 and padding_idx < 0 and weight.stride(1) == 1
    )
    with packed.device.lock, CheckedOp(packed.device, "aten::embedding_bag") as check:
        bounds = checked_bounds(check, _OFFSETS, view_of(offsets), count, packed.numel)
        bad_id = _BAD_ID_IN_FAST_SUM if fast_sum else _BAD_ID
        run_bounds_check(check, BoundsCheck(packed, 0, weight.shape[0], bad_id))
        check.conclude()
        weights = None if per_sample_weights is None else view_of(per_sample_weights.contiguous())
        ties_away = fast_sum and out.dtype == torch.bfloat16
        given = bags.Bags(packed, bounds, weights, padding_idx, ties_away)
        results = view_of(out), view_of(max_indices), view_of(sizes)
        bags.reduce_bags(*results, view_of(weight), given, mode, check.flag)
        segment_ids(view_of(bag_of), bounds.shaped((count,), (1,), 1))
    return out, bag_of, sizes, max_indices


def results_for_bags(
    weight: Tensor, ids: Tensor, count: int, mode: int
) -> tuple[Tensor, Tensor, Tensor]:
    """For `count` bags, their sizes, and what is behind each extreme. `mode` is a place in `bags.MODES`."""
    width = weight.shape[1]
    max_indices = ids.new_empty(count, width) if mode >= _MAX else ids.new_empty(0)
    return weight.new_empty(count, width), ids.new_empty(count), max_indices


def _with_zero_row(grad: Tensor) -> Tensor:
    """Ids after the last offset are in no bag; they point at this row."""
    padded = grad.new_zeros(grad.shape[0] + 1, grad.shape[1])
    padded[:-1].copy_(grad)
    return padded


def _rows_of_bags(
    check: CheckedOp,
    grad: Tensor,
    indices: Tensor,
    offset2bag: Tensor,
    bag_size: Tensor,
    mode: int,
    per_sample_weights: Tensor | None,
) -> Tensor:
    """Each id's share of its bag's gradient."""
    if offset2bag.shape != (indices.numel(),):
        raise RuntimeError("embedding_bag: offset2bag needs one value for each index")
    if mode == _MEAN:
        sizes = bag_size[: grad.shape[0]]
        grad = grad / sizes.masked_fill(sizes == 0, 1).unsqueeze(1)
    rows = _picked_rows(check, _with_zero_row(grad), offset2bag)
    return rows if per_sample_weights is None else rows.mul_(per_sample_weights.unsqueeze(1))


@kernel("_embedding_bag_dense_backward")
def embedding_bag_dense_backward(
    grad: Tensor,
    indices: Tensor,
    offset2bag: Tensor,
    bag_size: Tensor,
    maximum_indices: Tensor,
    num_weights: int,
    scale_grad_by_freq: bool,
    mode: int,
    per_sample_weights: Tensor | None,
    padding_idx: int = -1,
) -> Tensor:
    same_device(grad, indices, offset2bag, bag_size, maximum_indices, per_sample_weights)
    for name, ids in (("indices", indices), ("offset2bag", offset2bag)):
        _check_ids(name, ids)
    grad_weight = grad.new_zeros(num_weights, grad.shape[1])
    if grad.numel() == 0 or indices.numel() == 0:
        return grad_weight
    if mode == _MAX:
        is_empty = bag_size[: grad.shape[0]].unsqueeze(1) == 0
        return grad_weight.scatter_add_(0, maximum_indices, grad.masked_fill(is_empty, 0))
    device = view_of(grad).device
    with device.lock, CheckedOp(device, "aten::embedding_bag_backward") as check:
        rows = _rows_of_bags(check, grad, indices, offset2bag, bag_size, mode, per_sample_weights)
        _add_rows(check, grad_weight, indices.reshape(-1), rows, padding_idx, scale_grad_by_freq)
    return grad_weight


def _sparse_rows(
    grad: Tensor,
    indices: Tensor,
    offset2bag: Tensor,
    bag_size: Tensor,
    mode: int,
    per_sample_weights: Tensor | None,
) -> Tensor:
    same_device(grad, indices, offset2bag, bag_size, per_sample_weights)
    _check_ids("offset2bag", offset2bag)
    device = view_of(grad).device
    with device.lock, CheckedOp(device, "aten::embedding_bag_backward") as check:
        return _rows_of_bags(check, grad, indices, offset2bag, bag_size, mode, per_sample_weights)


@kernel("_embedding_bag_backward", sizes=["num_weights"])
def embedding_bag_backward(
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    offset2bag: Tensor,
    bag_size: Tensor,
    maximum_indices: Tensor,
    num_weights: int,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Tensor | None,
    padding_idx: int = -1,
) -> Tensor:
    if sparse:
        if mode == _MAX:
            raise RuntimeError("max mode does not support sparse weights")
        rows = _sparse_rows(grad, indices, offset2bag, bag_size, mode, per_sample_weights)
        if padding_idx == -1 and not scale_grad_by_freq:  # as below, but a trace can follow it
            ids = indices.reshape(1, -1).to(torch.int64)
            return coo(ids, rows, (num_weights, rows.shape[1]), False)
        return torch.ops.aten.embedding_sparse_backward(
            rows, indices.reshape(-1), num_weights, padding_idx, scale_grad_by_freq
        )
    return embedding_bag_dense_backward(
        grad, indices, offset2bag, bag_size, maximum_indices, num_weights, scale_grad_by_freq, mode,
        per_sample_weights, padding_idx,
    )  # fmt: skip


@kernel("_embedding_bag_per_sample_weights_backward")
def embedding_bag_per_sample_weights_backward(
    grad: Tensor,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    offset2bag: Tensor,
    mode: int,
    padding_idx: int = -1,
) -> Tensor:
    same_device(grad, weight, indices, offset2bag)
    for name, ids in (("indices", indices), ("offset2bag", offset2bag)):
        _check_ids(name, ids)
    if grad.numel() == 0 or indices.numel() == 0:
        return grad.new_zeros(indices.numel())
    if not (grad.dim() == weight.dim() == 2 and grad.shape[1] == weight.shape[1]):
        raise RuntimeError(
            "embedding_bag: the gradient and the weight must be matrices of one width"
        )
    if grad.dtype != weight.dtype or offset2bag.numel() != indices.numel():
        raise RuntimeError(
            "embedding_bag: the gradient needs the weight's dtype, and each index a bag"
        )
    ids, bag_of, grad = indices.reshape(-1), offset2bag.reshape(-1), _with_zero_row(grad)
    dots, device = grad.new_empty(ids.shape), view_of(grad).device
    with device.lock, CheckedOp(device, "aten::embedding_bag_backward") as check:
        sampled_dots(check, OUT_OF_RANGE, *map(view_of, (dots, grad, bag_of, weight, ids)))
    return dots.masked_fill_(ids == padding_idx, 0)
