"""roi_align and roi_pool, and their gradients."""

import torch
from torch import Tensor

from custom_backend.dtypes import INT64
from custom_backend.kernels.copy.copy import contiguous_copy
from custom_backend.kernels.core.bounds import BoundsCheck, CheckedOp, ErrorSpec
from custom_backend.kernels.indexing.indices import run_bounds_check
from custom_backend.kernels.vision import rois as kernels
from torch_custom._device.memory import view_of
from torch_custom._dispatch.placement import same_device
from torch_custom.ops.vision._operands import widened

_BAD_IMAGE = ErrorSpec(
    IndexError,
    "Region {position} has batch index {value}, which is out of range for a batch of {size}",
    "batch index",
)
_BAD_WINNER = ErrorSpec(IndexError, "argmax {value} is out of range for a map of {size} pixels")


def _operands(op: str, map: Tensor, rois: Tensor) -> list[Tensor]:
    if map.dim() != 4:
        raise RuntimeError(f"{op}: Expected a 4-D tensor, but got shape {list(map.shape)}")
    if rois.dim() != 2 or rois.shape[1] != 5:
        raise RuntimeError(f"{op}: rois must have shape as Tensor[K, 5], not {list(rois.shape)}")
    return widened(op, map, rois)


def _regions(check: CheckedOp, rois: Tensor, images: int, *settings: float) -> kernels.Regions:
    """A batch index of NaN is out of range on every device."""
    numbers = rois[:, 0]
    owners = contiguous_copy(view_of(torch.where(numbers == numbers, numbers, -1)), INT64)
    run_bounds_check(check, BoundsCheck(owners, 0, images, _BAD_IMAGE))
    return kernels.Regions(view_of(rois.contiguous()), owners, check.flag, *settings)  # type: ignore[arg-type]


def _require_pooled(op: str, tensor: Tensor, *shape: int) -> None:
    if tuple(tensor.shape) != shape:
        raise RuntimeError(f"{op}: Expected shape {list(shape)}, but got {list(tensor.shape)}")


def roi_align(
    input: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    map, rois = _operands("roi_align", input, rois)
    pooled = map.new_empty(rois.shape[0], map.shape[1], pooled_height, pooled_width)
    if pooled.numel():
        device = view_of(pooled).device
        with device.lock, CheckedOp(device, "torchvision::roi_align") as check:
            regions = _regions(check, rois, map.shape[0], spatial_scale, sampling_ratio, aligned)
            kernels.align(view_of(pooled), view_of(map), regions)
    return pooled.to(input.dtype)


def roi_align_backward(
    grad: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    batch_size: int,
    channels: int,
    height: int,
    width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    terms, rois = _operands("roi_align", grad, rois)
    _require_pooled("roi_align", grad, rois.shape[0], channels, pooled_height, pooled_width)
    sums = terms.new_empty(batch_size, channels, height, width)
    if not (grad.numel() and sums.numel()):
        return sums.zero_().to(grad.dtype)
    device = view_of(sums).device
    with device.lock, CheckedOp(device, "torchvision::_roi_align_backward") as check:
        regions = _regions(check, rois, batch_size, spatial_scale, sampling_ratio, aligned)
        kernels.align_backward(view_of(sums), view_of(terms), regions)
    return sums.to(grad.dtype)


def roi_pool(
    input: Tensor, rois: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int
) -> tuple[Tensor, Tensor]:
    map, rois = _operands("roi_pool", input, rois)
    if map.shape[2] * map.shape[3] >= 2**31:
        raise RuntimeError("roi_pool: a map must have fewer than 2^31 pixels, for its int32 argmax")
    pooled = map.new_empty(rois.shape[0], map.shape[1], pooled_height, pooled_width)
    winners = pooled.new_empty(pooled.shape, dtype=torch.int32)
    if pooled.numel():
        device = view_of(pooled).device
        with device.lock, CheckedOp(device, "torchvision::roi_pool") as check:
            regions = _regions(check, rois, map.shape[0], spatial_scale)
            kernels.pool(view_of(pooled), view_of(winners), view_of(map), regions)
    return pooled.to(input.dtype), winners


def roi_pool_backward(
    grad: Tensor,
    rois: Tensor,
    argmax: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    batch_size: int,
    channels: int,
    height: int,
    width: int,
) -> Tensor:
    terms, rois = _operands("roi_pool", grad, rois)
    same_device(grad, argmax)
    if argmax.dtype != torch.int32:
        raise RuntimeError(f"roi_pool: argmax must be int32, not {argmax.dtype}")
    for tensor in (grad, argmax):
        _require_pooled("roi_pool", tensor, rois.shape[0], channels, pooled_height, pooled_width)
    sums = terms.new_empty(batch_size, channels, height, width)
    if not (grad.numel() and sums.numel()):
        return sums.zero_().to(grad.dtype)
    winners = view_of(argmax.contiguous())
    with winners.device.lock, CheckedOp(winners.device, "torchvision::_roi_pool_backward") as check:
        regions = _regions(check, rois, batch_size, spatial_scale)
        run_bounds_check(check, BoundsCheck(winners, -1, height * width, _BAD_WINNER))
        kernels.pool_backward(view_of(sums), view_of(terms.contiguous()), winners, regions)
    return sums.to(grad.dtype)
