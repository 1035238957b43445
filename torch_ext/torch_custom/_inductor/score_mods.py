"""Turns flex attention's function of one score into OpenCL C, by running it on tensors without data."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from custom_backend.dtypes import INT32, INT64, DType
from custom_backend.kernels.core.numbers import scalar_name
from custom_backend.runtime import devices
from torch_custom._device.memory import DTYPES
from torch_custom._inductor.formulas import call_of, names_in
from torch_custom._inductor.values import Kind, Value, Values, needed_by

aten = torch.ops.aten
_CONSTANTS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_FILLS = names_in("full full_like new_full scalar_tensor")  # their last argument is the number
_COPIES = names_in(
    "_to_copy _unsafe_view alias clone detach expand lift_fresh lift_fresh_copy view"
)


class _Part(NamedTuple):
    """Of a captured tensor, with some dimensions still to be indexed."""

    pointer: str
    offset: Value
    dims: tuple[int, ...]


def source_of(
    function: Callable[..., Tensor],
    wide: torch.dtype,
    captured: Sequence[Tensor],
    device: torch.device,
) -> str:
    """For fusion/flex_attention.cl. `function` takes a score, its four coordinates and the captured tensors.

    Raises NotImplementedError if it does more than index those and apply pointwise ops.
    """
    values = Values(devices.get(device.index).info.has_float64, may_use_vectors=False)
    tracer = _Tracer(values)
    with _disable_current_modes(), torch.no_grad():
        inputs = [
            tracer.input(
                torch.empty((), dtype=wide, device="meta"), values.named("score", DTYPES[wide])
            )
        ]
        inputs += [
            tracer.input(
                torch.empty((), dtype=torch.int32, device="meta"), values.named(name, INT32)
            )
            for name in "bhqk"
        ]
        for number, tensor in enumerate(captured):
            part = _Part(
                f"data{number}",
                values.named(f"data{number}_offset", INT64),
                tuple(range(tensor.dim())),
            )
            inputs.append(
                tracer.input(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), part)
            )
        with tracer:
            result = values.cast(tracer.value_of(function(*inputs)), DTYPES[wide])

    parameters = [
        pair
        for number, tensor in enumerate(captured)
        for pair in _parameters(f"data{number}", tensor)
    ]
    lines = [
        ("" if value.kind is Kind.EFFECT else f"const {value.type} {value.name} = ")
        + value.written(lambda operand: operand.name)
        for value in needed_by([*tracer.checks, result], lambda _: False)
    ]
    real = scalar_name(DTYPES[wide])
    return "\n".join(
        [
            '#include "core/status.cl"',
            '#include "core/types.cl"',
            *values.definitions(),
            "#define CAPTURED_PARAMETERS "
            + "".join(f", {kind}{name}" for kind, name in parameters),
            "#define CAPTURED_ARGUMENTS " + "".join(f", {name}" for _, name in parameters),
            f"INLINE {real} modified({real} score, int b, int h, int q, int k, int *is_bad CAPTURED_PARAMETERS) {{",
            *(f"  {line};" for line in [*lines, f"return {result.name}"]),
            "}",
        ]
    )


def _parameters(pointer: str, tensor: Tensor) -> list[tuple[str, str]]:
    fields = [
        "offset",
        *(f"{field}{dim}" for field in ("size", "stride") for dim in range(tensor.dim())),
    ]
    return [
        (f"global const STORAGE({DTYPES[tensor.dtype]}) *", pointer),
        *(("long ", f"{pointer}_{field}") for field in fields),
    ]


class _Tracer(TorchDispatchMode):
    def __init__(self, values: Values) -> None:
        super().__init__()
        self._values = values
        self._meanings: Any = WeakIdKeyDictionary()
        self.checks: list[Value] = []

    def input(self, tensor: Tensor, meaning: Value | _Part) -> Tensor:
        self._meanings[tensor] = meaning
        return tensor

    def value_of(self, operand: Any, dtype: DType = INT64) -> Value:
        if isinstance(operand, Tensor) and operand not in self._meanings and not operand.dim():
            with _disable_current_modes():  # made by torch.tensor
                return self._values.constant(operand.item(), DTYPES[operand.dtype])
        if isinstance(operand, int | float):
            return self._values.constant(operand, dtype)
        if not isinstance(operand, Tensor) or operand.dim() or operand.is_complex():
            raise NotImplementedError("it computes on more than single real numbers")
        meaning, dtype = self._meanings[operand], DTYPES[operand.dtype]
        if isinstance(meaning, Value):
            return meaning
        return self._values.make(
            f"DECODE({dtype}, {meaning.pointer}[{{0}}])", [meaning.offset], dtype
        )

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if call := call_of(op, args, kwargs):
            operands = list(map(self.value_of, call.operands, call.formula.inputs))
            value = self._values.apply(name, call.formula, operands)
            return self._result(op, args, kwargs, lambda dtype: self._values.stored(value, dtype))
        if name in _CONSTANTS or name in _FILLS:
            return self._result(
                op, args, kwargs, lambda dtype: self.value_of(_CONSTANTS.get(name, args[-1]), dtype)
            )
        if name in _COPIES:
            return self._result(
                op, args, kwargs, lambda dtype: self._values.cast(self.value_of(args[0]), dtype)
            )
        if op in (aten.index.Tensor, aten.select.int) and isinstance(
            self._meanings.get(args[0]), _Part
        ):
            picks = (
                args[1]
                if op is aten.index.Tensor
                else [*[None] * (args[1] % args[0].dim()), args[2]]
            )
            return self._indexed(args[0], picks)
        with self:
            parts = core_aten_decompositions().get(op, op.decompose)(*args, **kwargs)
        if parts is NotImplemented:
            raise NotImplementedError(f"it calls {op}")
        return parts

    def _result(
        self, op: Any, args: Any, kwargs: Any, value_in: Callable[[DType], Value]
    ) -> Tensor:
        args = tree_map_only(Tensor, lambda tensor: torch.empty_like(tensor, device="meta"), args)
        result = op(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        if result.dim() or result.is_complex():
            raise NotImplementedError(f"{op} makes more than a single real number")
        return self.input(result, value_in(DTYPES[result.dtype]))

    def _indexed(self, table: Tensor, picks: Sequence[Any]) -> Tensor:
        (pointer, offset, dims), make = self._meanings[table], self._values.make
        is_left = [n >= len(picks) or picks[n] is None for n in range(table.dim())]
        for pick, dim in zip(picks, dims, strict=False):
            if pick is None:
                continue
            if not self.value_of(pick).dtype.is_integer or 0 in table.shape:
                raise NotImplementedError("it indexes with a mask, or an empty tensor")
            size = f"{pointer}_size{dim}"
            index = make(f"wrapped({{0}}, {size})", [self.value_of(pick)], INT64)
            is_good = make(f"in_range({{0}}, 0, {size})", [index], INT32)
            self.checks.append(make("*is_bad |= !{0}", [is_good], INT32, Kind.EFFECT))
            offset = make(
                f"{{0}} + ({{1}} ? {{2}} : 0) * {pointer}_stride{dim}",
                [offset, is_good, index],
                INT64,
            )
        left = [n for n in range(table.dim()) if is_left[n]]
        part = _Part(pointer, offset, tuple(dims[n] for n in left))
        return self.input(table.new_empty([table.shape[n] for n in left]), part)
