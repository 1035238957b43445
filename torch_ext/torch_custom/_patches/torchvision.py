"""Gives torchvision's ops the autocast rule that it registers for CUDA: compute in float32."""

from functools import partial
from typing import Any

import torch
import wrapt
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torch_custom._dispatch.registration import implement

_OPS = ("nms", "roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d")


def install() -> None:
    wrapt.register_post_import_hook(_register, "torchvision")


def _register(_: object) -> None:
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
