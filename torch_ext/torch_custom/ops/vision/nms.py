"""Non-maximum suppression."""

import torch
from torch import Tensor

from custom_backend.kernels.core.transfers import read_sizes
from custom_backend.kernels.vision.nms import suppress
from torch_custom._device.memory import view_of
from torch_custom.ops.vision._operands import widened


def nms(dets: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    if dets.dim() != 2 or dets.shape[1] != 4 or tuple(scores.shape) != (dets.shape[0],):
        raise RuntimeError(
            "nms: boxes should be a 2d tensor with 4 columns, and scores a 1d tensor with an element "
            f"for each, but got shapes {list(dets.shape)} and {list(scores.shape)}"
        )
    boxes, scores = widened("nms", dets, scores)
    survivors, order = (boxes.new_empty(scores.shape, dtype=torch.int64) for _ in range(2))
    if not boxes.numel():
        return survivors
    torch.sort(scores, stable=True, descending=True, out=(scores.new_empty(scores.shape), order))
    total = suppress(view_of(survivors), view_of(boxes.contiguous()), view_of(order), iou_threshold)
    return survivors[: read_sizes(total)[0]].clone()
