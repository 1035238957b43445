"""Hands a convolution the zeros that a model pads its input with, as ports from TensorFlow do.

The padded copy has rows that fit no vector, and its gradient must be cropped again.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph

aten = torch.ops.aten
# The positions of the input, the padding and `transposed`.
_ARGUMENT_POSITIONS = {
    aten.convolution.default: (0, 4, 6),
    aten.convolution_backward.default: (1, 5, 7),
}


def fold(graph: Graph) -> None:
    """Before the forward and backward graphs are partitioned, since both use the padded input."""
    for pad in graph.find_nodes(op="call_function", target=aten.constant_pad_nd.default):
        if _can_fold(pad):
            _fold(pad)


def _can_fold(pad: Any) -> bool:
    _, widths, *value = pad.args
    if pad.meta["val"].device.type != "custom" or any(value) or pad.kwargs or not pad.users:
        return False
    if (
        not all(type(width) is int and width >= 0 for width in widths)
        or widths[::2] != widths[1::2]
    ):
        return False
    is_spatial = len(widths) <= 2 * (pad.meta["val"].dim() - 2)
    return is_spatial and all(_takes_padding(user, pad) for user in pad.users)


def _takes_padding(user: Any, pad: Any) -> bool:
    if user.target not in _ARGUMENT_POSITIONS:
        return False
    input, padding, transposed = _ARGUMENT_POSITIONS[user.target]
    crop = [-width for width in pad.args[1]]
    return (
        [arg is pad for arg in user.args].count(True) == 1
        and user.args[input] is pad
        and all(type(width) is int for width in user.args[padding])
        and not user.args[transposed]
        and all(
            consumer.target is aten.constant_pad_nd.default and list(consumer.args[1]) == crop
            for gradient in _input_gradients(user)
            for consumer in gradient.users
        )
    )


def _input_gradients(user: Any) -> list[Any]:
    return [
        consumer
        for consumer in user.users
        if consumer.target is operator.getitem and consumer.args[1] == 0
    ]


def _fold(pad: Any) -> None:
    source, axes = pad.args[0], pad.meta["val"].dim() - 2
    added = [*pad.args[1][::2], *[0] * axes][:axes][::-1]
    for user in list(pad.users):
        input, padding, _transposed = _ARGUMENT_POSITIONS[user.target]
        own = list(user.args[padding]) * (axes // len(user.args[padding]))
        user.update_arg(input, source)
        user.update_arg(padding, list(map(operator.add, own, added)))
        for gradient in _input_gradients(user):
            for crop in list(gradient.users):
                gradient.meta["val"] = crop.meta["val"]
                user.meta["val"] = (crop.meta["val"], *user.meta["val"][1:])
                crop.replace_all_uses_with(gradient)
                pad.graph.erase_node(crop)
    pad.graph.erase_node(pad)
