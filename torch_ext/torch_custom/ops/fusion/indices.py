"""Bounds checks for the indices of generated kernels, which themselves only keep in range."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from custom_backend.kernels.core import bounds
from custom_backend.kernels.core.bounds import BoundsCheck, CheckedOp, ErrorSpec
from custom_backend.kernels.indexing.indices import run_bounds_check
from custom_backend.runtime import devices
from torch_custom._device.memory import view_of
from torch_custom._dispatch.registration import define, implement, kernel
from torch_custom.ops.core.assertions import assert_async
from torch_custom.ops.indexing._access import OUT_OF_RANGE, out_of_bounds
from torch_custom.ops.indexing.index_select import bad_copy, bad_selection
from torch_custom.ops.losses.nll_loss import BAD_TARGET

_BAD_CLASS = ErrorSpec(
    RuntimeError, "Class values must lie in [0, {size}), but one is {value}.", "class"
)
# By op: whether a negative index counts from the end, and the error for a dimension.
_INDEX_SEMANTICS: dict[str, tuple[bool, Callable[[int], ErrorSpec]]] = {
    "aten::index": (True, lambda dim: out_of_bounds(IndexError, dim)),
    "aten::index_put": (True, lambda dim: out_of_bounds(IndexError, dim)),
    "aten::index_copy": (False, bad_copy),
    "aten::index_select": (False, bad_selection),
    "aten::gather": (False, lambda dim: out_of_bounds(RuntimeError, dim)),
    "aten::embedding": (False, lambda _: OUT_OF_RANGE),
    "aten::nll_loss_forward": (False, lambda _: BAD_TARGET),
    "aten::one_hot": (False, lambda _: _BAD_CLASS),
}
_ARGUMENTS = "(Tensor index, SymInt size, str op, int dim) -> Tensor"

# Marks an index while a graph is traced. It lives as long as a use of its result does.
checked = define(f"_torch_custom::checked{_ARGUMENTS}")
# What the mark becomes. It returns a token: a tensor that only gives later work something to follow.
check = define(f"_torch_custom::check{_ARGUMENTS}")
assertion = define(
    '_torch_custom::assertion(Tensor condition, str message="Assertion failed") -> Tensor'
)
token_after = define("_torch_custom::token_after(Tensor[] earlier) -> Tensor")
# For a value that goes into an input by a write that cannot itself look at the status record.
after_raise_pending = define(
    "_torch_custom::after_raise_pending(Tensor value, Tensor token) -> Tensor"
)


def _token(beside: Tensor, *_: Any) -> Tensor:
    return beside.new_empty((), dtype=torch.uint8)


@kernel(check.name(), sizes=["size"])
def _check(index: Tensor, size: int, op: str, dim: int) -> Tensor:
    wraps, error_spec = _INDEX_SEMANTICS[op]
    values = view_of(index)
    with values.device.lock, CheckedOp(values.device, op) as checking:
        run_bounds_check(
            checking, BoundsCheck(values, -size if wraps else 0, size, error_spec(dim))
        )
    return _token(index)


@kernel(assertion.name())
def _assertion(condition: Tensor, *message: str) -> Tensor:
    assert_async(condition, *message)
    return _token(condition)


@kernel(token_after.name())
def _token_after(earlier: list[Tensor]) -> Tensor:
    return _token(earlier[0])


@kernel(after_raise_pending.name(), planned=False)
def _after_raise_pending(value: Tensor, token: Tensor) -> Tensor:
    bounds.raise_pending(devices.get(token.get_device()))
    return value.clone()


implement(checked.name(), "CompositeExplicitAutograd", lambda index, *_: index.clone())
implement(check.name(), "Meta", _token)
implement(assertion.name(), "Meta", _token)
implement(token_after.name(), "Meta", _token_after)
torch.library.register_fake(after_raise_pending.name(), lambda value, _: value.clone())
