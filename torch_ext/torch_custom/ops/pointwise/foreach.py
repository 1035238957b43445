"""The foreach ops. Those on floats take many tensors in a launch, and the rest are PyTorch's loops, under one plan."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from custom_backend.kernels.copy.copy import copy_call, fill_call
from custom_backend.kernels.core.tensor_lists import are_independent
from custom_backend.kernels.pointwise.pointwise import Call, apply_each
from torch_custom._compat import private
from torch_custom._device.memory import view_of
from torch_custom._dispatch.placement import is_expanded
from torch_custom._dispatch.registration import kernel, op_named
from torch_custom.ops.core.dtypes import FLOATS
from torch_custom.ops.core.scalars import plain
from torch_custom.ops.pointwise import arithmetic, division, elementary  # noqa: F401
from torch_custom.ops.pointwise._elementwise import POINTWISE_SPECS, PointwiseSpec, prepare

_Row = Sequence[Any]  # one tensor's arguments
_Prepare = Callable[[_Row, Tensor | None], tuple[Tensor, Call] | None]

_IN_THE_TABLE = """acos add addcdiv addcmul asin atan ceil cos cosh div erf erfc exp expm1 floor frac lerp lgamma
    log log10 log1p log2 neg reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc"""
_SPECS = {name: POINTWISE_SPECS[name] for name in _IN_THE_TABLE.split()} | {
    "abs": arithmetic.ABS,
    "mul": arithmetic.MUL,
    **dict.fromkeys(("clamp_min", "maximum"), arithmetic.CLAMPS[True, False]),
    **dict.fromkeys(("clamp_max", "minimum"), arithmetic.CLAMPS[False, True]),
}
_OVERLOADS = ("", ".List", ".Scalar", ".ScalarList", ".Tensor", ".ScalarAndTensor")


def _by_spec(name: str, spec: PointwiseSpec, row: _Row, out: Tensor | None) -> tuple[Tensor, Call]:
    factors = [1] * (len(spec.roles) - len(row))  # an `alpha` or a `value` that was left out
    return prepare(name, spec, [*row, *factors], out)


def _power(row: _Row, out: Tensor | None) -> tuple[Tensor, Call]:
    is_tensor = isinstance(row[1], Tensor)
    spec = elementary.POWER if is_tensor else elementary.COMMON_POWERS.get(row[1], elementary.POWER)
    return prepare("pow", spec, row, out)


def _zero(row: _Row, _: Tensor | None) -> tuple[Tensor, Call]:
    return row[0], fill_call(view_of(row[0]), bytes(row[0].element_size()))


def _copy(row: _Row, _: Tensor | None) -> tuple[Tensor, Call] | None:
    target, source = map(view_of, row[:2])
    if target.sizes != source.sizes or target.may_overlap(source) or is_expanded(row[0]):
        return None
    return row[0], copy_call(target, source)


def _rows(arguments: Sequence[Any]) -> list[_Row]:
    """Empty unless the call is of the usual kind, which needs none of the checks that only single ops make."""
    counts = {len(argument) for argument in arguments if type(argument) is list}
    if len(counts) > 1 or any(isinstance(each, Tensor) and each.dim() for each in arguments):
        return []
    count = counts.pop()
    columns = (argument if type(argument) is list else [argument] * count for argument in arguments)
    rows: list[_Row] = list(zip(*columns, strict=True))
    return rows if all(map(_is_usual, rows)) else []


def _is_usual(row: _Row) -> bool:
    tensors = [item for item in row if isinstance(item, Tensor)]
    first = tensors[0]
    if first.dtype not in FLOATS or first.is_cpu:
        return False
    largest = torch.finfo(first.dtype).max
    return all(
        (item.dtype in FLOATS and item.device == first.device and not item.is_neg())
        if isinstance(item, Tensor)
        else isinstance(item, int | float) and -largest <= item <= largest
        for item in row
    )


def _may_run_together(rows: Sequence[_Row]) -> bool:
    views = ([view_of(item) for item in row if isinstance(item, Tensor)] for row in rows)
    return are_independent((own[:1], own[1:]) for own in views)


def _serve(name: str, each: _Prepare | None, *args: Any, **kwargs: Any) -> Any:
    is_in_place = name.partition(".")[0].endswith("_")
    rows = _rows([*args, *kwargs.values()]) if each else []
    if each and rows and (not is_in_place or _may_run_together(rows)):
        prepared = [each(row, row[0] if is_in_place else None) for row in rows]
        if all(prepared):
            results, calls = zip(*filter(None, prepared), strict=True)
            apply_each(calls)
            if not is_in_place:
                return list(results)
            return torch.autograd.graph.increment_version(args[0])  # no layer above does it
    leaves, structure = private.flatten((args, kwargs))
    args, kwargs = private.unflatten(list(map(plain, leaves)), structure)
    return private.call_generic(op_named(name), *args, **kwargs)


def _register(packet: str, each: _Prepare | None) -> None:
    for name in (f"aten::_foreach_{packet}{overload}" for overload in _OVERLOADS):
        # There the tensor holds a number for each item, on the CPU.
        if private.is_dispatched(name) and not ("addc" in name and name.endswith(".Tensor")):
            arguments = private.schema_named(name).arguments
            numbers = [argument.name for argument in arguments if "number" in str(argument.type)]
            kernel(name, parameters=numbers)(partial(_serve, name, each))


for _mark in ("", "_"):
    _register(f"pow{_mark}", _power)
    for _name, _spec in _SPECS.items():
        _register(f"{_name}{_mark}", partial(_by_spec, _name, _spec))
_register("zero_", _zero)
_register("copy_", _copy)
_register("norm", None)
_register("max", None)
