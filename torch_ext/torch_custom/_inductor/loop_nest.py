"""Finds one set of loops that serves all the nodes of a kernel, and which of them has the lanes.

Fused nodes visit positions in one order, but each cuts them into dimensions in its own way. A cut
is the count of positions inside it. The loops keep every cut that they can, so that addresses need no division.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

import sympy
from sympy import Expr, Symbol
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv, Identity, ModularIndexing

ONE = sympy.Integer(1)
_BAND = 16  # as in fusion/loops.cl
_MIN_LANES = 8  # a shorter innermost loop is merged with the next, though that takes division


class Loop(NamedTuple):
    variable: Symbol
    size: Expr


def hint(size: Expr) -> int:
    return V.graph.sizevars.optimization_hint(size)


def _quotient(multiple: Expr, divisor: Expr) -> Expr | None:
    ratio = multiple / divisor
    if not (ratio.is_integer or ratio.is_number):
        ratio = sympy.cancel(ratio)
    return ratio if ratio.is_integer else None


def _fits(cut: Expr, cuts: Iterable[Expr]) -> bool:
    return all(
        _quotient(cut, other) is not None or _quotient(other, cut) is not None for other in cuts
    )


def _dimensions(node: SchedulerNode, reduced: Expr) -> list[tuple[Expr, Expr]]:
    """The cut inside each of the node's dimensions, and its size."""
    sizes = [V.graph.sizevars.simplify(size) for part in node.get_ranges() for size in part]
    unit = ONE if node.is_reduction() else reduced
    return [(unit * sympy.prod(sizes[n + 1 :]), size) for n, size in enumerate(sizes)]


def is_outside_reduction(node: SchedulerNode, kept: Expr, reduced: Expr) -> bool:
    return reduced != 1 and not node.is_reduction() and node.group[1][0] == kept


def _dimensions_in(node: SchedulerNode, kept: Expr, reduced: Expr) -> list[tuple[Expr, Expr]]:
    return _dimensions(node, reduced if is_outside_reduction(node, kept, reduced) else ONE)


def share_loops(nodes: Sequence[SchedulerNode], kept: Expr, reduced: Expr) -> bool:
    cuts = {reduced} | {cut for node in nodes for cut, _ in _dimensions_in(node, kept, reduced)}
    return all(_fits(cut, cuts) for cut in cuts)


def without_identity(index: Expr) -> Expr:
    return index.replace(Identity, lambda inner: inner) if index.has(Identity) else index


def is_contiguous(index: Expr, variable: Symbol) -> bool:
    return [term for term in sympy.Add.make_args(index) if term.has(variable)] == [variable]


