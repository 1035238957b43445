"""Stacks, concatenates, slices and reorders the rows of block-scaled tensors, without decoding them."""

from collections.abc import Callable, Sequence
from math import prod

import torch
from torch import Tensor

from torch_custom.quant.tensors._scaled_tensor import ScaledTensor


def rearranged(
    parts: Sequence[ScaledTensor], rearrange: Callable[[list[Tensor]], dict[str, Tensor]]
) -> dict[str, ScaledTensor] | None:
    """What `rearrange` would make of the decoded parts. None if that cannot stay packed.

    It is run on stand-ins whose rows hold two consecutive numbers. Those tell where each row went,
    and whether it stayed whole.
    """
    layouts = {(part.format, part.block_size, part.shape[-1]) for part in parts}
    if len(layouts) > 1 or any(part.axis != len(part.shape) - 1 for part in parts):
        return None
    orders = [None if part.order is None else part.order.tolist() for part in parts]
    if orders.count(orders[0]) < len(orders):
        return None
    counts = [prod(part.shape[:-1]) for part in parts]
    numbers = torch.arange(2 * sum(counts), device="cpu").view(-1, 2).split(counts)
    moved = rearrange(
        [rows.view(*part.shape[:-1], 2) for rows, part in zip(numbers, parts, strict=True)]
    )
    if not all(map(_has_whole_rows, moved.values())):
        return None

    def all_rows(tensors: list[Tensor]) -> Tensor:
        return torch.cat([tensor.reshape(-1, tensor.shape[-1]) for tensor in tensors])

    first = parts[0]
    elements = all_rows([part.elements for part in parts])
    scales = all_rows([part.block_scales for part in parts])
    tensor_scales = [
        part.tensor_scale.expand(*part.shape[:-1], 1)
        for part in parts
        if part.tensor_scale is not None
    ]

    def picked(rows: Tensor) -> ScaledTensor:
        tensor_scale = all_rows(tensor_scales)[rows] if tensor_scales else None
        if tensor_scale is not None and len(distinct := tensor_scale.unique()) == 1:
            tensor_scale = distinct
        return ScaledTensor(
            elements[rows],
            scales[rows],
            first.format,
            tensor_scale=tensor_scale,
            shape=(*rows.shape, first.shape[-1]),
            block_size=first.block_size,
            order=first.order,
        )

    return {name: picked(pairs[..., 0] // 2) for name, pairs in moved.items()}


def _has_whole_rows(pairs: Tensor) -> bool:
    if pairs.dtype != torch.int64 or pairs.shape[-1:] != (2,):
        return False
    first, second = pairs.unbind(-1)
    return bool(((first % 2 == 0) & (second == first + 1)).all())
