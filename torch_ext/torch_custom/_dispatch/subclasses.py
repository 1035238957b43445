"""Keeps a subclass's Python overrides, such as a `shape` of its own, away from our kernels.

PyTorch's kernels are C++, and never see them.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from torch_custom._compat import private

_COMMON = frozenset((Tensor, torch.nn.Parameter, type(None), int, float, bool))


def has_subclass(values: Iterable[Any]) -> bool:
    for item in values:
        kind = type(item)
        if kind not in _COMMON and (
            has_subclass(item) if kind is list else issubclass(kind, Tensor)
        ):
            return True
    return False


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        items = [_mapped(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value)


def _extent(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def through_aliases(kernel: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    aliases: dict[int, Tensor] = {}
    originals: dict[int, tuple[Tensor, tuple[Any, ...]]] = {}

    def plain(item: Any) -> Any:
        if not has_subclass([item]) or item.layout != torch.strided:
            return item
        if id(item) not in aliases:
            alias = aliases[id(item)] = Tensor.as_subclass(item, Tensor)
            originals[id(alias)] = item, _extent(alias)
        return aliases[id(item)]

    with private.without_torch_function():
        named = {name: _mapped(plain, item) for name, item in kwargs.items()}
        result = kernel(*_mapped(plain, args), **named)
        for alias in aliases.values():
            original, before = originals[id(alias)]
            if _extent(alias) != before:  # an out= was resized
                Tensor.as_strided_(original, *_extent(alias))
    return _mapped(lambda item: originals.get(id(item), (item,))[0], result)


def is_traced(values: Iterable[Any]) -> bool:
    """Whether any is a tensor of tracing, or of another subclass that holds no memory of ours."""
    return any(
        is_traced(item)
        if type(item) is list
        else isinstance(item, Tensor) and private.dispatches_in_python(item)
        for item in values
    )
