"""Starts an op again after one of its kernels has made the device's work-groups smaller."""

import sys
import traceback
from collections.abc import Mapping, Sequence
from types import CodeType
from typing import Any

import torch

from torch_custom._compat import private


def is_safe(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any], has_launched: bool, entry: CodeType
) -> bool:
    """Only the outermost op starts again, since the others' callers hold sizes of the old group."""
    frames = traceback.walk_stack(sys._getframe())
    if not name or sum(frame.f_code is entry for frame, _ in frames) > 1:
        return False
    arguments = private.schema_named(name).arguments
    given = dict(zip((one.name for one in arguments), args, strict=False)) | dict(kwargs)
    written = [given.get(one.name) for one in arguments if one.is_write]
    read = [given.get(one.name) for one in arguments if not one.is_out]
    return not (has_launched and _storages(written) & _storages(read))


def _storages(values: list[Any]) -> set[int]:
    tensors = [one for one in private.flatten(values)[0] if isinstance(one, torch.Tensor)]
    return {
        one.untyped_storage().data_ptr() if one.layout == torch.strided else id(one)
        for one in tensors
    }
