"""Makes a backward pass notice that a tensor which it saved has been written to since.

Autograd compares versions, and the views that compiled code makes have versions of their own.
"""

from typing import Any

from torch._guards import TracingContext
from torch.fx import GraphModule, Node

from torch_custom._inductor.graphs import base_of, clone_before, is_view

# In a module's `meta`: where its outputs start to be autograd's and not the user's,
FIRST_SAVED = "torch_custom_first_saved"
# and the positions of saved views, each with its base's position among the inputs and outputs.
SAVED_VIEWS = "torch_custom_saved_views"


def protect(module: GraphModule, is_backward: bool) -> None:
    if is_backward:
        module.meta[FIRST_SAVED] = 0
        return
    output: Any = module.graph.output_node()
    count = TracingContext.get().fw_metadata.num_forward_returns  # type: ignore[union-attr]
    results = list(output.args[0])
    visible = [node for node in results[:count] if isinstance(node, Node)]
    inputs = list(module.graph.find_nodes(op="placeholder"))
    owners = {node: index for index, node in enumerate(inputs + results[:count])}
    # AOTAutograd gives a result that is a view a new version too, so only a copy is safe from it.
    exposed = {base_of(node) for node in visible if is_view(node)} - owners.keys()
    views = []
    for index, node in enumerate(results[count:], count):
        if not isinstance(node, Node):
            continue
        if base_of(node) in exposed:
            results[index] = clone_before(output, node)
        elif is_view(node) and base_of(node) in owners:
            views.append((index, owners[base_of(node)]))
    output.args = (tuple(results),)
    module.meta[FIRST_SAVED], module.meta[SAVED_VIEWS] = count, views
    module.recompile()
