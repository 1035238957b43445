"""The ops of optimizers, on lists of tensors."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_custom._compat import private
from torch_custom._compat.private import OpOverload

aten = torch.ops.aten

_BY_ITEM = {"maximum": "clamp_min", "minimum": "clamp_max"}


def for_each(op: OpOverload) -> Callable[..., Any] | None:
    """A foreach op as one op for each tensor, since only those have our formulas."""
    name = op.overloadpacket.__name__.removeprefix("_foreach_")
    if (
        name == op.overloadpacket.__name__
        or private.schema_of(op).is_mutable
        or not hasattr(aten, name)
    ):
        return None
    single: Any = operator.pow if name == "pow" else getattr(aten, _BY_ITEM.get(name, name))

    def one_by_one(*args: Any, **kwargs: Any) -> Any:
        if name.startswith("addc") and len(args) == 4 and isinstance(args[3], Tensor):
            return NotImplemented
        count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
        rows = zip(
            *(arg if isinstance(arg, list | tuple) else [arg] * count for arg in args), strict=True
        )
        if name.startswith("addc") and len(args) == 4:
            return [single(*row[:3], value=row[3]) for row in rows]
        return [single(*row, **kwargs) for row in rows]

    return one_by_one
