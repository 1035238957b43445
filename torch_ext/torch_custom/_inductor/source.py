"""Writes the body of a kernel: puts each value in the outermost of fusion/loops.cl's loops that it can be in."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import sympy

from torch_custom._inductor.accumulators import AccField, Accumulator
from torch_custom._inductor.loop_nest import LoopNest
from torch_custom._inductor.ops_handler import KernelOpsHandler, Pass
from torch_custom._inductor.values import LANE, STEP, Kind, Value, needed_by

_BETWEEN_LOOPS = (Kind.VECTOR, Kind.DRAW)


class Body:
    """`last` is what happens once for each kept position. `row` is the length of a row, if what is costly
    to compute in one pass is to be kept for the next.
    """

    def __init__(
        self, nest: LoopNest, handler: KernelOpsHandler, last: Sequence[Value], row: int
    ) -> None:
        self._nest, self._handler, self._row = nest, handler, row
        self._size = handler.addresses.text
        self.lines: list[str] = []
        self._depth = 1
        self._each_lane = "FOR_EACH_LANE("
        self._known: dict[Value, str] = {}  # those in scope, as they are spelled
        self._kept = self._worth_keeping() if row else set()
        for field in self._fields(*handler.passes) if nest.loop_kind == "rows" else ():
            self._line(f"DECLARE_TEAM_ACCS({field.type}, {field.name});")
        if nest.loop_kind == "rows":
            self._write_rows(last)
        else:
            self._write_spans(last)

    def _write_rows(self, last: Sequence[Value]) -> None:
        with self._tile([(variable.name, self._size(size)) for variable, size in self._nest.kept]):
            for value in sorted(self._kept, key=lambda value: value.serial):
                self._line(f"{value.type} {value.name}_row[{self._row}];")
            self._passes()
            self._single(last)
            with self._scope("if (is_leader && split == 0)"):
                for value in last:
                    self._line(self._text(value))

    def _write_spans(self, last: Sequence[Value]) -> None:
        (*outer, lanes), across = self._nest.kept, self._nest.across
        digits = [(loop.variable.name, self._size(loop.size)) for loop in outer if loop != across]
        digits.append(("span", f"SPANS({self._size(lanes.size)})"))
        blocks = f"FOR_EACH_BLOCK(span, {self._size(lanes.size)})"
        if across:
            with (
                self._tile([*digits, ("band", f"BANDS({self._size(across.size)})")]),
                self._scope(blocks),
            ):
                for (kind, location), number in self._handler.bands.items():
                    self._line(f"TRANSPOSE_BAND({kind}, transposed{number}, {location})")
                with self._scope(f"FOR_EACH_IN_BAND({across.variable}, {self._size(across.size)})"):
                    self._single(last)
                    self._lanes(last)
            return
        with self._tile(digits):
            self._single(
                [
                    *last,
                    *(effect for loop_pass in self._handler.passes for effect in loop_pass.effects),
                ]
            )
            with self._scope(blocks):
                self._passes()
                if self._handler.passes:
                    self._line("if (split) continue;")
                self._lanes(last)

    @contextmanager
    def _tile(self, digits: Sequence[tuple[str, str]]) -> Iterator[None]:
        count = " * ".join(size for _, size in digits)
        with self._scope(f"FOR_EACH_TILE({count})"):
            self._line(f"TAKE_TILE({count});")
            self._decode("tile", digits)
            yield

    def _decode(self, whole: str, digits: Sequence[tuple[str, str]]) -> None:
        for n, (name, size) in enumerate(digits):
            inside = " * ".join(inner_size for _, inner_size in digits[n + 1 :])
            value = f"{whole} / ({inside})" if inside else whole
            self._line(f"const Index {name} = {value}{f' % ({size})' if n else ''};")

    # Reductions.

    def _passes(self) -> None:
        for pass_index, current in enumerate(self._handler.passes):
            self._single(current.effects)
            if self._nest.loop_kind == "columns":
                stepping = [value for value in self._needed(current.effects) if value.varies & STEP]
                self._lanes(
                    [],
                    [
                        operand
                        for value in stepping
                        for operand in value.inputs()
                        if operand.varies == LANE
                    ],
                )
            for acc in current.accumulators:
                self._declare(acc)
            with self._scope(f"if (RUNS({pass_index}))"):
                self._step_through(current.effects)
            self._known |= {
                value: self._in_row(value)
                for value in self._needed(current.effects)
                if value in self._kept
            }
            if current.retry_effects:
                self._retry_if_out_of_range(current)
            if current.accumulators:
                self._finish_pass(pass_index, current)

    def _declare(self, acc: Accumulator) -> None:
        if acc.float32_acc:
            self._line(f"ARRAY(float, {acc.float32_acc}); FILL({acc.float32_acc}, 0);")
        for field in acc.fields:
            if not acc.float32_acc:
                self._line(f"ARRAY({field.type}, {field.name}); FILL({field.name}, {field.start});")
            elif self._nest.loop_kind == "rows":
                self._line(f"{field.type} {field.name}[1];")
            else:
                self._line(f"ARRAY({field.type}, {field.name});")

    def _retry_if_out_of_range(self, current: Pass) -> None:
        """Each work-item goes through its own terms again, so this needs no barrier."""
        is_row, accumulators = (
            self._nest.loop_kind == "rows",
            [acc for acc in current.accumulators if acc.float32_acc],
        )
        for_lanes, lane = ("{}", "0") if is_row else ("FOR_EACH_LANE({})", "lane")
        pairs = [
            (f"{acc.fields[0].name}[{lane}]", f"{acc.float32_acc}[{lane}]") for acc in accumulators
        ]
        with self._scope(""):
            self._line("int needs_retry = 0;")
            for acc, (wide, float32_acc) in zip(accumulators, pairs, strict=True):
                if is_row:
                    self._line(f"REDUCE_LANES(float, {acc.float32_acc}, COMBINE_sum)")
                test = f"IS_OUT_OF_RANGE({float32_acc}, {int(acc.checks_underflow)})"
                self._line(for_lanes.format(f"{wide} = {float32_acc}; needs_retry |= {test};"))
            with self._scope("if (needs_retry)"):
                self._line(for_lanes.format(" ".join(f"{wide} = 0;" for wide, _ in pairs)))
                self._each_lane = "FOR_EACH_LANE_SERIALLY("
                self._step_through(current.retry_effects)
                self._each_lane = "FOR_EACH_LANE("

    def _step_through(self, effects: Sequence[Value]) -> None:
        digits = [(variable.name, self._size(size)) for variable, size in self._nest.reduced]
        is_row = self._nest.loop_kind == "rows"
        length = digits[-1][1]
        if is_row:
            digits[-1] = "span", f"SPANS({length})"
        with self._scope(f"FOR_EACH_STEP({' * '.join(size for _, size in digits)})"):
            self._decode("step", digits)
            self._single(effects, STEP)
            with self._scope(f"FOR_EACH_BLOCK(span, {length})" if is_row else ""):
                self._lanes(effects)

    def _finish_pass(self, pass_index: int, current: Pass) -> None:
        """Stores this split's accumulators for a later stage, or combines those of all splits."""
        is_row, fields = self._nest.loop_kind == "rows", self._fields(current)
        outputs = self._size(sympy.prod(loop.size for loop in self._nest.kept))
        location = self._text(self._handler.addresses.address(self._nest.kept_position()))
        for_lanes, lane = ("{}", "0") if is_row else ("FOR_EACH_LANE({})", "lane")

        def partial(field: AccField, split: str) -> str:
            return f"PARTIAL({field.type}, {field.number}, {split}, {location}, {outputs})"

        self._line("#if SPLIT")
        with self._scope(f"if (stage > {pass_index}) FOR_EACH_SPLIT"):
            for acc in current.accumulators:
                own = [f"{field.name}[{lane}]" for field in acc.fields]
                self._line(
                    for_lanes.format(
                        acc.combine(own, [partial(field, "other") for field in acc.fields])
                    )
                )
        self._line("#endif")
        if is_row:
            self._reduce_row(current)
        self._line("#if SPLIT")
        with self._scope(f"if (stage == {pass_index})"):
            for field in fields:
                own_acc = f"{field.name}_reduced" if is_row else f"{field.name}[lane]"
                self._line(
                    for_lanes.format(f"if (is_leader) {partial(field, 'split')} = {own_acc};")
                )
            self._line("continue;")
        self._line("#endif")

    def _reduce_row(self, current: Pass) -> None:
        fields = self._fields(current)
        self._line(" ".join(f"PUBLISH({field.name});" for field in fields))
        for acc in current.accumulators:
            first = acc.fields[0]
            if acc.combine_macro and not acc.float32_acc:
                self._line(f"REDUCE_LANES({first.type}, {first.name}, {acc.combine_macro})")
            sides = ([f"TEAM_ACCS({field.name})[{side}]" for field in acc.fields] for side in "ij")
            self._line(
                f"{'REDUCE_TEAM' if acc.combine_macro else 'REDUCE_ROW'}({acc.combine(*sides)})"
            )
        for field in fields:
            self._line(
                f"const {field.type} {field.name}_reduced = TEAM_ACCS({field.name})[LEADER];"
            )
        self._line("SYNC();")

    @staticmethod
    def _fields(*passes: Pass) -> list[AccField]:
        return [
            field for loop_pass in passes for acc in loop_pass.accumulators for field in acc.fields
        ]

    def _worth_keeping(self) -> set[Value]:
        computed: set[Value] = set()
        costly = set(self._handler.forwarded)
        kept: set[Value] = set()
        for current in self._handler.passes:
            again = computed & costly
            needed = needed_by(current.effects, again.__contains__)
            kept |= {operand for value in needed for operand in value.inputs() if operand in again}
            for value in needed:
                if (
                    value.is_costly
                    or value.kind is Kind.DRAW
                    or not costly.isdisjoint(
                        operand for operand in value.inputs() if operand.varies & LANE
                    )
                ):
                    costly.add(value)
            computed |= {value for value in needed if value.varies & LANE}
        return kept

    def _in_row(self, value: Value) -> str:
        position = self._handler.addresses.address(self._nest.reduced_position())
        return f"{value.name}_row[{self._text(position)}]"

    # Values.

    def _needed(self, roots: Sequence[Value]) -> list[Value]:
        return needed_by(roots, self._known.__contains__)

    def _text(self, value: Value) -> str:
        return value.written(self._known.__getitem__)

    def _single(self, roots: Sequence[Value], varies: int = 0) -> None:
        """Computes what the roots need that is the same in all lanes."""
        for value in self._needed(roots):
            if value.kind is Kind.PLAIN and not value.varies & ~varies:
                self._line(f"const {value.type} {value.name} = {self._text(value)};")
                self._known[value] = value.name

    def _lanes(self, effects: Sequence[Value], exports: Sequence[Value] = ()) -> None:
        """As loops over the lanes, with the calls on vectors between them. The exports stay, as arrays."""
        needed = self._needed([*effects, *exports])
        loop_of, in_arrays = _loops_of(needed, set(exports))
        for value in needed:
            if value.kind is Kind.HINT:
                self._line(self._text(value))
            elif value in in_arrays:
                self._line(f"ARRAY({value.type}, {value.name});")
        for number in range(max(loop_of.values(), default=-1) + 1):
            here = [value for value in needed if loop_of.get(value) == number]
            if plain := [value for value in here if value.kind not in _BETWEEN_LOOPS]:
                self._lane_loop(plain, in_arrays)
            self._known |= {value: f"{value.name}[lane]" for value in here if value in in_arrays}
            for value in here:
                if value.kind is Kind.DRAW:
                    self._line(self._text(value).format(value.name))
                elif value.kind is Kind.VECTOR:
                    self._on_vectors(value)
                if value.kind in _BETWEEN_LOOPS and value in self._kept:
                    self._line(f"FOR_EACH_LANE({self._in_row(value)} = {value.name}[lane];)")

    def _lane_loop(self, values: Sequence[Value], in_arrays: set[Value]) -> None:
        """Writes come last, since one may go to the memory that an input came from."""
        with self._scope(self._each_lane, ")"):
            for value in sorted(values, key=lambda value: value.kind is Kind.EFFECT):
                if value.kind is Kind.EFFECT:
                    self._line(self._text(value))
                    continue
                name = f"{value.name}[lane]" if value in in_arrays else value.name
                self._line(
                    f"{'' if value in in_arrays else f'const {value.type} '}{name} = {self._text(value)};"
                )
                self._known[value] = name
                if value in self._kept:
                    self._line(f"{self._in_row(value)} = {name};")

    def _on_vectors(self, value: Value) -> None:
        arrays = [operand for operand in value.inputs() if operand.varies & LANE]
        call = value.written(
            lambda operand: operand.name if operand in arrays else self._known[operand]
        )
        pads = "".join(f"PAD({array.name}); " for array in arrays)
        self._line(f"{pads}FOR_EACH_VECTOR PUT({value.name}, {call});")

    # Text.

    def _line(self, text: str) -> None:
        self.lines.append(text if text.startswith("#") else "  " * self._depth + text)

    @contextmanager
    def _scope(self, heading: str, end: str = "}") -> Iterator[None]:
        known = dict(self._known)
        self._line(f"{heading} {{".strip() if end == "}" else heading)
        self._depth += 1
        yield
        self._depth -= 1
        self._line(end)
        self._known = known


