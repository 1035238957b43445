"""Registers our backend once Inductor is imported. If this Inductor lacks what it needs, graphs that
touch the device are traced as usual and then run op by op.
"""

import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
import wrapt
from torch.utils._pytree import tree_leaves

from torch_custom import _inductor


def install() -> None:
    wrapt.register_post_import_hook(_register, "torch._inductor.compile_fx")


def _register(home: ModuleType) -> None:
    try:
        _inductor.register()
    except (ImportError, AttributeError, TypeError) as error:
        wrapt.wrap_function_wrapper(home, "compile_fx", _Unfused(str(error)))


class _Unfused:
    def __init__(self, reason: str) -> None:
        self._unsaid = reason

    def __call__(
        self, inductor: Callable[..., Any], _: None, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if (
            len(args) < 2
            or not isinstance(args[0], torch.fx.GraphModule)
            or not _touches_device(*args[:2])
        ):
            return inductor(*args, **kwargs)
        reason, self._unsaid = self._unsaid, ""
        if reason:
            warnings.warn(
                f"torch-custom does not fit the Inductor of torch {torch.__version__} ({reason}), "
                "so torch.compile runs on the custom device without fusion.",
                stacklevel=1,
            )
        return torch._dynamo.lookup_backend("aot_eager")(*args[:2])


def _touches_device(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> bool:
    graphs = [one.graph for one in graph.modules() if isinstance(one, torch.fx.GraphModule)]
    metas = [node.meta for one in graphs for node in one.nodes]
    values = [meta.get(name) for meta in metas for name in ("example_value", "val")]
    return any(
        isinstance(value, torch.Tensor) and value.device.type == "custom"
        for value in tree_leaves([list(inputs), values])
    )
