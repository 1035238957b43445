"""Some versions of torch trace `one_hot` as a comparison with `arange`, and drop its check of the classes."""

import torch
from torch.fx import GraphModule

from torch_custom._inductor.graphs import all_nodes, is_on_device
from torch_custom.ops.fusion import indices

aten = torch.ops.aten
_TARGETS = (torch.nn.functional.one_hot, aten.one_hot, aten.one_hot.default)


def add_checks(module: GraphModule) -> None:
    """To Dynamo's graph. A torch that keeps the check has a decomposition of the op in Python."""
    if torch._C.DispatchKey.CompositeImplicitAutograd in aten.one_hot.default.py_kernels:
        return
    for node in [node for node in all_nodes(module) if node.target in _TARGETS]:
        given = dict(zip(("input", "num_classes"), node.args, strict=False)) | node.kwargs
        if is_on_device(node) and given.get("num_classes", -1) != -1:
            with node.graph.inserting_before(node):
                arguments = given["input"], given["num_classes"], "aten::one_hot", 0
                node.graph.call_function(indices.check, arguments)
            node.graph.owning_module.recompile()  # type: ignore[union-attr]