class LoopNest:
    """`kept` and `reduced` are loops, outermost first. There is at least one that is kept."""

    loop_kind: Literal["map", "rows", "columns"]
    kept: list[Loop]
    reduced: list[Loop]
    across: Loop | None = None  # an outer loop that is taken in bands

    def __init__(
        self, nodes: Sequence[SchedulerNode], kept: Expr, reduced: Expr, is_cpu: bool
    ) -> None:
        self._nodes, self._kept, self._reduced = nodes, kept, reduced
        self._cuts = list(dict.fromkeys([ONE, reduced, kept * reduced]))
        for cut in self._wanted_cuts():
            if cut not in self._cuts and _fits(cut, self._cuts):
                self._cuts.insert(
                    sum(_quotient(cut, other) is not None for other in self._cuts), cut
                )
        self._make_loops()
        self.loop_kind = self._best_loop_kind()
        while len(side := self.reduced if self.loop_kind == "rows" else self.kept) > 1:
            if hint(side[-1].size) >= _MIN_LANES:
                break
            del self._cuts[self._cuts.index(ONE if self.loop_kind == "rows" else reduced) + 1]
            self._make_loops()
        if self.loop_kind == "map" and len(self.kept) > 1:
            self._follow_stores()
            if is_cpu:
                self._find_across()

    @property
    def lanes(self) -> Loop:
        return (self.reduced if self.loop_kind == "rows" else self.kept)[-1]

    def variables_of(self, node: SchedulerNode) -> tuple[list[Expr], list[Expr]]:
        """The node's own loop variables, in terms of these loops."""
        found = [
            self._digit(*dimension) for dimension in _dimensions_in(node, self._kept, self._reduced)
        ]
        count = len(node.get_ranges()[0])
        return found[:count], found[count:]

    def reduced_position(self) -> Expr:
        return self._digit(ONE, self._reduced)

    def kept_position(self) -> Expr:
        return self._digit(self._reduced, self._kept)

    def simplified(self, index: Expr) -> Expr:
        index = V.graph.sizevars.simplify(without_identity(sympy.sympify(index)))
        if not index.has(FloorDiv, ModularIndexing):
            return index
        return V.graph.sizevars.simplify_with_ranges(index, dict(self.kept + self.reduced))

    def stride_across(self, index: Expr) -> Expr | None:
        """Between lanes, for an address that is contiguous in the loop `across` and not in them."""
        lanes = self.lanes.variable
        terms = [term for term in sympy.Add.make_args(index) if term.has(lanes)]
        if not self.across or len(terms) != 1 or not is_contiguous(index, self.across.variable):
            return None
        stride = terms[0] / lanes
        return None if stride == 1 or stride.has(*(loop.variable for loop in self.kept)) else stride

    def _follow_stores(self) -> None:
        """Without a reduction, the loops may run in any order."""
        stores = self._addresses("STORE")
        long = [loop for loop in self.kept[:-1] if hint(loop.size) >= _MIN_LANES]
        best = max(
            [self.lanes, *long],
            key=lambda loop: sum(is_contiguous(address, loop.variable) for address in stores),
        )
        self.kept = [*(loop for loop in self.kept if loop != best), best]

    def _find_across(self) -> None:
        loads = self._addresses("LOAD")
        for loop in [loop for loop in self.kept[:-1] if hint(loop.size) >= _BAND]:
            self.across = loop
            if any(map(self.stride_across, loads)):
                return
        self.across = None

    def _wanted_cuts(self) -> Iterator[Expr]:
        dimensions = [_dimensions_in(node, self._kept, self._reduced) for node in self._nodes]
        yield from (cut for own in dimensions for cut, _ in own)
        for node, own in zip(self._nodes, dimensions, strict=True):
            cut_of = dict(zip(node._body.var_ranges, (cut for cut, _ in own), strict=True))
            for index in node._body.indexing_exprs.values():
                for digit in sympy.ordered(sympy.sympify(index).atoms(FloorDiv, ModularIndexing)):
                    if digit.args[0] in cut_of and cut_of.keys().isdisjoint(
                        digit.args[1].free_symbols
                    ):
                        yield cut_of[digit.args[0]] * digit.args[1]
                        yield cut_of[digit.args[0]] * sympy.prod(digit.args[1:])

    def _make_loops(self) -> None:
        sizes = [_quotient(outer, inner) for inner, outer in pairwise(self._cuts)]
        count = self._cuts.index(self._reduced)
        self.reduced = _loops("r", sizes[:count])
        self.kept = _loops("x", sizes[count:] or [ONE])
        self._inner_first = (self.kept + self.reduced)[::-1]

    def _digit(self, cut: Expr, size: Expr) -> Expr:
        if size == 1:
            return sympy.Integer(0)
        low = max(n for n, other in enumerate(self._cuts) if _quotient(cut, other) is not None)
        above = (
            n for n, other in enumerate(self._cuts) if _quotient(other, cut * size) is not None
        )
        high = min(above, default=len(self._cuts) - 1)
        loops = self._inner_first
        position = sum(
            loops[n].variable * _quotient(self._cuts[n], self._cuts[low]) for n in range(low, high)
        )
        inside = _quotient(cut, self._cuts[low])
        if _quotient(self._cuts[high], cut * size) == 1:
            return FloorDiv(position, inside)
        return ModularIndexing(position, inside, size)

    def _addresses(self, *uses: str) -> list[Expr]:
        bodies = [(node._body, self.variables_of(node)) for node in self._nodes]
        return [
            self.simplified(indexing[entry.index_name])
            for body, variables in bodies
            for indexing in [body.indexing_from_args(variables)]
            for use, entries in body.memory_usage.items()
            for entry in entries
            if use.name in uses
        ]

    def _best_loop_kind(self) -> Literal["map", "rows", "columns"]:
        if not self.reduced:
            return "map"
        steps = [loop.variable for loop in self.reduced]
        addresses = [address for address in self._addresses("LOAD", "STORE") if address.has(*steps)]
        along_rows, along_columns = (
            sum(is_contiguous(address, side[-1].variable) for address in addresses)
            for side in (self.reduced, self.kept)
        )
        return "columns" if along_columns > along_rows else "rows"


def _loops(letter: str, inner_first: Sequence[Expr]) -> list[Loop]:
    return [
        Loop(Symbol(f"{letter}{n}", integer=True, nonnegative=True), size)
        for n, size in enumerate(reversed(inner_first))
    ]
