"""Tells Inductor's scheduler which nodes can share a kernel, and writes each kernel into the wrapper."""

import re
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor import metrics
from torch._inductor.codegen.common import BackendFeature
from torch._inductor.dependencies import MemoryDep
from torch._inductor.scheduler import BaseSchedulerNode, BaseScheduling
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet

from custom_backend.kernels.fusion.generated import Generated
from torch_custom._inductor.kernel import Kernel
from torch_custom._inductor.loop_nest import share_loops

_MAX_BUFFERS = 48  # OpenCL promises 1,024 bytes of arguments, and each takes 16
_MAX_REDUCTIONS = 8  # on the gpu schedule each takes up to 2 KB of local memory
_NAMED_OPS = 4


class Scheduling(BaseScheduling):
    def get_backend_features(self, device: torch.device) -> OrderedSet[BackendFeature]:
        """The launcher splits long reductions, which keeps them fused and knows their real sizes."""
        return OrderedSet([BackendFeature.REDUCE_TO_SINGLE_ELEMENT])

    def group_fn(self, sizes: Sequence[Sequence[sympy.Expr]]) -> Any:
        return tuple(V.graph.sizevars.simplify(sympy.sympify(sympy.prod(part))) for part in sizes)

    def can_fuse_vertical(self, node1: BaseSchedulerNode, node2: BaseSchedulerNode) -> bool:
        leader, other = sorted((node1, node2), key=lambda node: not node.is_reduction())
        kept, reduced = _extent_of(leader)
        fitting = [(kept, reduced)] if other.is_reduction() else [(kept, 1), (kept * reduced, 1)]
        nodes: Any = [*node1.get_nodes(), *node2.get_nodes()]
        return (
            any(
                all(
                    sympy.expand(a - b) == 0 for a, b in zip(extent, _extent_of(other), strict=True)
                )
                for extent in fitting
            )
            and len(node1.used_buffer_names() | node2.used_buffer_names()) <= _MAX_BUFFERS
            and sum(node.is_reduction() for node in nodes) <= _MAX_REDUCTIONS
            and share_loops(nodes, kept, reduced)
            and all(_writes_in_step(node, nodes) for node in nodes)
        )

    can_fuse_horizontal = can_fuse_vertical

    def codegen_node(self, node: BaseSchedulerNode) -> None:
        nodes: Any = node.get_nodes()
        leader = max(nodes, key=lambda member: member.is_reduction())
        kernel, arguments = Kernel(nodes, *_extent_of(leader)).launch(_name_of(nodes))
        for member in nodes:
            member.mark_run()
        V.graph.wrapper_code.writeline(f"{_defined(kernel)}({arguments})")
        metrics.generated_kernel_count += 1
        V.graph.scheduler.free_buffers()

    def flush(self) -> None:
        """Each kernel has been written already."""

    def codegen_sync(self) -> None:
        V.graph.wrapper_code.writeline("torch.custom.synchronize()")


def _extent_of(node: BaseSchedulerNode) -> Any:
    return node.group[1]


def _writes_in_step(writer: Any, nodes: Sequence[Any]) -> bool:
    """Rule 4 of Note [Order of writes]. Inductor's own test misses a buffer's second write."""
    memory_of = V.graph.scheduler.mutation_real_name
    count = sympy.expand(sympy.prod(_extent_of(writer)))
    for write in writer.read_writes.writes:
        if write.name not in memory_of:
            continue
        for node in nodes:
            is_as_large = sympy.expand(sympy.prod(_extent_of(node))) == count
            if is_as_large and node.is_reduction() and node.node.get_dtype() == torch.float64:
                return False  # the sum may be redone, and read what has been overwritten
            for use in node.read_writes.reads_and_writes() if node is not writer else ():
                is_same_memory = memory_of.get(use.name, use.name) == memory_of[write.name]
                if (
                    is_same_memory
                    and isinstance(use, MemoryDep)
                    and not (is_as_large and _are_in_step(use, write))
                ):
                    return False
    return True


def _are_in_step(first: MemoryDep, second: MemoryDep) -> bool:
    if first.is_indirect() or second.is_indirect():
        return False
    first, second = first.normalize(), second.normalize()
    return (first.index, first.size) == (second.index, second.size)


def _name_of(nodes: Sequence[Any]) -> str:
    sources = (
        origin.meta.get("original_aten") for node in nodes for origin in node.node.get_origins()
    )
    ops = sorted(
        {
            re.sub(r"\W", "", source.overloadpacket.__name__, flags=re.A).strip("_")
            for source in sources
            if hasattr(source, "overloadpacket")
        }
    )
    return "_".join(["fused", *ops[:_NAMED_OPS]])


def _defined(kernel: Generated) -> str:
    """Its name in the wrapper. Equal kernels, as in the layers of a model, share one."""
    wrapper = V.graph.wrapper_code
    fields = [
        f"{field}={value!r}" for field, value in zip(kernel._fields[2:], kernel[2:], strict=True)
    ]
    definition = f"fused_kernel({kernel.name!r}, '''\n{kernel.source}\n''', {', '.join(fields)})"
    key = definition.replace(kernel.name, "")
    if key not in wrapper.src_to_kernel:
        wrapper.src_to_kernel[key] = f"{kernel.name}_{wrapper.next_kernel_suffix()}"
        wrapper.define_kernel(wrapper.src_to_kernel[key], definition, gpu=False)
    return wrapper.src_to_kernel[key]
