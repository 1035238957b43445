"""flex_attention checks the device's name, and only Triton's and two other templates can compile it."""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
import wrapt
from torch import Tensor

from torch_custom._dispatch.subclasses import is_traced

_ARGUMENTS = 6  # of the op after its three tensors, as Dynamo passes them


def install() -> None:
    wrapt.register_post_import_hook(_accept_the_device, "torch.nn.attention.flex_attention")
    wrapt.register_post_import_hook(_serve_the_op, "torch._higher_order_ops.flex_attention")


def _accept_the_device(home: ModuleType) -> None:
    if not (theirs := getattr(home, "_validate_device", None)):
        return

    def validate(query: Tensor, *others: Any) -> None:
        if query.device.type != "custom":
            theirs(query, *others)

    vars(home)["_validate_device"] = validate


def _serve_the_op(home: ModuleType) -> None:
    if not (op_type := getattr(home, "FlexAttentionHOP", None)):
        return
    theirs: Callable[..., Any] = op_type.__call__

    @wraps(theirs)
    def call(op: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(query, Tensor) or query.device.type != "custom":
            return theirs(op, query, key, value, *args, **kwargs)
        if torch.is_autocast_enabled("custom") and query.dtype != torch.float64:
            query, key, value = (
                tensor.to(torch.get_autocast_dtype("custom")) for tensor in (query, key, value)
            )
        args = _with_floats_bound(*args) if len(args) == _ARGUMENTS else args
        with torch.autocast("custom", enabled=False):
            if not is_traced([query]):
                return theirs(op, query, key, value, *args, **kwargs)
            ours = import_module("torch_custom._inductor.flex").flex_attention
            return ours(query, key, value, *args, **kwargs)

    op_type.__call__ = call


def _with_floats_bound(
    score_mod: Any, block_mask: Any, scale: float, options: Any, for_scores: Any, for_mask: Any
) -> tuple[Any, ...]:
    bound = import_module("torch_custom._inductor.captured_floats").bound
    score_mod, for_scores = bound(score_mod, for_scores)
    mask_mod, for_mask = bound(block_mask[-1], for_mask)
    return score_mod, (*block_mask[:-1], mask_mod), scale, options, for_scores, for_mask
