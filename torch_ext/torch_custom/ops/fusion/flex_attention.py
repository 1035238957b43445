"""Attention whose scores pass through a generated function."""

from typing import Any

import torch
from torch import Tensor

from custom_backend.kernels.fusion import flex_attention
from torch_custom._device.memory import view_of
from torch_custom._dispatch.placement import same_device
from torch_custom._dispatch.registration import define, implement, kernel
from torch_custom.ops.attention.attention import problem_of, results_for
from torch_custom.ops.core.assertions import require_none

modified_attention = define(
    "_torch_custom::flex_attention(Tensor query, Tensor key, Tensor value, float scale, str source, "
    "Tensor[] captured) -> (Tensor, Tensor)"
)
implement(modified_attention.name(), "Meta", results_for)


@kernel(modified_attention.name())
def _forward(
    query: Tensor, key: Tensor, value: Tensor, scale: float, source: str, captured: list[Tensor]
) -> Any:
    same_device(query, key, value, *captured)
    results, has_bad_index = results_for(query, key, value), query.new_zeros((), dtype=torch.int32)
    problem = problem_of(*results, query, key, value, None, scale, False, 0.0, None)
    flex_attention.forward(
        problem, source, [view_of(tensor) for tensor in captured], view_of(has_bad_index)
    )
    if captured:
        text = "index out of range in a score_mod or mask_mod"
        require_none("flex_attention", has_bad_index.bool(), IndexError, text)
    return results
