"""Records the ops of a call as an FX graph, and runs such a graph as one planned op."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from torch_custom._compat import private
from torch_custom.ops.fusion.calls import Replayed, with_one_check

_NAMESPACES = ("aten", "torch_custom", "_torch_custom")
_READS_THE_DEVICE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Untraceable(Exception):
    """Its text says why."""


class TensorMeta(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


class Tracer(private.TorchDispatchMode):
    """The ops do run. Tensors that are neither inputs nor results, such as weights, are `captured`.

    Each node's meta has its TensorMeta as "tensor", and as "writes" the number of in-place ops before it.
    """

    def __init__(self, harmless_writes: Sequence[Any] = ()) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.inputs: list[fx.Node] = []
        self.captured: dict[fx.Node, Tensor] = {}
        self._nodes: dict[
            int, tuple[Tensor, fx.Node]
        ] = {}  # the tensor keeps its id from being reused
        self._captured_storages: set[int] = set()
        self._harmless_writes, self._writes = harmless_writes, 0

    def add_input(self, tensor: Tensor) -> None:
        self.inputs.append(self.placeholder(tensor))

    def placeholder(self, tensor: Tensor) -> fx.Node:
        return self._bind(tensor, self.graph.placeholder(f"input_{len(self._nodes)}"))

    def node_of(self, tensor: Tensor) -> fx.Node:
        if id(tensor) not in self._nodes:
            if private.dispatches_in_python(tensor) or tensor.layout != torch.strided:
                raise Untraceable(f"it uses a {type(tensor).__name__} that is not a plain tensor")
            self.captured[self.placeholder(tensor)] = tensor
            self._captured_storages.add(private.storage_identity(tensor))
        return self._nodes[id(tensor)][1]

    def _bind(self, tensor: Tensor, node: fx.Node) -> fx.Node:
        self._nodes[id(tensor)] = tensor, node
        meta = TensorMeta(tensor.shape, tensor.stride(), tensor.dtype)
        node.meta.update(tensor=meta, writes=self._writes)
        return node

    def _traced(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.node_of(value)
        return list(map(self._traced, value)) if isinstance(value, list | tuple) else value

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, private.schema_of(op)
        if op.namespace not in _NAMESPACES or torch.Tag.nondeterministic_seeded in op.tags:
            raise Untraceable(f"it calls {op}")
        traced = tuple(map(self._traced, args)), {key: self._traced(kwargs[key]) for key in kwargs}
        if schema.is_mutable and op not in self._harmless_writes:
            self._note_writes(
                op, dict(zip((p.name for p in schema.arguments), args, strict=False)) | kwargs
            )
        result = op(*args, **kwargs)
        node = self.graph.call_function(op, *traced)
        parts = result if isinstance(result, list | tuple) else [result]
        is_download = any(isinstance(part, Tensor) and part.is_cpu for part in parts) and any(
            isinstance(argument, Tensor) and not argument.is_cpu for argument in args
        )
        is_read = _READS_THE_DEVICE.intersection(op.tags) and not _indexes_by_integers(op, args)
        if is_read or is_download or not all(isinstance(part, Tensor) for part in parts):
            raise Untraceable(f"it reads from the device, in {op}")
        for n, part in enumerate(parts):
            self._bind(
                part,
                node if part is result else self.graph.call_function(operator.getitem, (node, n)),
            )
        return result

    def _note_writes(self, op: Any, given: dict[str, Any]) -> None:
        self._writes += 1
        for parameter in private.schema_of(op).arguments:
            if parameter.alias_info and parameter.alias_info.is_write:
                value = given[parameter.name]
                written = map(
                    private.storage_identity, value if isinstance(value, list) else [value]
                )
                if self._captured_storages.intersection(written):
                    raise Untraceable(f"it changes a tensor of its own, in {op}")

    def finish(self, result: Tensor) -> None:
        self.graph.output(self.node_of(result))
        self.graph.eliminate_dead_code()


def _indexes_by_integers(op: Any, args: Any) -> bool:
    """Only a mask makes the shape of `x[...]` depend on values."""
    is_index = op is torch.ops.aten.index.Tensor
    return is_index and all(i is None or i.dtype in (torch.int32, torch.int64) for i in args[1])


def evaluate(graph: fx.Graph, inputs: Sequence[fx.Node], values: Sequence[Any]) -> Any:
    interpreter = fx.Interpreter(torch.nn.Module(), graph=graph)
    interpreter.extra_traceback = False
    unused = dict.fromkeys(graph.find_nodes(op="placeholder"))
    return interpreter.run(initial_env=unused | dict(zip(inputs, values, strict=True)))


class Program:
    """A function from tensors, or None, to `results` tensors, whose launches the shim repeats."""

    def __init__(
        self, function: Callable[[list[Any]], Sequence[Tensor]], results: int, device: torch.device
    ) -> None:
        self._call, self._results, self._device = function, "t" * results, device
        self._by_kinds: dict[str, Replayed] = {}

    def bound_to(self, inputs: list[Any]) -> Callable[[], Sequence[Tensor]]:
        kinds = "".join("n" if value is None else "t" for value in inputs)
        if kinds not in self._by_kinds:
            self._by_kinds[kinds] = Replayed(self._call, kinds, self._results, list)
        call = self._by_kinds[kinds].bound_to(inputs)
        return partial(with_one_check(lambda _: call(), self._device.index), [])
