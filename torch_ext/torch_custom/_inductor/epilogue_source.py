"""Writes the text that epilogue.cl takes in front of it, for a chain of pointwise nodes. See Note [Epilogues]."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils._python_dispatch import _disable_current_modes

from custom_backend.dtypes import FLOAT32, DType
from custom_backend.runtime import devices
from torch_custom._device.memory import DTYPES, TORCH_DTYPES
from torch_custom._inductor.formulas import Call, names_in
from torch_custom._inductor.graphs import is_view, name_of, value_of
from torch_custom._inductor.routes import call_on_nodes
from torch_custom._inductor.values import LANE, STEP, Kind, Value, Values, needed_by
from torch_custom.ops.fusion.epilogues import Extent, GeneratedEpilogue

CAST = torch.ops.prims.convert_element_type.default
# Lanes are columns here, and steps are rows.
_VARIES = {"scalar": 0, "column": LANE, "row": STEP, "full": LANE | STEP}
_PLACES = {"scalar": "0, 0", "column": "0, n + i", "row": "m, 0", "full": "m, n + i"}
# An index in an operand would make the op count as one that may fail.
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.bool, torch.uint8, torch.int8)
_FILLS = names_in("full scalar_tensor")  # their last argument is the number
_CLAMPS = names_in("clamp clamp_max clamp_min relu")
_MAX_INLINED_DEPTH = 10


def are_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and statically_known_true(sym_eq(tuple(first), tuple(second)))


def step_of(node: Node) -> Call | None:
    """For a node that an epilogue can compute. Its operands are nodes and numbers."""
    call = call_on_nodes(node) if node.op == "call_function" else None
    if not call or not _has_plain_tensors(node):
        return None
    is_known = all(isinstance(operand, Node | int | float) for operand in call.operands)
    return call if is_known and not call.formula.compute.needs_float64 else None


def is_cast(node: Node) -> bool:
    return node.target is CAST and _has_plain_tensors(node)


def _has_plain_tensors(node: Node) -> bool:
    values = [value_of(each) for each in (node, *node.all_input_nodes)]
    return all(
        isinstance(value, Tensor)
        and value.dtype in _DTYPES
        and value.device == values[0].device
        and not value.is_neg()
        for value in values
    )


def extent_of(operand: Node, user: Node, column_dim: int) -> Extent | None:
    """None if it varies with some of the rows' dimensions, and not with others."""
    wanted, own = list(value_of(user).shape), list(value_of(operand).shape)
    sizes = [1] * (len(wanted) - len(own)) + own
    has_columns = not are_equal([sizes.pop(column_dim)], [1])
    wanted.pop(column_dim)
    if are_equal(sizes, [1] * len(sizes)):
        return "column" if has_columns else "scalar"
    if not are_equal(sizes, wanted) or (column_dim == 1 and len(own) <= len(wanted)):
        return None
    return "full" if has_columns else "row"


class _Rounding(NamedTuple):
    value: Value  # a float32
    dtype: DType  # that it is rounded to


def _commutes_with_rounding(call: Call, dtype: DType) -> bool:
    """Rounding keeps order, so it can wait until after a clamp to numbers that the dtype holds."""
    with _disable_current_modes():
        bounds = call.operands[1:]
        return call.name in _CLAMPS and all(
            not isinstance(bound, Node)
            and torch.tensor(bound, dtype=TORCH_DTYPES[dtype], device="cpu").item() == bound
            for bound in bounds
        )


