"""Starts an op again with smaller work-groups, when one of its kernels cannot run in the device's.

A launcher lays its work out for one size of group, so the whole op takes the smaller one. No other op does.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from custom_backend.errors import DeviceError, SmallerGroupError
from custom_backend.runtime import native
from custom_backend.runtime.schedule import this_thread
from torch_custom._compat import private
from torch_custom._shim import library as shim

# For ops that launch other kernels before the one that does not fit, by name and dtypes.
_largest_groups: dict[tuple[object, ...], int] = {}


def with_fitting_groups(
    name: str, serve: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    outer = this_thread.largest_group
    largest = _largest_groups.get(_key(name, args, kwargs), 0) if _largest_groups else 0
    try:
        while True:
            this_thread.largest_group, launches = largest, native.shared.launches
            try:
                return serve(*args, **kwargs)
            except SmallerGroupError as error:
                largest = error.group
                if native.shared.launches != launches or shim.is_capturing():  # which counts none
                    _largest_groups[_key(name, args, kwargs)] = largest
                    native.mark_uncacheable("it started again")
                    if name and _may_have_changed_an_input(name, args, kwargs):
                        raise DeviceError(
                            f"{error} This op uses those from now on. Call again."
                        ) from None
    finally:
        this_thread.largest_group = outer


def _key(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[object, ...]:
    return name, *(tensor.dtype for tensor in _tensors([args, kwargs]))


def _may_have_changed_an_input(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    arguments = private.schema_named(name).arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | dict(kwargs)
    written = [given.get(argument.name) for argument in arguments if argument.is_write]
    read = [given.get(argument.name) for argument in arguments if not argument.is_out]
    return bool(_storages(written) & _storages(read))


def _tensors(values: list[Any]) -> list[torch.Tensor]:
    return [value for value in private.flatten(values)[0] if isinstance(value, torch.Tensor)]


def _storages(values: list[Any]) -> set[int]:
    return {
        tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)
        for tensor in _tensors(values)
    }
