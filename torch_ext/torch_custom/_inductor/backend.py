"""Hands Inductor the parts of the backend."""

from inspect import signature
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder
from torch._functorch._aot_autograd import graph_compile
from torch._inductor import compile_fx, lowering
from torch._inductor.codegen.common import (
    custom_backend_passes,
    init_backend_registration,
    register_backend_for_device,
    register_device_op_overrides,
)
from torch._inductor.codegen.cpu_device_op_overrides import CpuDeviceOpOverrides
from torch._inductor.custom_graph_pass import CustomGraphModulePass
from torch._inductor.graph import GraphLowering
from torch._inductor.ops_handler import OpsHandler
from torch._inductor.scheduler import Scheduler, SchedulerNode
from torch._inductor.sizevars import SizeVarAllocator
from torch._inductor.utils import get_all_devices

from torch_custom._compat.private import OpOverload, schema_of
from torch_custom._inductor import (
    copies,
    epilogues,
    input_writes,
    origins,
    projections,
    routes,
    settings,
)
from torch_custom._inductor.decompositions import table
from torch_custom._inductor.graphs import is_on_device
from torch_custom._inductor.scheduling import Scheduling
from torch_custom._inductor.wrapper import Wrapper

# What is first used in the middle of a compilation, when it is too late to do without.
_NEEDED: dict[Any, str] = {
    compile_fx: "joint_graph_passes",
    graph_compile: "tensorify_python_scalars",
    lowering: "_validate_reduction_axis copy_ index_put_impl_ prod slice_ sum_",
    GuardBuilder: "add_python_lambda_leaf_guard_to_root",
    GraphLowering: "get_dtype get_buffer",
    OpsHandler: "inline_asm_elementwise indirect_indexing masked",
    Scheduler: "can_buffer_be_removed_through_fusion free_buffers",
    SchedulerNode: "get_ranges mark_run",
    SizeVarAllocator: "optimization_hint make_simplify_with_ranges_cache",
    Wrapper: "can_reuse codegen_inplace_reuse codegen_python_sizevar define_kernel",
}


def _writes_in_place(graph: torch.fx.Graph) -> bool:
    """Other than in the copies at its end. If not, its ops can be moved."""
    ops = {node.target for node in graph.nodes} - {torch.ops.aten.copy_.default}
    return any(isinstance(op, OpOverload) and schema_of(op).is_mutable for op in ops)


class _Pass(CustomGraphModulePass):
    """Inductor runs it on graphs that take or return a tensor of the device."""

    def __call__(self, module: torch.fx.GraphModule) -> None:
        routes.place_checks(module.graph)
        routes.record_graph_info(module)
        copies.remove_needless(module.graph)
        if settings.IS_INFERENCE in module.meta and not _writes_in_place(module.graph):
            epilogues.fuse(module, module.meta[settings.IS_INFERENCE])
            if module.meta[settings.IS_INFERENCE]:
                projections.merge(module.graph)
        input_writes.order(module)
        origins.mark(module)
        routes.choose(module.graph)

    def uuid(self) -> str:
        """It is in the key of every graph, so what only ours depend on is in settings.py."""
        return type(self).__name__


class _PassBetweenCpuTensors(_Pass):
    """For a graph that uses the device only on its way."""

    def __call__(self, module: torch.fx.GraphModule) -> None:
        has_run = any(device.type == "custom" for device in get_all_devices(module))
        if not has_run and any(map(is_on_device, module.graph.nodes)):
            super().__call__(module)


def missing_names() -> list[str]:
    missing = [
        f"{owner.__name__}.{name}"
        for owner, names in _NEEDED.items()
        for name in names.split()
        if not hasattr(owner, name)
    ]
    has_pass = "device_custom_pass" in signature(register_backend_for_device).parameters
    return missing if has_pass else [*missing, "device_custom_pass"]


def register() -> None:
    table.register()
    register_device_op_overrides(
        "custom", CpuDeviceOpOverrides()
    )  # there is one queue, and no guard
    register_backend_for_device("custom", Scheduling, Wrapper, device_custom_pass=_Pass())
    init_backend_registration()
    custom_backend_passes["cpu"] = custom_backend_passes.get("cpu") or _PassBetweenCpuTensors()
