"""Makes one kernel of fused nodes: its passes, what reaches memory, its parameters and its call."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
from sympy import Expr
from torch._inductor import ir
from torch._inductor.codegen.wrapper import can_match_buffer_size
from torch._inductor.scheduler import NopKernelSchedulerNode
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet

from custom_backend.dtypes import BOOL, FLOAT32, FLOAT64
from custom_backend.kernels.fusion.generated import Generated
from custom_backend.runtime import devices
from torch_custom._device.memory import DTYPES
from torch_custom._inductor.loop_nest import LoopNest, hint, is_outside_reduction
from torch_custom._inductor.ops_handler import AFTER_PASSES, Access, KernelOpsHandler, Store
from torch_custom._inductor.routes import graph_info
from torch_custom._inductor.source import Body
from torch_custom._inductor.values import LANE, STEP, Kind, Value, Values, needed_by

_BLOCK, _SPAN = 64, 1024
_LONGEST_KEPT_ROW = 8192  # stays in a core's caches
_AHEAD, _LONGEST_PREFETCH = 512, 4096  # elements
_MIN_PREFETCH_NUMEL = 1 << 16  # elements; fewer are likely to be in a cache already
_OPS_PER_COST, _CALL_COST = 8, 2
_NUMBER_CODES = {FLOAT32: "f", FLOAT64: "d"}


class Launch(NamedTuple):
    kernel: Generated
    arguments: str  # in the wrapper's Python


class Kernel:
    def __init__(self, nodes: Sequence[Any], kept: Expr, reduced: Expr) -> None:
        device = devices.get(nodes[0].get_device().index)
        self._nodes, self._is_cpu = nodes, device.schedule.is_cpu
        self._names = OrderedSet(node.get_name() for node in nodes)
        self._nest = LoopNest(nodes, kept, reduced, self._is_cpu)
        self._values = Values(device.info.has_float64)
        self._uses_prefetch = self._is_cpu and hint(kept * reduced) >= _MIN_PREFETCH_NUMEL
        is_short = reduced.is_Integer and reduced <= _LONGEST_KEPT_ROW
        self._row = (
            int(reduced) if self._is_cpu and self._nest.loop_kind == "rows" and is_short else 0
        )
        self._handler = KernelOpsHandler(self._nest, self._values, keeps_rows=bool(self._row))
        self._trace_nodes(kept, reduced)
        self._stores = self._live_stores()
        self._inplace_buffers = self._inputs_to_reuse()

    def _trace_nodes(self, kept: Expr, reduced: Expr) -> None:
        ready: dict[str, int] = {}  # the first pass that can use a node's result
        for node in self._nodes:
            pass_index = max((ready.get(name, 0) for name in node.ancestors), default=0)
            ready[node.get_name()] = pass_index + node.is_reduction()
            is_in_reduction = reduced != 1 and not is_outside_reduction(node, kept, reduced)
            self._handler.pass_index = pass_index if is_in_reduction else AFTER_PASSES
            with V.set_ops_handler(self._handler):  # type: ignore[arg-type]
                node._body(*self._nest.variables_of(node))

    def _live_stores(self) -> list[Store]:
        loaded = {load.buffer for load in self._handler.loads}
        for name, access, _ in self._handler.stores:
            if (
                access.buffer not in loaded
                and V.graph.scheduler.can_buffer_be_removed_through_fusion(name, self._names)
            ):
                V.graph.removed_buffers.add(name)
        return [
            store for store in self._handler.stores if store.name not in V.graph.removed_buffers
        ]

    def _inputs_to_reuse(self) -> dict[str, str]:
        """Writing a result over an input that is not needed again spares the caches a second array."""
        scheduler, found = V.graph.scheduler, {}
        written = {store.access.buffer for store in self._stores}
        inputs = [
            name
            for name in self._handler.pointers
            if name not in written and self._is_last_use(name)
        ]
        for store in self._stores:
            name, access, _ = store
            result = scheduler.name_to_buf[name].node
            is_dense = self._nest.loop_kind == "map" or access.pass_index != AFTER_PASSES
            if (
                not is_dense
                or name != access.buffer
                or not isinstance(result.get_output_spec(), ir.FixedLayout)
            ):
                continue
            for buffer in inputs:
                loads = [load for load in self._handler.loads if load.buffer == buffer]
                if (
                    all(
                        load.index == access.index and load.pass_index <= access.pass_index
                        for load in loads
                    )
                    and V.graph.get_dtype(buffer) == result.get_dtype()
                    and can_match_buffer_size(scheduler.name_to_buf[buffer].node, result)
                    and self._retry_without(buffer, store)
                ):
                    V.graph.wrapper_code.codegen_inplace_reuse(
                        scheduler.name_to_buf[buffer].node, result
                    )
                    found[name] = buffer
                    inputs.remove(buffer)
                    break
        return found

    def _retry_without(self, buffer: str, store: Store) -> bool:
        """Makes a retried pass read the store back, if it then does not need what the store overwrote."""
        if store.access.pass_index >= len(self._handler.passes):
            return True
        current, element = (
            self._handler.passes[store.access.pass_index],
            f"{self._handler.pointer(buffer)}[",
        )
        needed = needed_by(current.retry_effects, lambda value: value is store.value)
        if any(element in value.code for value in needed):
            return False
        changes = {store.value: self._handler.read_back(store, buffer)}
        current.retry_effects = [
            self._values.replaced(effect, changes) for effect in current.retry_effects
        ]
        return True

    def _is_last_use(self, name: str) -> bool:
        scheduler = V.graph.scheduler
        buffer = scheduler.name_to_buf.get(name)
        if (
            buffer is None
            or name in scheduler.mutation_renames
            or buffer.get_aliases()
            or buffer.get_mutations()
        ):
            return False
        over = (
            set(self._names) | set(scheduler.completed_operations) | set(V.graph.removed_operations)
        )
        return (
            V.graph.wrapper_code.can_reuse(buffer)
            and not isinstance(buffer.defining_op, NopKernelSchedulerNode)
            and isinstance(buffer.node.get_output_spec(), ir.FixedLayout)
            and all(user.get_name() in over for user in buffer.users)
        )

    def _effect_of(self, store: Store) -> Value:
        buffer, index, pass_index = store.access
        pointer = self._handler.pointer(self._inplace_buffers.get(buffer, buffer))
        dtype = store.value.dtype
        code = f"{pointer}[{{0}}] = " + (
            "{1};" if dtype.widened is dtype else f"ENCODE({dtype}, {{1}});"
        )
        if buffer in V.graph.graph_inputs and graph_info(V.graph).has_checks:
            code = f"if (no_error) {code}"
        varies = (
            LANE | STEP
            if pass_index != AFTER_PASSES
            else 0
            if self._nest.loop_kind == "rows"
            else LANE
        )
        return self._values.make(
            code, [self._handler.addresses.address(index), store.value], dtype, Kind.EFFECT, varies
        )

    def _prefetch_rows(self) -> None:
        """The next short row is fetched during this one's longest pass, so that memory is never idle."""
        passes = self._handler.passes
        longest = max(
            passes,
            key=lambda loop_pass: (
                sum(
                    1 + _OPS_PER_COST * value.is_costly
                    for value in needed_by(loop_pass.effects, lambda _: False)
                )
                * bool(loop_pass.accumulators)
            ),
        )
        for pass_index, current in enumerate(passes):
            is_moved = 0 < self._row <= _LONGEST_PREFETCH and len(passes) > 1
            (longest if is_moved else current).effects += self._prefetches(
                pass_index, _AHEAD + self._row * is_moved
            )

    def _prefetches(self, pass_index: int, distance: int) -> list[Value]:
        """For the large operands that are first touched in this pass."""
        written = [
            store.access for store in self._stores if store.name not in self._inplace_buffers
        ]
        first: dict[str, Access] = {}
        for access in sorted(
            [*self._handler.loads, *written], key=lambda access: access.pass_index
        ):
            first.setdefault(access.buffer, access)
        hints = []
        for buffer, index, first_pass in first.values():
            start = self._handler.at_first_lane(index) if first_pass == pass_index else None
            if start is None or hint(V.graph.get_numel(buffer)) < _MIN_PREFETCH_NUMEL:
                continue
            # Where an index picks the row, the next one does not follow it in memory.
            ahead = self._handler.some_rows_on(start) if start.inputs() else start
            code = f"PREFETCH_BLOCK({self._handler.pointer(buffer)} + {{0}} + {distance * (ahead is start)});"
            hints.append(self._values.make(code, [ahead], BOOL, Kind.HINT, LANE | STEP))
        return hints

    def launch(self, name: str) -> Launch:
        nest, handler = self._nest, self._handler
        last: list[Value] = []
        for store in self._stores:
            pass_index = store.access.pass_index
            (last if pass_index == AFTER_PASSES else handler.pass_at(pass_index).effects).append(
                self._effect_of(store)
            )
        needed = needed_by(
            [*last, *(effect for loop_pass in handler.passes for effect in loop_pass.effects)],
            lambda _: False,
        )
        if self._uses_prefetch and nest.loop_kind == "rows":
            self._prefetch_rows()
        elif self._uses_prefetch and nest.loop_kind == "map" and not nest.across:
            last += self._prefetches(AFTER_PASSES, _AHEAD)
        row = self._row if len(handler.passes) > 1 else 0
        body = "\n".join(Body(nest, handler, last, row).lines)
        parameters, prologue, arguments = self._interface(body)
        includes = [
            "fusion/loops.cl",
            *(["fusion/draws.cl"] if re.search("word_at|draw_words", body) else []),
        ]
        source = [
            *(f'#include "{file}"' for file in includes),
            *self._values.definitions(),
            f"KERNEL {name}(\n    " + ",\n    ".join(parameters) + " STAGE_PARAMETERS) {",
            *prologue,
            body,
            "}",
        ]
        width = _BLOCK
        if (
            nest.loop_kind == "columns"
        ):  # long runs of memory, in as few tiles as the first cache allows
            width = (
                min(-(-hint(nest.lanes.size) // 16) * 16, _SPAN)
                if nest.lanes.size.is_Integer
                else _SPAN // 4
            )
        ends_with_pass = bool(handler.passes) and not handler.passes[-1].accumulators
        mutates = any(store.name != store.access.buffer for store in self._stores)
        may_split = not row and not (mutates and len(handler.passes) > 1)
        kernel = Generated(
            name,
            "\n".join(source),
            nest.loop_kind,
            width,
            span=width if nest.across or nest.loop_kind == "columns" else _SPAN,
            cost=1
            + len(needed) // _OPS_PER_COST
            + _CALL_COST * sum(value.is_costly and value.varies & LANE for value in needed),
            numbers="".join(
                _NUMBER_CODES.get(dtype, "q") for _, dtype in handler.addresses.numbers.values()
            ),
            accumulators=sum(
                len(acc.fields) for loop_pass in handler.passes for acc in loop_pass.accumulators
            ),
            stages=len(handler.passes) + (not ends_with_pass) if may_split else 1,
            ends_with_pass=ends_with_pass,
            checks_status="no_error" in body,
            is_dynamic=not all(loop.size.is_Integer for loop in nest.kept + nest.reduced),
        )
        return Launch(kernel, arguments)

    def _interface(self, body: str) -> tuple[list[str], list[str], str]:
        """The parameters, the first lines of the body, and the wrapper's arguments."""
        handler, python = self._handler, V.graph.wrapper_code.codegen_python_sizevar
        result_in = {buffer: name for name, buffer in self._inplace_buffers.items()}
        written = list(
            dict.fromkeys(
                self._inplace_buffers.get(store.name, store.access.buffer) for store in self._stores
            )
        )
        used = set(re.findall(r"\bdata\d+\b", body))
        read = [
            buffer
            for buffer, pointer in handler.pointers.items()
            if pointer in used and buffer not in written
        ]
        parameters, prologue = [], []
        for buffer in written + read:
            pointer, dtype = handler.pointers[buffer], DTYPES[V.graph.get_dtype(buffer)]
            constant = "const " * (buffer in read)
            parameters.append(
                f"global {constant}STORAGE({dtype}) *restrict {pointer}, long {pointer}_offset"
            )
            prologue.append(f"  {pointer} += {pointer}_offset;")
        parameters += [f"long {name}" for name in handler.addresses.sizes.values()]
        parameters += [
            f"VALUE({dtype}) {name}" for name, dtype in handler.addresses.numbers.values()
        ]
        if "no_error" in body:
            parameters.append("global const Status *status")
            prologue.append("  const bool no_error = !status->raised;")
        extent = [
            size
            for loops in (self._nest.kept, self._nest.reduced)
            for size in (
                sympy.prod(loop.size for loop in loops[:-1]),
                loops[-1].size if loops else 1,
            )
        ]
        lists = (
            [result_in.get(buffer, buffer) for buffer in written],
            read,
            [python(sympy.sympify(size)) for size in (*extent, *handler.addresses.sizes)],
            [
                number if isinstance(number, str) else python(number)
                for number in handler.addresses.numbers
            ],
        )
        return parameters, prologue, ", ".join(f"[{', '.join(group)}]" for group in lists)