def _loops_of(needed: Sequence[Value], exports: set[Value]) -> tuple[dict[Value, int], set[Value]]:
    """The loop that each value is in, or follows, and the values that must pass between loops in arrays.

    Calls on vectors are made as early as they can be and all else as late, which leaves few arrays.
    """
    needed = [value for value in needed if value.kind is not Kind.HINT]
    ready: dict[Value, int] = {}
    for value in needed:
        ready[value] = max((ready.get(operand, 0) for operand in value.inputs()), default=0) + (
            value.kind in _BETWEEN_LOOPS
        )
    last = max(ready.values(), default=0)
    loop_of = {
        value: ready[value] - 1 if value.kind in _BETWEEN_LOOPS else last for value in needed
    }
    for value in reversed(needed):
        for operand in value.inputs():
            if operand in loop_of and operand.kind not in _BETWEEN_LOOPS:
                loop_of[operand] = min(loop_of[operand], loop_of[value])
    in_arrays = {value for value in needed if value.kind in _BETWEEN_LOOPS or value in exports}
    for value in needed:
        crosses = value.kind in _BETWEEN_LOOPS
        in_arrays |= {
            operand
            for operand in value.inputs()
            if operand in loop_of and (crosses or loop_of[operand] != loop_of[value])
        }
    return loop_of, in_arrays
