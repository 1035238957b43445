"""Hands Inductor the parts of the backend."""

import hashlib
from functools import cache
from inspect import signature
from pathlib import Path

import torch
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

import custom_backend
from custom_backend.runtime import devices
from torch_custom._inductor import input_writes, padding, routes
from torch_custom._inductor.decompositions import table
from torch_custom._inductor.scheduling import Scheduling
from torch_custom._inductor.wrapper import Wrapper

# What is first used in the middle of a compilation, when it is too late to do without.
_METHODS = {
    GraphLowering: "get_dtype get_buffer",
    OpsHandler: "inline_asm_elementwise indirect_indexing masked",
    Scheduler: "can_buffer_be_removed_through_fusion free_buffers",
    SchedulerNode: "get_ranges mark_run",
    SizeVarAllocator: "optimization_hint make_simplify_with_ranges_cache",
    Wrapper: "can_reuse codegen_inplace_reuse codegen_python_sizevar define_kernel",
}


class _Pass(CustomGraphModulePass):
    """Inductor runs it on graphs that take or return a tensor of the device."""

    def __call__(self, module: torch.fx.GraphModule) -> None:
        routes.place_checks(module.graph)
        input_writes.follow_checks(module.graph)
        routes.choose(module)

    def uuid(self) -> str:
        """Part of the key of Inductor's caches."""
        settings = {(one.schedule.name, one.info.has_float64) for one in devices.opened()}
        return f"{_source_digest()} {sorted(settings)}"


class _PassBetweenCpuTensors(_Pass):
    """For a graph that uses the device only on its way."""

    def __call__(self, module: torch.fx.GraphModule) -> None:
        has_run = any(one.type == "custom" for one in get_all_devices(module))
        if not has_run and any(map(routes.is_on_device, module.graph.nodes)):
            super().__call__(module)

    def uuid(self) -> str:
        return type(self).__name__


@cache
def _source_digest() -> str:
    """Generated code calls our ops and holds our formulas, so any change to them may outdate it."""
    roots = Path(__file__).parent.parent, Path(custom_backend.__file__).parent
    files = sorted(file for root in roots for file in root.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def register() -> None:
    for owner, names in _METHODS.items():
        for name in names.split():
            getattr(owner, name)
    arguments = "custom", Scheduling, Wrapper
    signature(register_backend_for_device).bind(*arguments, device_custom_pass=None)
    table.register()
    padding.register()
    register_device_op_overrides(
        "custom", CpuDeviceOpOverrides()
    )  # there is one queue, and no guard
    register_backend_for_device(*arguments, device_custom_pass=_Pass())
    init_backend_registration()
    custom_backend_passes["cpu"] = custom_backend_passes.get("cpu") or _PassBetweenCpuTensors()
