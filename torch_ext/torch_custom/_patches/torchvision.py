"""Gives torchvision's ops our kernels, and the autocast rule that it registers for CUDA: compute in float32."""

from functools import cache, partial
from typing import Any

import torch
import wrapt
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torch_custom._dispatch.registration import implement, kernel
from torch_custom.ops.vision import deform_conv2d, nms, rois

_OPS = ("nms", "roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d")
_KERNELS: dict[str, Any] = {
    "nms": nms.nms,
    "roi_align": rois.roi_align,
    "_roi_align_backward": rois.roi_align_backward,
    "roi_pool": rois.roi_pool,
    "_roi_pool_backward": rois.roi_pool_backward,
    "deform_conv2d": deform_conv2d.deform_conv2d,
    "_deform_conv2d_backward": deform_conv2d.deform_conv2d_backward,
}


def install() -> None:
    wrapt.register_post_import_hook(lambda _: register(), "torchvision")


@cache
def register() -> None:
    """A torchvision whose library does not load has no ops."""
    for name, function in _KERNELS.items():
        if hasattr(torch.ops.torchvision, name):
            kernel(f"torchvision::{name}", sizes=["batch_size", "height", "width"])(function)
    for name in _OPS:
        if op := getattr(torch.ops.torchvision, name, None):
            implement(f"torchvision::{name}", "AutocastPrivateUse1", partial(_in_float32, op))


def _in_float32(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Float results get the first operand's dtype back."""

    def cast(dtype: torch.dtype, tensor: Tensor) -> Tensor:
        is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if is_eligible else tensor

    with torch.autocast("custom", enabled=False):
        results = op(*tree_map_only(Tensor, partial(cast, torch.float32), args), **kwargs)
    return tree_map_only(Tensor, partial(cast, args[0].dtype), results)
