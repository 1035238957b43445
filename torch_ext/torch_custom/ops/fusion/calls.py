"""What surrounds the call of a compiled graph: one read of the status record, and native replay."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from custom_backend.kernels.core import bounds
from custom_backend.runtime import devices
from torch_custom._compat import private
from torch_custom._dispatch.registration import define, implement, kernel
from torch_custom._shim import library as shim

Call = Callable[[list[Any]], Sequence[Any]]  # it empties its list, so that inputs are freed early

_graph = define(
    "_torch_custom::compiled_graph(int graph, Tensor(a!)[] tensors, int[] integers) -> (Tensor(a!)[], int[])"
)
implement(_graph.name(), "Autograd", torch.library.fallthrough_kernel)
_call_graph = private.bare_call(_graph)
_numbers = itertools.count()
_graphs: "weakref.WeakValueDictionary[int, Replayed]" = weakref.WeakValueDictionary()
origin_tables: dict[str, list[int]] = {}  # made by _inductor/origins.py


def at_origin(table_name: str, position: int | None) -> None:
    """Precedes an op that may fail. A graph that was compiled in another process may have no table."""
    table = origin_tables.get(table_name)
    shim.set_compiled_node(table[position] if table and position is not None else 0)


def with_origins(call: Call) -> Call:
    def run(args: list[Any]) -> Sequence[Any]:
        outer = shim.compiled_node()
        try:
            return call(args)
        finally:
            shim.set_compiled_node(outer)

    return run


def with_one_check(call: Call, index: int) -> Call:
    """The bounds checks in `call` download nothing, and any error is raised as it ends."""

    def run(args: list[Any]) -> Sequence[Any]:
        device = devices.get(index)
        with device.deferring_lock:
            try:
                return call(args)
            finally:  # whatever else went wrong, a bad index must not be left for the next call
                bounds.end_deferring(device)

    return run


def with_shared_versions(call: Call, views: Sequence[tuple[int, int]]) -> Call:
    """Gives views among the results the version counters of their bases.

    `views` has the position of each, and that of its base among the inputs and then the results.
    """

    def run(args: list[Any]) -> Sequence[Any]:
        count = len(args)
        inputs = {base: args[base] for _, base in views if base < count}
        results = list(call(args))
        for position, base in views:
            alias = (inputs[base] if base < count else results[base - count]).detach()
            alias.data = results[position]
            results[position] = alias
        return results

    return run


class Replayed:
    """Runs a graph as one op, whose plan is then all of its launches, on whatever memory it is given.

    `inputs` and `results` have a letter for each: t for a tensor, i for an integer, n for None.
    """

    def __init__(
        self, call: Call, inputs: str, results: str, constants: Callable[[], list[Tensor]]
    ) -> None:
        self._call, self._inputs, self._results, self._constants = call, inputs, results, constants
        self._number = next(_numbers)
        _graphs[self._number] = self

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        tensors, integers = _by_kind(self._inputs, args)
        args.clear()
        found = _call_graph(self._number, tensors + self._constants(), integers)
        return _merged(self._results, *found)

    def bound_to(self, args: list[Any]) -> Callable[[], list[Tensor]]:
        """For many calls on the same arguments, whose results are all tensors."""
        tensors, integers = _by_kind(self._inputs, args)
        tensors += self._constants()
        return lambda: _call_graph(self._number, tensors, integers)[0]

    def run(self, tensors: list[Tensor], integers: list[int]) -> tuple[list[Tensor], list[int]]:
        return _by_kind(self._results, self._call(_merged(self._inputs, tensors, integers)))


def _by_kind(kinds: str, values: Sequence[Any]) -> tuple[list[Tensor], list[int]]:
    if not kinds.strip("t"):
        return list(values), []
    pairs = list(zip(kinds, values, strict=True))
    return [value for kind, value in pairs if kind == "t"], [
        value for kind, value in pairs if kind == "i"
    ]


def _merged(kinds: str, tensors: list[Tensor], integers: list[int]) -> list[Any]:
    if not kinds.strip("t"):
        return tensors[: len(kinds)]
    sources = {"t": iter(tensors), "i": iter(integers), "n": itertools.repeat(None)}
    return [next(sources[kind]) for kind in kinds]


@kernel(_graph.name())
def _run_graph(number: int, tensors: list[Tensor], integers: list[int]) -> Any:
    return _graphs[number].run(tensors, integers)
