"""Inductor's OpsHandler for our kernels: it records the nodes' primitive ops as a graph of values."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import sympy
import torch
from sympy import Expr, Symbol
from torch._inductor import ir
from torch._inductor.virtualized import V

from custom_backend.dtypes import BITS, BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT32, DType
from custom_backend.kernels.core.numbers import scalar_name
from custom_backend.kernels.pointwise.pointwise import Formula
from torch_custom._device.memory import DTYPES
from torch_custom._inductor.accumulators import (
    TERM,
    Accumulator,
    accumulator_for,
    float32_term,
    float64_term,
)
from torch_custom._inductor.addresses import Addresses, kept_within
from torch_custom._inductor.formulas import formula_of_inductor_op, from_text
from torch_custom._inductor.loop_nest import LoopNest, is_contiguous
from torch_custom._inductor.values import LANE, STEP, Kind, Value, Values, needed_by

_NORMAL = Formula(
    "sqrt(-2 * log(a)) * cospi(2 * b)", (FLOAT32,) * 2, FLOAT32, FLOAT32, on_vectors=True
)
_FIRST, _BAND = sympy.symbols("first band", integer=True, nonnegative=True)
_ROWS_AHEAD = 16
AFTER_PASSES = 1 << 30  # the pass of what happens outside the reduction


class Access(NamedTuple):
    buffer: str  # which holds the memory, whatever Inductor calls it after a mutation
    index: Expr
    pass_index: int  # the pass that it is in


class Store(NamedTuple):
    name: str
    access: Access
    value: Value


@dataclass
class Pass:
    accumulators: list[Accumulator] = field(default_factory=list)
    effects: list[Value] = field(default_factory=list)
    retry_effects: list[Value] = field(
        default_factory=list
    )  # run again if a float32 sum leaves its range


class KernelOpsHandler:
    def __init__(self, nest: LoopNest, values: Values, keeps_rows: bool) -> None:
        self._nest, self._values, self._keeps_rows = nest, values, keeps_rows
        self.addresses = Addresses(values)
        self.pointers: dict[str, str] = {}
        self.loads: list[Access] = []
        self.stores: list[Store] = []
        self.passes: list[Pass] = []
        self.forwarded: set[Value] = set()  # from a store in one pass to a load in a later one
        self.bands: dict[
            tuple[str, str], int
        ] = {}  # the type and the last arguments of each TRANSPOSE_BAND
        self.pass_index = 0
        self._mask: Value | None = None
        self._reduction_results: dict[tuple[object, ...], Value] = {}
        self._positions: dict[Value, Expr] = {}
        self._float32_terms: dict[Value, tuple[Value, bool]] = {}  # and whether underflow matters
        self._counts = dict(nest.kept + nest.reduced)  # of the values that each variable takes
        self.lanes_vary = LANE | STEP if nest.loop_kind == "rows" else LANE
        for loops, varies in ((nest.kept, 0), (nest.reduced, STEP)):
            for variable, _ in loops:
                self.addresses.variables[variable] = values.named(variable.name, INT64, varies)
        self.addresses.variables[nest.lanes.variable] = values.named(
            "first + lane", INT64, self.lanes_vary
        )
        self.addresses.variables[_BAND] = values.named("band", INT64)
        self.addresses.variables[_FIRST] = values.named("first", INT64, self.lanes_vary & STEP)

    def __getattr__(self, name: str) -> Callable[..., Value]:
        return partial(self._arithmetic, name)

    def pointer(self, buffer: str) -> str:
        return self.pointers.setdefault(buffer, f"data{len(self.pointers)}")

    def pass_at(self, pass_index: int) -> Pass:
        self.passes += [Pass() for _ in range(pass_index + 1 - len(self.passes))]
        return self.passes[pass_index]

    def at_first_lane(self, index: Expr) -> Value | None:
        """Of a block, if the others follow it in turn."""
        variable = self._nest.lanes.variable
        if not is_contiguous(index, variable):
            return None
        start = self.addresses.address(index.xreplace({variable: _FIRST}))
        return None if start.varies & LANE else start

    def some_rows_on(self, address: Value) -> Value:
        """The address as it will be a few iterations later, in the innermost loop that its indices follow."""
        indices = needed_by(address.inputs(), lambda _: False)
        used = {leaf for value in indices for leaf in value.leaves()}
        loops = [
            loop
            for loop in self._nest.kept + self._nest.reduced
            if self.addresses.variables[loop.variable] in used
        ]
        if not loops:
            return address
        now, last = (
            self.addresses.variables[loops[-1].variable],
            self.addresses.address(loops[-1].size - 1),
        )
        later = self._values.make(
            f"min({{0}} + {_ROWS_AHEAD}, (Index){{1}})", [now, last], INT64, Kind.INLINE
        )
        return self._values.replaced(address, {now: later})

    def _access(self, name: str, index: Expr) -> Access:
        buffer = V.graph.scheduler.mutation_real_name.get(name, name)
        index = self._nest.simplified(index)
        if not self._mask:  # which is a guard already
            index = kept_within(index, self._counts, V.graph.get_buffer(buffer))
        return Access(buffer, index, self.pass_index)

    # Arithmetic.

    def _arithmetic(self, name: str, *operands: Any) -> Value:
        known = [operand.dtype for operand in operands if isinstance(operand, Value)]
        given = [
            operand if isinstance(operand, Value) else self._values.constant(operand, known[-1])
            for operand in operands
        ]
        return self._values.apply(
            name, formula_of_inductor_op(name, [operand.dtype for operand in given]), given
        )

    def inline_asm_elementwise(self, *operands: Value, asm: str, **_: Any) -> Value:
        name, formula = from_text(asm)
        value = self._values.apply(
            name, float64_term(formula) if name == TERM else formula, operands
        )
        is_narrow = all(operand.dtype is not FLOAT64 for operand in operands)
        if name == TERM and value.dtype is FLOAT64 and is_narrow:
            float32_acc = self._values.apply(name, float32_term(formula), operands)
            self._float32_terms[value] = float32_acc, "underflow_marker" in formula.expression
        return self._values.stored(value, value.dtype)

    def constant(self, value: float, dtype: torch.dtype) -> Value:
        return self._values.constant(value, DTYPES[dtype])

    def index_expr(self, index: Expr, dtype: torch.dtype) -> Value:
        index = self._nest.simplified(index)
        value = self.addresses.number(index, DTYPES[dtype])
        self._positions[value] = index
        return value

    value_expr = index_expr

    def identity(self, value: Value) -> Value:
        return value

    def to_dtype(self, value: Value, dtype: torch.dtype, *_: Any, **__: Any) -> Value:
        return self._values.cast(value, DTYPES[dtype])

    def to_dtype_bitcast(self, value: Value, dtype: torch.dtype, src_dtype: torch.dtype) -> Value:
        source, target = DTYPES[src_dtype], DTYPES[dtype]
        bits = f"as_{_c_type(target)}(ENCODE({source}, {{0}}))"
        return self._values.make(
            f"DECODE({target}, {bits})", [self._values.cast(value, source)], target
        )

    def where(self, condition: Value, first: Any, second: Any) -> Value:
        return self._arithmetic("where", self._values.cast(condition, BOOL), first, second)

    def masked(self, mask: Value, body: Callable[[], Value], other: Any) -> Value:
        outer = self._mask
        self._mask = mask if outer is None else self._arithmetic("and_", outer, mask)
        value = body()
        self._mask = outer
        return self.where(mask, value, other)

    # Memory.

    def indirect_indexing(
        self, index: Value, size: Expr, check: bool = True, wrap_neg: bool = True
    ) -> Symbol:
        """Always in range. Raising the error is left to the check that the graph holds for this index."""
        make, limit = self._values.make, self.addresses.number(self._nest.simplified(size), INT64)
        index = self._values.cast(index, INT64)
        if wrap_neg:
            index = make("wrapped({0}, {1})", [index, limit], INT64)
        safe = make("in_range({0}, 0, {1}) ? {0} : 0", [index, limit], INT64)
        variable = Symbol(f"tmp{safe.serial}", integer=True, nonnegative=True)
        self._counts[variable] = size
        self.addresses.variables[variable] = make("(Index){0}", [safe], INT64, Kind.INLINE)
        return variable

    def load(self, name: str, index: Expr) -> Value:
        access, dtype = self._access(name, index), DTYPES[V.graph.get_dtype(name)]
        if ir.is_cpu(V.graph.get_buffer(name)):
            offset = V.graph.wrapper_code.codegen_python_sizevar(access.index)
            return self.addresses.argument(
                f"reinterpret_tensor({access.buffer}, (), (), {offset}).item()", dtype
            )
        earlier = [store for store in self.stores if store.access.buffer == access.buffer]
        if earlier and (
            self._keeps_rows or earlier[-1].access.pass_index in (self.pass_index, AFTER_PASSES)
        ):
            self.forwarded.add(earlier[-1].value)
            return earlier[-1].value
        self.loads.append(access)
        code = _decoded(
            self._transposed_load(access, dtype) or f"{self.pointer(access.buffer)}[{{0}}]", dtype
        )
        operands = [self.addresses.address(access.index), *([self._mask] if self._mask else [])]
        code = f"{{1}} ? {code} : 0" if self._mask else code
        return self._values.make(code, operands, dtype, version=len(earlier))

    def read_back(self, store: Store, buffer: str) -> Value:
        """What was stored, if it went into the memory of `buffer`."""
        dtype, address = store.value.dtype, self.addresses.address(store.access.index)
        code = _decoded(f"{self.pointer(buffer)}[{{0}}]", dtype)
        return self._values.make(code, [address], dtype, version=store.name)

    def _transposed_load(self, access: Access, dtype: DType) -> str:
        """The element, if it can be read through a band."""
        across, stride = self._nest.across, self._nest.stride_across(access.index)
        if across is None or stride is None or self._mask:
            return ""
        corner = access.index.xreplace(
            {self._nest.lanes.variable: _FIRST, across.variable: 16 * _BAND}
        )
        start = self.addresses.address(corner)
        if start.inputs():
            return ""
        text = self.addresses.text
        location = f"{self.pointer(access.buffer)} + {start.written(str)}, {text(stride)}, {text(across.size)}"
        name = f"transposed{self.bands.setdefault((_c_type(dtype), location), len(self.bands))}"
        return f"{name}[{across.variable} % 16 * WIDTH + lane]"

    def load_seed(self, name: str, offset: int) -> Value:
        return self.load(name, sympy.Integer(offset))

    def store(self, name: str, index: Expr, value: Value, mode: str | None = None) -> None:
        assert mode is None, "scatters that combine are left to the eager kernels"
        access = self._access(name, index)
        self.stores.append(
            Store(
                name, access, self._values.stored(value, DTYPES[V.graph.get_dtype(access.buffer)])
            )
        )

    def store_reduction(self, name: str, index: Expr, value: Value) -> None:
        pass_index, self.pass_index = self.pass_index, AFTER_PASSES
        self.store(name, index, value)
        self.pass_index = pass_index

    def reduction(
        self, dtype: torch.dtype, src_dtype: torch.dtype, reduction_type: str, value: Value
    ) -> Value:
        key = (dtype, reduction_type, value)
        if key not in self._reduction_results:
            self._reduction_results[key] = self._reduced(
                DTYPES[dtype], DTYPES[src_dtype], reduction_type, value
            )
        return self._reduction_results[key]

    def _reduced(self, result: DType, source: DType, reduction: str, value: Value) -> Value:
        values, is_search = self._values, reduction.startswith("arg")
        count = sympy.prod(loop.size for loop in self._nest.reduced)
        position = INT32 if count.is_Integer and count < 2**31 else INT64
        number = sum(len(acc.fields) for loop_pass in self.passes for acc in loop_pass.accumulators)
        held = values.held_as(source if is_search else result).widened
        acc = accumulator_for(values, reduction, number, held, position)
        terms = [values.cast(values.stored(value, value.dtype) if is_search else value, held)]
        if is_search:
            terms.append(self.addresses.number(self._nest.reduced_position(), position))
        current = self.pass_at(self.pass_index)
        own = [f"{field.name}[lane]" for field in acc.fields]
        code = acc.combine(own, ["{0}", "{1}"])
        if reduction == "sum" and value in self._float32_terms:
            term, checks_underflow = self._float32_terms[value]
            acc = acc._replace(float32_acc=f"quick{number}", checks_underflow=checks_underflow)
            code = code.replace("[lane]", "[0]") if self._nest.loop_kind == "rows" else code
            current.retry_effects.append(values.make(code, terms, held, Kind.EFFECT, LANE | STEP))
            code, terms = f"{acc.float32_acc}[lane] += {{0}};", [term]
        current.accumulators.append(acc)
        current.effects.append(values.make(code, terms, held, Kind.EFFECT, LANE | STEP))
        last = acc.fields[-1]
        if self._nest.loop_kind == "rows":
            return values.cast(values.named(f"{last.name}_reduced", last.dtype), result)
        return values.cast(values.named(f"{last.name}[lane]", last.dtype, LANE), result)

    # Random numbers.

    def _word(self, seed: Value, position: Value, series: int) -> Value:
        index = self._positions.get(position)
        start = None if index is None else self.at_first_lane(index)
        if start is None:
            access = position if index is None else self.addresses.number(index, INT64)
            return self._values.make(f"word_at({{0}}, {series}, {{1}})", [seed, access], UINT32)
        code = f"draw_words({{0}}, {series}, {{1}}, count, {{{{}}}});"
        return self._values.make(code, [seed, start], UINT32, Kind.DRAW, self.lanes_vary)

    def rand(self, seed: Value, position: Value, series: int = 0) -> Value:
        return self._values.make(
            "(int)({0} >> 8) * 0x1p-24f", [self._word(seed, position, series)], FLOAT32
        )

    def randn(self, seed: Value, position: Value) -> Value:
        """Box and Muller's method. The radius uses all of its word, since the tails depend on that."""
        above_zero = self._values.make(
            "{0} * 0x1p-32f + 0x1p-33f", [self._word(seed, position, 1)], FLOAT32
        )
        return self._values.apply("normal", _NORMAL, [above_zero, self.rand(seed, position)])

    def randint64(self, seed: Value, position: Value, low: Value, high: Value) -> Value:
        words = [self._word(seed, position, series) for series in (0, 1)]
        code = "(ulong){2} + ((ulong){0} << 32 | {1}) % ((ulong){3} - (ulong){2})"
        return self._values.make(code, [*words, low, high], INT64)


def _decoded(element: str, dtype: DType) -> str:
    return (
        element if dtype.widened is dtype and dtype is not BOOL else f"DECODE({dtype}, {element})"
    )


def _c_type(dtype: DType) -> str:
    """Of its storage."""
    return scalar_name(dtype if dtype.widened is dtype else BITS[dtype.size])
