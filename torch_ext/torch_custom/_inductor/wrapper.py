"""The Python that Inductor writes around the kernels."""

from typing import Any

import sympy
import torch
from torch._inductor import config, ir
from torch._inductor.codegen.wrapper import PythonWrapperCodegen, SubgraphPythonWrapperCodegen
from torch._inductor.utils import IndentedBuffer
from torch._inductor.virtualized import V

from torch_custom._inductor import origins
from torch_custom._inductor.epilogues import EPILOGUES
from torch_custom._inductor.routes import graph_info
from torch_custom._inductor.saved import SAVED_VIEWS

_HEADER = """
from torch_custom.ops.fusion.calls import Replayed, at_origin, with_one_check, with_origins, with_shared_versions
from torch_custom._inductor.strides import assert_alignment, assert_size_stride, assert_tensor_metadata
from torch_custom.ops.fusion.epilogues import define_epilogue
from torch_custom.ops.fusion.launch import fused_kernel
"""


class _OnOurDevices(PythonWrapperCodegen):
    def make_allocation(self, name: str, device: torch.device, *args: Any, **kwargs: Any) -> str:
        """Inductor leaves out the index, because its GPUs run under a device guard."""
        line = super().make_allocation(name, device, *args, **kwargs)
        return line.replace("device='custom'", f"device='{device}'")

    def generate_fallback_kernel(self, node: ir.FallbackKernel) -> None:
        if origins.POSITION in node.fx_node.meta:
            position = node.fx_node.meta[origins.POSITION]
            self.writeline(f"at_origin({origins.table_name()!r}, {position})")
        super().generate_fallback_kernel(node)


class _Subgraph(_OnOurDevices, SubgraphPythonWrapperCodegen):
    pass


class Wrapper(_OnOurDevices):
    @staticmethod
    def create(is_subgraph: bool, *args: Any, **kwargs: Any) -> PythonWrapperCodegen:
        return _Subgraph(*args, **kwargs) if is_subgraph else Wrapper()

    def write_header(self) -> None:
        super().write_header()
        self.header.splice(_HEADER)

    def generate_end(self, result: IndentedBuffer) -> None:
        info = graph_info(V.graph)
        inputs, results = (
            _kinds(V.graph.graph_inputs.get(name) for name in V.graph.graph_input_names),
            _kinds(V.graph.graph_outputs),
        )
        is_alone = len(info.devices) == 1
        for number, (source, extents) in V.graph.orig_gm.meta.get(EPILOGUES, {}).items():
            result.writeline(f"define_epilogue({number}, {source!r}, {extents!r})")
        if info.has_checks:
            result.writeline("call = with_origins(call)")
        if (
            config.triton.cudagraphs
            and info.may_replay
            and is_alone
            and not info.uses_host
            and "?" not in inputs + results
        ):
            constants = ", ".join(V.graph.constants)
            result.writeline(
                f"call = Replayed(call, {inputs!r}, {results!r}, lambda: [{constants}])"
            )
        if info.has_checks and info.may_hold_lock and is_alone:
            result.writeline(f"call = with_one_check(call, {next(iter(info.devices))})")
        if views := V.graph.orig_gm.meta.get(SAVED_VIEWS):
            result.writeline(f"call = with_shared_versions(call, {views})")


def _kinds(nodes: Any) -> str:
    """As `Replayed` takes them, with ? for any other."""

    def kind(node: Any) -> str:
        node = node.expr if isinstance(node, ir.ShapeAsConstantBuffer) else node
        if isinstance(node, int | sympy.Basic):
            return "i" if sympy.sympify(node).is_integer else "?"
        if isinstance(node, ir.NoneAsConstantBuffer):
            return "n"
        return "t" if isinstance(node, ir.IRNode) and node.has_tensor_output() else "?"

    return "".join(map(kind, nodes))