class EpilogueWriter:
    """`chain` starts with the GEMM, and only its last node is used elsewhere."""

    def __init__(self, chain: Sequence[Node], column_dim: int) -> None:
        result = value_of(chain[0])
        self._values = values = Values(devices.get(result.device.index).info.has_float64)
        self._pending: dict[Value, _Rounding] = {}  # for each value that is a rounded one
        self.operands: dict[tuple[Node, Extent], str] = {}
        known = {
            chain[0]: self._cast(
                values.make("ACC", (), FLOAT32, varies=LANE | STEP), DTYPES[result.dtype]
            )
        }

        for node in chain[1:]:

            def input_of(operand: Node, user: Node = node) -> Value:
                return known.get(operand) or self._operand(
                    operand, extent_of(operand, user, column_dim)
                )

            known[node] = self._computed(node, input_of)
        last = known[chain[-1]]
        pending = self._pending.get(last)
        self._result = (
            pending.value if pending and pending.dtype is last.dtype else last
        )  # the store rounds it

    def _computed(self, node: Any, input_of: Callable[[Node], Value]) -> Value:
        if is_view(node):
            return input_of(node.args[0])
        if node.target is CAST:
            return self._cast(input_of(node.args[0]), DTYPES[value_of(node).dtype])
        call = step_of(node)
        assert call
        operands = [
            input_of(operand)
            if isinstance(operand, Node)
            else self._values.constant(operand, dtype)
            for operand, dtype in zip(call.operands, call.formula.inputs, strict=True)
        ]
        pending = self._pending.get(operands[0])
        if pending and _commutes_with_rounding(call, pending.dtype):
            operands[0] = pending.value
            wide = call.formula._replace(inputs=(FLOAT32,) * len(operands), result=FLOAT32)
            return self._cast(
                self._cast(self._values.apply(call.name, wide, operands), pending.dtype),
                call.formula.result,
            )
        result = call.formula.result
        value = self._values.apply(
            call.name, call.formula._replace(result=result.widened), operands
        )
        return self._cast(value, result)

    def _cast(self, value: Value, dtype: DType) -> Value:
        pending = self._pending.get(value)
        if pending and dtype is pending.dtype:
            value = pending.value
        result = self._values.cast(value, dtype)
        if pending and dtype is FLOAT32:
            self._pending[result] = pending
        elif value.dtype is FLOAT32 and dtype.widened is FLOAT32 and result is not value:
            self._pending[result] = _Rounding(value, dtype)
        return result

    def _operand(self, node: Any, extent: Any, depth: int = 0) -> Value:
        """What makes a vector or a scalar is computed here too, which saves its launch."""
        dtype = DTYPES[value_of(node).dtype]
        if (
            name_of(node) in _FILLS
            and isinstance(node.args[-1], int | float)
            and dtype.kind == "float"
        ):
            return self._values.constant(node.args[-1], dtype)
        if extent in ("column", "scalar") and depth < _MAX_INLINED_DEPTH and _is_on_vectors(node):

            def input_of(operand: Node) -> Value:
                is_scalar = are_equal([value_of(operand).numel()], [1])
                return self._operand(operand, "scalar" if is_scalar else extent, depth + 1)

            return self._computed(node, input_of)
        name = self.operands.setdefault((node, extent), f"operand{len(self.operands)}")
        code = f"OPERAND({dtype}, {name}, {_PLACES[extent]})"
        return self._values.make(code, (), dtype, varies=_VARIES[extent])

    def generated(self) -> GeneratedEpilogue:
        def is_of_columns(value: Value) -> bool:
            return value.varies == LANE

        of_elements = needed_by([self._result], is_of_columns)
        inputs = (value for user in of_elements for value in user.inputs())
        hoisted = [
            value for value in dict.fromkeys([*inputs, self._result]) if is_of_columns(value)
        ]
        kept = [f"COLUMN_VALUES({value.name})[i] = {value.name}[i]" for value in hoisted]
        result = f"RESULT({_element(self._result, hoisted)})"
        operands = (
            f"DO({DTYPES[value_of(node).dtype]}, {name})"
            for (node, _), name in self.operands.items()
        )
        full = (f"DO({name})" for (_, extent), name in self.operands.items() if extent == "full")
        lines = [
            '#include "core/types.cl"',
            *self._values.definitions(),
            "#define FUSES 1",
            "#define EACH_OPERAND(DO) " + " ".join(operands),
            "#define EACH_FULL_OPERAND(DO) " + " ".join(full),
            "#define EACH_COLUMN_VALUE(DO) "
            + " ".join(f"DO({value.type}, {value.name})" for value in hoisted),
            _macro("COLUMN_STATEMENTS", _statements(needed_by(hoisted, lambda _: False), [], kept)),
            _macro("ELEMENT_STATEMENTS", _statements(of_elements, hoisted, [result])),
        ]
        return GeneratedEpilogue("\n".join(lines), tuple(extent for _, extent in self.operands))


def _is_on_vectors(node: Any) -> bool:
    """Whether it is computed element by element, or only renamed, from tensors that are at most as long."""
    if node.op != "call_function":
        return False
    shapes = [
        value_of(each).shape
        for each in (node, *node.all_input_nodes)
        if isinstance(value_of(each), Tensor)
    ]
    lengths = [[size for size in shape if not are_equal([size], [1])] for shape in shapes]
    if any(len(each) > 1 for each in lengths):
        return False
    if name_of(node) in ("reshape", "unsqueeze", "squeeze", "permute", "expand"):
        return are_equal(lengths[0], lengths[1])
    return is_cast(node) or bool(step_of(node))


def _array(value: Value, hoisted: Sequence[Value]) -> str:
    return f"COLUMN_VALUES({value.name})" if value in hoisted else value.name


def _element(value: Value, hoisted: Sequence[Value]) -> str:
    return f"{_array(value, hoisted)}[i]" if value.varies & LANE else value.name


def _statements(
    values: Sequence[Value], hoisted: Sequence[Value], last: Sequence[str]
) -> list[str]:
    """Whatever varies with the column has an array. The compiler drops those that stay within one loop."""

    def spell_vector(value: Value) -> str:
        return _array(value, hoisted)

    def spell(value: Value) -> str:
        return _element(value, hoisted)

    lines, steps = [], []
    for value in values:
        if not value.varies & LANE:
            lines.append(f"const {value.type} {value.name} = {value.written(spell)};")
            continue
        lines.append(f"{value.type} {value.name}[CHUNK];")
        if value.kind is Kind.VECTOR:
            steps.append((True, f"PUT({value.name}, {value.written(spell_vector)});"))
        else:
            steps.append((False, f"{spell(value)} = {value.written(spell)};"))
    steps += [(False, f"{line};") for line in last]
    for is_vector, group in groupby(steps, lambda step: step[0]):
        body = [line for _, line in group]
        lines += body if is_vector else ["EACH_LANE {", *(f"  {line}" for line in body), "}"]
    return lines


def _macro(name: str, lines: Sequence[str]) -> str:
    return " \\\n  ".join([f"#define {name}", *lines])
